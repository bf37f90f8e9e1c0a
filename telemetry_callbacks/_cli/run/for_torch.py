"""Starts the attempt of a plain torch loop, and ends it with the process: the script never will."""

from __future__ import annotations

import atexit
import sys
from contextlib import ExitStack

from ..._session.exit_watch import ExitWatch, at_end_of_child
from ..._session.process import Process, may_be_reused_ray_worker
from ..._training import FitStart
from ..._training.telemetry import Telemetry, open_training
from ..._training.torch_loop import TorchLoop
from .options import Automatic, texts_in_environment
from .startup._telemetry_autostart import take_token


class _AutomaticTelemetry(Telemetry, Automatic):
    _starts_itself = False


def open_loop(optimizers: object, exits: ExitWatch, restored_ns: int) -> TorchLoop | None:
    """Give the adapter, or None in a process where there is nothing for it to measure."""
    is_worker = sys.modules["torch"].utils.data.get_worker_info() is not None
    # These live on long after they have trained, and that time would be taken for a hang.
    outlives_training = "ipykernel" in sys.modules or hasattr(sys, "ps1") or may_be_reused_ray_worker()
    if is_worker or outlives_training or Process.live:
        return None
    start = FitStart(
        "torch",
        status_at_exit="completed",
        error_at_exit=lambda: getattr(sys, "last_value", None) or exits.ending(),
        restored_ns=restored_ns,
    )
    if (opened := open_training(_AutomaticTelemetry(save_on_preemption=None), start)) is None:
        take_token()  # it is switched off, which needs no explaining
        return None
    training, tools = opened
    if "save_on_preemption" in texts_in_environment():
        tools.guard.warn(
            "save_on_preemption",
            "save_on_preemption does nothing here: only the script knows how to save a plain torch loop.",
        )
    with ExitStack() as on_fault:
        on_fault.callback(training.close, None, discard=True)  # with no steps to see, it would report a hang
        loop = TorchLoop(training, tools, optimizers, on_begin=take_token)
        on_fault.pop_all()

    def discard_unless_it_trained() -> None:
        """Discard an attempt that never trained, at exit.

        It runs before the session's own exit handler, which would keep the attempt.
        """
        if not training.progress.begun and not hasattr(sys, "last_value"):
            training.close(None, discard=True)

    atexit.register(discard_unless_it_trained)
    at_end_of_child(loop.close, priority=100)
    return loop
