"""Recognises a resumed job by its weights, where its checkpoints have no room for the run's name or step.

Each save leaves a small file in the run's `saved/` folder. Its name is a hash of the weights, the *key*, and
its content is how far training had come.
"""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable, Iterable

import msgspec

from .._core.guard import Guard
from .._journal import storage
from .._platform.ranks.mailbox import Mailbox
from .journal import Journal
from .naming import SAVED_WEIGHTS, newest_names
from .peers import Bulletin

_SEARCH_SECONDS = 3.0
_POLL_SECONDS = 0.002


class SavedWeights:
    """Notes the keys of one attempt's saves, and looks up those of earlier ones. Only rank zero needs to."""

    def __init__(
        self,
        journal: Journal,
        log_dir: str,
        is_named: bool,
        mailbox: Callable[[], Mailbox | None],
        guard: Guard,
    ) -> None:
        self.is_named = is_named  # by the user, so that no other run's saves count
        self.resumed_key: str | None = None  # set before `begin`, it joins the run that saved those weights
        self.agreed_count: int | None = None  # for rank zero to announce
        self.awaits_count = False  # this rank has had to begin without rank zero's
        self._own_count = 0
        self._journal, self._log_dir, self._mailbox, self._guard = journal, log_dir, mailbox, guard

    def note(self, key: str, count: int | None) -> None:
        """Note, without waiting, that these weights are those after `count` steps or batches."""

        def write(run_dir: str) -> None:
            with self._guard.outside("Noting a save"):
                content = b"" if count is None else b"%d" % count
                storage.write_whole(storage.join(run_dir, SAVED_WEIGHTS, key), content)

        self._journal.submit_in_folder(write)

    def find(self, key: str) -> int | None:
        """Give the count that was noted with a key, or None. It waits only briefly for the log folder."""
        answers: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        deadline = time.monotonic() + _SEARCH_SECONDS

        def search() -> None:
            count = None
            with self._guard.outside("Reading the log folder"):
                own = [self._journal.place.name] if self._journal.place else []
                count = self._read(key, own if self.is_named else own + newest_names(self._log_dir), deadline)
            answers.put(count)

        self._journal.submit(search)
        with contextlib.suppress(queue.Empty):
            return answers.get(timeout=_SEARCH_SECONDS)
        return None

    def agree(self, count: int, rank: int, patience: float) -> int:
        """Give rank zero's count on every rank, or a rank's own if that has not come within `patience`."""
        if rank == 0:
            self.agreed_count = count
            return count
        self._own_count, deadline = count, time.monotonic() + patience
        while (agreed := self._heard_count()) is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self.awaits_count = agreed is None
        return count if agreed is None else agreed

    def missed_count(self) -> int:
        """Give by how much rank zero's count was ahead, once it has come too late for `agree`, or else 0."""
        if (agreed := self._heard_count()) is None:
            return 0
        self.awaits_count = False
        return max(0, agreed - self._own_count)

    def _heard_count(self) -> int | None:
        """Give rank zero's count, this rank's own if there will be none, or None while one may yet come."""
        if (mailbox := self._mailbox()) is None or mailbox.broken:
            return self._own_count
        if (heard := mailbox.announcement()) is None:
            return None
        agreed = msgspec.msgpack.decode(heard, type=Bulletin).restored_count
        return self._own_count if agreed is None else agreed

    def _read(self, key: str, names: Iterable[str], deadline: float) -> int | None:
        for name in names:
            if time.monotonic() > deadline:
                break
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                content = storage.read(storage.join(self._log_dir, name, SAVED_WEIGHTS, key))
                return int(content) if content.isdigit() else None
        return None
