"""Resumes from a preemption's checkpoint, and does what the stopped fit had left undone.

By itself, Lightning skips a validation that was due in the saved step, and that epoch's step of a scheduler
that monitors a metric.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .._training import Instrumentation, Patches, is_unfinished
from ._internals import changed

# Keys in the state of Lightning's fit loop, which passes over one that it does not know.
BATCH_PROGRESS = "epoch_loop.batch_progress"
VALIDATION_PROGRESS = "epoch_loop.val_loop.batch_progress"
OWED_KEY = "telemetry_callbacks"
_UNSEEN = changed("a resume may skip a validation, or load an unfinished checkpoint")


class Resuming:
    """Resumes a fit from a preemption's checkpoint, and finishes the step that was saved.

    Make it before the checkpoint is read. It calls `before_step_end` if that is still to be done.
    """

    def __init__(self, tools: Instrumentation, trainer: Any, before_step_end: Callable[[], None]) -> None:
        self._tools, self._trainer, self._before_step_end = tools, trainer, before_step_end
        self._owed: dict[str, Any] | None = None
        self._loop_class = type(trainer.fit_loop)
        connector = getattr(trainer, "_checkpoint_connector", None)
        tools.patches.wrap(connector, "resume_start", self._passing_over_unfinished, _UNSEEN)

    def read_what_is_owed(self, checkpoint: dict[str, Any]) -> None:
        """Take what the saved step had still to do from a checkpoint, before the loops are restored."""
        state = checkpoint.get("loops", {}).get("fit_loop", {})
        self._owed = state.get(OWED_KEY)
        if self._owed is None:
            return
        for counts in (state[BATCH_PROGRESS]["total"], state[BATCH_PROGRESS]["current"]):
            counts["completed"] = counts["processed"]
        if self._owed["step_end"]:
            # A fit that has all of its steps would not enter its loop, but may owe its last validation.
            kind = self._loop_class
            self._trainer.fit_loop.__class__ = type(kind.__name__, (kind,), {"done": False})
            self._tools.patches.on_undo(self.let_loop_end)

    def let_loop_end(self) -> None:
        """Give the fit loop back its own `done`."""
        self._trainer.fit_loop.__class__ = self._loop_class

    def catch_up(self) -> None:
        """At the start of an epoch's loop: finish the saved step, as an unbroken fit would have."""
        owed, self._owed = self._owed, None
        if owed is None:
            return
        self.let_loop_end()
        fit_loop = self._trainer.fit_loop
        loop = fit_loop.epoch_loop
        for each in (fit_loop, loop, loop.val_loop):
            each.on_iteration_done()  # which ends the special rules of a restart
        metrics = {name: torch.tensor(value) for name, value in owed["metrics"].items()}
        self._trainer._logger_connector._callback_metrics.update(metrics)
        if owed["step_end"]:
            self._before_step_end()
            loop.on_advance_end(fit_loop._data_fetcher)
        if loop.done:
            self._tools.patches.wrap(fit_loop, "on_advance_end", self._forgiving_once, _UNSEEN)

    def _passing_over_unfinished(self, read: Callable[..., None]) -> Callable[..., None]:
        def resume_start(path: Any = None, *args: Any, **kwargs: Any) -> None:
            if path and is_unfinished(path):
                unfinished = Path(path)
                whole = [other for other in unfinished.parent.glob("last*.ckpt") if not is_unfinished(other)]
                path = max(map(str, whole), key=os.path.getmtime, default=None)
                instead = f"resumes from {os.path.basename(path)}" if path else "starts afresh"
                self._tools.guard.warn(
                    "unfinished", f"{unfinished.name} is unfinished, so the fit {instead}."
                )
            read(path, *args, **kwargs)

        return resume_start

    def _forgiving_once(self, end_epoch: Callable[[], None]) -> Callable[[], None]:
        """End an epoch of which this process ran no batch. A hook that needs one must not end the job."""
        trainer, guard, is_first = self._trainer, self._tools.guard, [True]

        def forgiving(hook: Callable[..., Any]) -> Callable[..., None]:
            def call(*args: Any, **kwargs: Any) -> None:
                with guard.outside("Ending the epoch that the preemption had cut short"):
                    hook(*args, **kwargs)

            return call

        def on_advance_end() -> None:
            with Patches(guard) as patches:
                if is_first and is_first.pop():
                    for owner in (trainer.lightning_module, *trainer.callbacks):
                        patches.wrap(owner, "on_train_epoch_end", forgiving, _UNSEEN)
                    patches.wrap(trainer.fit_loop.epoch_loop, "update_lr_schedulers", forgiving, _UNSEEN)
                end_epoch()

        return on_advance_end
