"""Finding and starting W&B runs. Every reach into private parts of wandb and `WandbLogger` is here."""

from __future__ import annotations

import hashlib
import netrc
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from .._core.guard import Guard
from .._core.patches import Patches
from ._base import RunInfo, SetupError

_NO_KEY = (
    "The wandb sink is off: W&B has no valid API key. "
    "Run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline."
)
_UNWATCHED = (
    "This version of wandb does not show what you log, so a figure of ours may replace yours of the same key."
)
_MOST_KEYS = 100_000
_OUR_ROW_SECONDS = 0.01


def run_of_logger(logger: Any) -> Any:
    # Not `logger.experiment`, which starts a run and is not thread-safe.
    return getattr(logger, "_experiment", None)


def writes_trainer_step(logger: Any) -> bool:
    return not getattr(logger, "_wandb_init", {}).get("sync_tensorboard")


def is_finished(run: Any) -> bool:
    return getattr(run, "_is_finished", False) is True


class SharedRun:
    """Notes what the user logs to a run. W&B cannot tell us: a row that is still open is in no summary."""

    def __init__(self, run: Any, guard: Guard | None, *, watch: bool) -> None:
        self.their_keys: set[str] = set()
        self.they_pass_step = False
        self._run, self._patches = run, Patches(guard)
        self._ours: Mapping[str, Any] | None = None
        self._lock = threading.Lock()
        if watch:
            self._patches.wrap(run, "_log", self._watching, _UNWATCHED)

    def log(self, values: Mapping[str, Any], axes: Mapping[str, Any], *, commit: bool) -> None:
        with self._lock:
            if row := {key: value for key, value in values.items() if key not in self.their_keys}:
                self._ours = {**row, **axes}
                self._run.log(self._ours, commit=commit)

    def let_go(self) -> None:
        self._patches.undo()

    def _watching(self, log: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            data = kwargs.get("data")
            if isinstance(data, Mapping) and data is not self._ours:
                self.they_pass_step |= kwargs.get("step") is not None
                if len(self.their_keys) < _MOST_KEYS and not self.their_keys.issuperset(data):
                    self.their_keys.update(data)
                    # A row of ours that is on its way may have these keys, so it has to arrive first.
                    if self._lock.acquire(timeout=_OUR_ROW_SECONDS):
                        self._lock.release()
            return log(*args, **kwargs)

        return watched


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
