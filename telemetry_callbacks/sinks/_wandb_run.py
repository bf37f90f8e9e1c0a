"""Finding and starting W&B runs. Every reach into private parts of wandb and `WandbLogger` is here."""

from __future__ import annotations

import atexit
import hashlib
import netrc
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from .._core.guard import Guard
from .._core.patches import Patches, around
from ._base import RunInfo, SetupError

_NO_KEY = (
    "The wandb sink is off: W&B has no valid API key. "
    "Run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline."
)
_UNWATCHED = (
    "This version of wandb does not show what you log, so a figure of ours may replace yours of the same key."
)
_MOST_KEYS = 100_000
_MOST_HELD_ROWS = 5000
_ROWS_THAT_SHOW_NO_STEP = 2  # one alone is often a picture or a table, logged ahead of the loop
_OUR_ROW_SECONDS = 0.01
_FINISH_SECONDS = 5.0

# By the run's id: those that still hold rows after their fit has ended.
_unfinished: dict[int, SharedRun] = {}


def run_of_logger(logger: Any) -> Any:
    # Not `logger.experiment`, which starts a run and is not thread-safe.
    return getattr(logger, "_experiment", None)


def writes_trainer_step(logger: Any) -> bool:
    return not getattr(logger, "_wandb_init", {}).get("sync_tensorboard")


def is_finished(run: Any) -> bool:
    return getattr(run, "_is_finished", False) is True


def share(run: Any, guard: Guard | None, *, watch: bool) -> SharedRun:
    """Give the `SharedRun` that an earlier fit has left on this run, or a new one."""
    return _unfinished.pop(id(run), None) or SharedRun(run, guard, watch=watch)


