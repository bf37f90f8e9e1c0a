"""Keeps the parent of `ddp_spawn` and `ddp_fork` alive through a notice, and has it tell the ranks.

No hook of a callback runs in that process, so the launcher's class is patched, once and for good.
"""

from __future__ import annotations

import functools
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._training import EXIT_CODE, Patches, around, shield_workers
from .._training.telemetry import Telemetry


def teach_spawning_parents() -> None:
    """Patch the launchers of the Lightning packages in use. Fits without the option are left as they are."""
    for package in ("pytorch_lightning", "lightning.pytorch"):
        module = sys.modules.get(f"{package}.strategies.launchers.multiprocessing")
        if (launcher := getattr(module, "_MultiProcessingLauncher", None)) is not None:
            _patch(launcher)


@functools.cache
def _patch(launcher: type) -> None:
    Patches().wrap(launcher, "launch", _relaying_notices, "")


def _relaying_notices(launch: Callable[..., Any]) -> Callable[..., Any]:
    def launch_and_relay(launcher: Any, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        from torch.multiprocessing import ProcessContext, ProcessExitedException

        listeners = [c for c in getattr(trainer, "callbacks", ()) if _saves_on_preemption(c)]
        if not listeners or trainer.state.fn != "fit":
            return launch(launcher, *args, trainer=trainer, **kwargs)
        with Patches() as patches:
            relay = _Relay(launcher, listeners[0], patches)
            # Only once the ranks have started, or forked ones would inherit the handler.
            patches.wrap(ProcessContext, "join", around(relay.start), "")
            try:
                return launch(launcher, *args, trainer=trainer, **kwargs)
            except ProcessExitedException as error:
                if error.exit_code != EXIT_CODE and not (relay.has_passed and error.signal_name == "SIGTERM"):
                    raise
        listeners[0]._has_request = False
        relay.call_users_handler()
        raise SystemExit(EXIT_CODE)

    return launch_and_relay


def _saves_on_preemption(callback: object) -> bool:
    if not isinstance(callback, Telemetry):
        return False
    return callback._options.enabled and callback._options.save_on_preemption is not None


class _Relay:
    """Passes the parent's SIGTERM and `request_stop` on to the ranks, until `patches` are undone."""

    def __init__(self, launcher: Any, callback: Telemetry, patches: Patches) -> None:
        self.has_passed = False
        self._launcher, self._callback, self._patches = launcher, callback, patches
        self._has_started = False
        self._ranks_have_request = callback._has_request  # in their copies of the callback
        self._previous: Any = None
        self._signalled_in: FrameType | None = None

    def start(self) -> None:
        if self._has_started:
            return
        self._has_started = True
        self._patches.shadow(self._callback, "_pass_request_on", self._pass_on)
        if self._callback._has_request and not self._ranks_have_request:
            self._pass_on()
        shield_workers(self._patches, lambda: self.has_passed, with_pools=False)  # the parent's own
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._handle)
            self._patches.on_undo(lambda: signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL))

    def call_users_handler(self) -> None:
        if self._signalled_in is not None and callable(self._previous):
            self._previous(signal.SIGTERM, self._signalled_in)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._signalled_in = frame
        self._pass_on()

    def _pass_on(self) -> None:
        self.has_passed = True
        self._launcher.kill(signal.SIGTERM)
