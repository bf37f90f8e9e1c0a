"""`save_on_preemption` and `should_stop`: the only parts that act on the job."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._core.alert_names import PREEMPTION
from .._core.patches import Patches
from .._journal import storage
from .._platform.ranks import barrier
from .._platform.ranks.agreement import Agreement
from .._session.recording.events import Occurrence
from .._session.session import Session
from .worker_shield import shield_new_workers

EXIT_CODE = 128 + signal.SIGTERM  # what a shell shows for a process that SIGTERM has ended
_STAGING = ".unfinished"
_SAVE_SECONDS = 900.0


@dataclass(frozen=True)
class LastSave:
    """How a framework writes one ordinary checkpoint."""

    name: str  # with `{step}` in it
    write: Callable[[str], str]  # called on every rank with a folder; gives the path that it wrote there
    # Takes the handler of SIGTERM. If that is the framework's, it gives the one that was there before.
    users_handler: Callable[[Any], Any] = lambda handler: handler


class Preemption:
    """For the training thread. It does nothing until `listen` is called."""

    def __init__(self, session: Session, patches: Patches) -> None:
        self.is_due = False
        self.agreement: Agreement | None = None
        self._session, self._patches, self._guard = session, patches, session.guard
        folder = session.options.save_on_preemption
        self._folder = None if folder is None else Path(storage.absolute(folder))
        self._has_listened = False
        if folder is not None:
            self._shield_workers()

    def listen(self, save: LastSave | None) -> None:
        """With no `save`, the user's loop saves."""
        if self._has_listened:
            return
        self._has_listened = True
        if self._folder is None:
            self._shield_workers()
        elif save is not None:
            nearest = next(path for path in (self._folder, *self._folder.parents) if os.path.exists(path))
            if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
                self._guard.warn("preemption", "save_on_preemption names a folder that cannot be written to.")
        handler = signal.getsignal(signal.SIGTERM)
        self.agreement = self._session.divert_sigterm(
            handler if save is None else save.users_handler(handler), passes_on_at_once=save is None
        )

    def reach(self, step: int) -> None:
        if self.agreement is not None and not self.is_due and self.agreement.reach(step):
            self.is_due = True
            if self._session.world.rank == 0:
                message = f"Preemption: a notice came, so all ranks stop to save after step {step:,}."
                self._session.timeline.append(Occurrence(PREEMPTION, message))

    def give_up(self, why: str) -> None:
        self._session.give_up_notice(why)

    def save_and_exit(self, save: LastSave, step: int) -> None:
        """An error of the save is the job's, and passes through."""
        assert self._folder is not None
        staging = self._folder / _STAGING
        staging.mkdir(parents=True, exist_ok=True)
        written = Path(save.write(str(staging)))
        _flush(written)
        self._publish(written, self._folder / save.name.format(step=step))
        self._session.pass_sigterm_on()
        raise SystemExit(EXIT_CODE)

    def _shield_workers(self) -> None:
        shield_new_workers(self._patches, with_pools=self._session.framework == "keras")

    def _meet(self, name: str) -> str | None:
        """Gives what went wrong. A fit on one device may be one of many under the same launcher."""
        if self._session.world.size == 1:
            return None
        return barrier.complaint(barrier.meet(name, _SAVE_SECONDS), "The last save", _SAVE_SECONDS)

    def _publish(self, written: Path, final: Path) -> None:
        """No rank leaves before it is done, since a launcher then ends the others."""
        if problem := self._meet("preemption saved"):
            self._guard.warn("last save", f"{problem} It may be incomplete, and stays in {_STAGING}.")
            return
        if self._session.world.rank == 0:
            if final.is_dir():
                shutil.move(final, written.with_name(f"replaced-{os.getpid()}"))
            shutil.move(written, final)
        self._meet("preemption published")
        # Where hosts have disks of their own, the others may have written parts too.
        with contextlib.suppress(OSError):
            written.rename(final)
        if not written.exists():
            shutil.rmtree(written.parent, ignore_errors=True)


def _flush(written: Path) -> None:
    """The machine may be switched off next."""
    for path in (written, *written.rglob("*")):
        with contextlib.suppress(OSError), path.open("rb") as file:
            os.fsync(file.fileno())