class SharedRun:
    """Fits our rows in between the user's, so that W&B loses none of either.

    W&B drops a row whose `step=` is behind its counter, which every commit moves, and it merges rows that are
    not committed. So unless the user is known to pass no `step=`, a row of ours joins the open one if that
    lacks its keys. Otherwise it is held until there is a free step, or until the run finishes.
    """

    def __init__(self, run: Any, guard: Guard | None, *, watch: bool) -> None:
        self.their_keys: set[str] = set()  # W&B cannot tell us, since an open row is in no summary
        self.they_pass_step = False
        self.before_finish: Callable[[], None] = lambda: None
        self._run, self._guard, self._patches = run, guard or Guard(), Patches(guard)
        self._pid = os.getpid()
        self._held: deque[tuple[Mapping[str, Any], Mapping[str, Any]]] = deque()  # values and axes
        self._ours: Mapping[str, Any] | None = None  # the row that is on its way
        self._our_open_keys: set[str] = set()
        self._their_row_is_open = False
        self._their_commits = 0
        self._open_step: int | None = None  # W&B's counter, once the user has set it
        self._first_step: int = run.step if watch and getattr(run, "resumed", False) is True else 0
        self._lock = threading.RLock()
        if watch:
            self._patches.wrap(run, "_log", self._watching, _UNWATCHED)
            self._patches.wrap(run, "_finish", around(before=self._flush), _UNWATCHED)
            atexit.register(self._flush)  # after W&B's own exit hook, so that it runs before it
            self._patches.on_undo(lambda: atexit.unregister(self._flush))

    def log(self, values: Mapping[str, Any], axes: Mapping[str, Any], *, commit: bool | None) -> None:
        """Log a row of ours, or hold it.

        With `commit=None`, commit only where that is known to be safe, and lose nothing.
        """
        with self._lock:
            if commit is not None:
                self._send(values, axes, commit=commit)
                return
            self._held.append((values, axes))
            self._place()
            if len(self._held) > _MOST_HELD_ROWS:
                self._send(*self._held.popleft(), commit=not self.they_pass_step)
            if self._held:
                latest = {key: v for key, v in values.items() if key not in self.their_keys}
                self._run.summary.update({key: v for key, v in latest.items() if isinstance(v, float)})

    def let_go(self) -> None:
        """Stop watching the run, as the fit has ended.

        Rows that are still held keep it watched until it finishes.
        """
        self.before_finish = lambda: None
        if self._held:
            _unfinished[id(self._run)] = self
        else:
            self._patches.undo()

    def _place(self, step: int | None = None) -> None:
        is_safe = not (self.they_pass_step or self._their_row_is_open)
        may_commit = is_safe and self._their_commits >= _ROWS_THAT_SHOW_NO_STEP
        while self._held and (may_commit or self._fits_in_open_row(*self._held[0])):
            self._send(*self._held.popleft(), commit=may_commit, step=step)

    def _fits_in_open_row(self, values: Mapping[str, Any], axes: Mapping[str, Any]) -> bool:
        return self._our_open_keys.isdisjoint([*values, *axes])

    def _send(
        self, values: Mapping[str, Any], axes: Mapping[str, Any], *, commit: bool, step: int | None = None
    ) -> None:
        if row := {key: value for key, value in values.items() if key not in self.their_keys}:
            if commit and not self._fits_in_open_row(row, axes):
                self._ours = {}
                self._run.log(self._ours, commit=True)
            self._ours = {**row, **axes}
            self._run.log(self._ours, step=step, commit=commit)
            self._our_open_keys = set() if commit else self._our_open_keys.union(self._ours)

    def _flush(self) -> None:
        """Commit all that is held, since the run is about to finish and the user can log no more."""
        if os.getpid() != self._pid or is_finished(self._run):
            return
        with self._guard.outside("Sending the last figures to W&B"):
            self.before_finish()
            if self._lock.acquire(timeout=_FINISH_SECONDS):
                try:
                    while self._held:
                        self._send(*self._held.popleft(), commit=True)
                finally:
                    self._lock.release()
        if _unfinished.pop(id(self._run), None):
            self._patches.undo()

    def _watching(self, log: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            data, step = kwargs.get("data"), kwargs.get("step")
            if not isinstance(data, Mapping) or data is self._ours or os.getpid() != self._pid:
                return log(*args, **kwargs)
            self.they_pass_step |= step is not None
            if len(self.their_keys) < _MOST_KEYS:
                self.their_keys.update(data)
            # A row of ours that is on its way has to arrive first, but the user never waits long for it.
            if not self._lock.acquire(timeout=_OUR_ROW_SECONDS):
                self._open_step = None
                return log(*args, **kwargs)
            try:
                with self._guard.outside("Sending figures to W&B"):
                    self._fill_steps_before(step)
                result = log(*args, **kwargs)
                with self._guard.outside("Sending figures to W&B"):
                    self._follow(step, kwargs.get("commit"))
                return result
            finally:
                self._lock.release()

        return watched

    def _fill_steps_before(self, step: int | None) -> None:
        """Use the steps that the user is about to skip. A resumed run takes none below its first."""
        if self._held and step is not None and self._open_step is not None:
            free = max(self._open_step + 1, self._first_step)
            while self._held and free < step:
                self._our_open_keys = set()
                self._place(free)
                free += 1

    def _follow(self, step: int | None, commit: bool | None) -> None:
        """Work out which row is open after a call of the user's, and add to it what fits."""
        is_committed = step is None if commit is None else bool(commit)
        if step is not None and self._open_step is None:
            self._open_step = step  # which may be the row that we have written to already
        elif step is not None and self._open_step is not None and step > self._open_step:
            self._open_step, self._our_open_keys = step, set()
        if is_committed:
            self._their_commits += 1
            self._our_open_keys = set()
            self._open_step = None if self._open_step is None else self._open_step + 1
        self._their_row_is_open = not is_committed
        self._place()


def start_run(info: RunInfo, options: Mapping[str, Any]) -> Any:
    """Start a run that every attempt shares, and that the user's own W&B calls never meet."""
    import wandb

    settings = wandb.setup().settings
    # Without a key `init` would ask for one on the terminal, from this background thread.
    if options.get("mode", settings.mode) in ("online", "run", "shared") and not _has_key(settings):
        raise SetupError(_NO_KEY)
    identity = hashlib.sha256((info.run_id or info.name).encode(errors="replace")).hexdigest()[:16]
    try:
        run = wandb.init(
            **{"name": settings.run_name or info.name, **options},
            id=settings.run_id or identity,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.errors.AuthenticationError as error:
        raise SetupError(_NO_KEY) from error
    # Otherwise a later `wandb.init` would hand the user this run in place of the one that they ask for.
    forget = getattr(getattr(run, "_wl", None), "remove_active_run", None)
    if forget is not None:
        forget(run)
    return run


def _has_key(settings: Any) -> bool:
    if settings.api_key or getattr(settings, "identity_token_file", None) or os.environ.get("WANDB_API_KEY"):
        return True
    address = urlsplit(settings.base_url)
    for path in filter(None, (os.environ.get("NETRC"), "~/.netrc", "~/_netrc")):
        try:
            logins = netrc.netrc(os.path.expanduser(path))
        except (OSError, netrc.NetrcParseError):
            continue
        if logins.authenticators(address.netloc) or logins.authenticators(address.hostname or ""):
            return True
    return False
