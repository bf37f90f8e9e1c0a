"""`save_on_preemption` in Lightning: the places where a fit can stop, and its last checkpoint."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import Any

import torch

from .._core.guard import guarded
from .._training import Instrumentation, LastSave, Place, Training, WeightSample, around, is_a
from ._internals import changed, saves_asynchronously
from ._resuming import BATCH_PROGRESS, OWED_KEY, VALIDATION_PROGRESS, Resuming

# The endings of the profiler's names for these actions.
_TRAINING_FETCH, _VALIDATION_FETCH = "].train_dataloader_next", "].val_next"
_UNHEARD = changed("a notice may wait for a step's end, or save nothing")


class LightningStops:
    """Tells `Training` where the fit is, and writes the checkpoint. Make it in the fit's first hook."""

    def __init__(self, training: Training, tools: Instrumentation, trainer: Any) -> None:
        self._training, self._tools, self._guard, self._trainer = training, tools, tools.guard, trainer
        self._loop = trainer.fit_loop.epoch_loop
        self._step = 0
        self._open_batches = 0  # since the last optimizer step
        self._owes_step_end = False  # what Lightning does after a batch's hooks, such as a validation
        self._in_batch = self._in_validation = self._in_fetch = self._resumed_owing = False
        self._validation_progress: dict[str, Any] = {}  # as it was before the present validation
        self._weights: WeightSample | None = None
        self._is_writing = False
        self.resuming = Resuming(tools, trainer, self._before_catching_up)
        # The name is one that `ckpt_path="last"` finds.
        self.last_save = LastSave(
            "last-{step:09d}.ckpt", self._write, is_possible=self._can_save, has_caught_up=self._has_caught_up
        )
        self._set_lightnings_handler_aside()

    def begin(self) -> None:
        """Follow the loops, once the fit has begun."""
        loop, connector = self._loop, getattr(self._trainer, "_logger_connector", None)
        self._step = self._trainer.global_step
        for owner, name, wrapper in (
            (self._trainer.profiler, "start", self._starting_fetches),
            (self._trainer.profiler, "stop", self._ending_fetches),
            (connector, "on_batch_start", around(self._start_batch)),
            (connector, "on_batch_end", around(after=self._end_batch)),
            (loop, "on_advance_end", around(self._get_busy, self._end_advance)),
            (loop.val_loop, "run", around(self._start_validation, self._end_validation)),
            # The callbacks that monitor a metric act here, and must not do so again after the resume.
            (loop.val_loop, "_on_evaluation_end", around(self._end_validation)),
        ):
            self._tools.patches.wrap(owner, name, wrapper, _UNHEARD)
        starting = around(self._start_epoch, self.resuming.catch_up)
        if not self._tools.patches.wrap(loop, "on_run_start", starting, _UNHEARD):
            self.resuming.let_loop_end()
        self._warn_of_stale_last()

    def _set_lightnings_handler_aside(self) -> None:
        """Keep Lightning from taking SIGTERM: its handler starts a collective on the one rank that has it."""
        connector = getattr(self._trainer, "_signal_connector", None)

        def wrapper(register: Callable[[int, Any], None]) -> Callable[[int, Any], None]:
            def register_others(number: int, handler: Any) -> None:
                can_agree = self._trainer.world_size == 1 or torch.distributed.is_initialized()
                if number == signal.SIGTERM and can_agree and connector is not None:
                    connector._original_handlers.pop(
                        number, None
                    )  # or its teardown would reinstall our handler
                else:
                    register(number, handler)

            return register_others

        self._tools.patches.wrap(connector, "_register_signal", wrapper, _UNHEARD)

    @guarded
    def _warn_of_stale_last(self) -> None:
        folder = os.path.realpath(os.path.expanduser(self._tools.options.save_on_preemption or ""))
        neighbours = [
            callback
            for callback in self._trainer.checkpoint_callbacks
            if os.path.realpath(getattr(callback, "dirpath", None) or os.devnull) == folder
        ]
        is_stale = any(c.save_top_k for c in neighbours) and not any(c.save_last for c in neighbours)
        if is_stale and self._trainer.is_global_zero:
            self._guard.warn(
                "save_last",
                'Give ModelCheckpoint save_last=True. Without it, ckpt_path="last" goes back to the last '
                "preemption, however much has been saved since.",
            )

    def _before_catching_up(self) -> None:
        self._owes_step_end = self._resumed_owing = True

    def _has_caught_up(self) -> bool:
        return self._resumed_owing and not self._owes_step_end

    def _starting_fetches(self, start: Callable[[str], None]) -> Callable[[str], None]:
        def start_action(action_name: str) -> None:
            if str(action_name).endswith(_TRAINING_FETCH):
                self._start_fetch()
            elif str(action_name).endswith(_VALIDATION_FETCH):
                self._start_validation_fetch()
            start(action_name)

        return start_action

    def _ending_fetches(self, stop: Callable[[str], None]) -> Callable[[str], None]:
        def stop_action(action_name: str) -> None:
            stop(action_name)
            if str(action_name).endswith(_TRAINING_FETCH):
                self._get_busy()
            elif str(action_name).endswith(_VALIDATION_FETCH):
                self._end_validation_fetch()

        return stop_action

    def _start_epoch(self) -> None:
        self._training.stop_if_preempted(Place.STEP_END)
        self._start_fetch()

    def _start_fetch(self) -> None:
        if not self._in_batch:  # a step that takes `dataloader_iter` fetches for itself
            self._training.stop_if_preempted(Place.ACCUMULATING_INPUT if self._open_batches else Place.INPUT)

    def _get_busy(self) -> None:
        self._training.stop_if_preempted(Place.BUSY)

    def _start_batch(self) -> None:
        if not self._in_validation:
            self._in_batch = not self._training.progress.evaluating
            self._get_busy()

    def _end_batch(self) -> None:
        if not self._in_batch:
            return
        step = self._trainer.global_step
        self._open_batches = 0 if step != self._step else self._open_batches + 1
        self._step, self._in_batch, self._owes_step_end = step, False, True
        # Hooks at an epoch's end may need what its batches left in memory, so they run before the stop.
        if not self._loop._is_training_done:
            self._training.stop_if_preempted(Place.STEP_END)

    def _end_advance(self) -> None:
        self._owes_step_end = False

    def _start_validation(self) -> None:
        if self._in_batch or not self._owes_step_end:  # a callback's own, which no resume would repeat
            return
        self._validation_progress = self._loop.val_loop.batch_progress.state_dict()
        self._in_validation, self._weights = True, None
        with self._guard("Sampling the weights"):
            self._weights = WeightSample(self._trainer.lightning_module)
        self._training.stop_if_preempted(Place.STEP_END)
        self._training.stop_if_preempted(Place.PAUSE)

    def _start_validation_fetch(self) -> None:
        if self._in_validation and not self._training.progress.in_batch:
            self._in_fetch = True
            self._training.stop_if_preempted(Place.PAUSE)

    def _end_validation_fetch(self) -> None:
        if self._in_validation:
            self._training.stop_if_preempted(Place.EVALUATING)
            self._in_fetch = False

    def _end_validation(self) -> None:
        self._get_busy()
        self._in_validation, self._weights = False, None

    def _can_save(self) -> bool:
        """Whether a checkpoint would hold the weights that are being trained.

        A callback may have swapped the weights for the validation. Only Lightning's own is undone.
        """
        return not self._has_swapped_weights() or (self._in_fetch and bool(self._averaging_callbacks()))

    def _has_swapped_weights(self) -> bool:
        return self._weights is not None and not self._weights.is_unchanged()

    def _averaging_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callbacks
        return [c for c in callbacks if is_a(c, "WeightAveraging")]

    def _write(self, path: str) -> None:
        trainer = self._trainer
        if self._in_validation and self._in_fetch and self._has_swapped_weights():
            for callback in self._averaging_callbacks():
                callback.on_validation_epoch_end(trainer, trainer.lightning_module)
        self._is_writing = True
        try:
            trainer.save_checkpoint(path)
        finally:
            self._is_writing = False
        if saves_asynchronously(trainer):
            trainer.strategy.checkpoint_io.teardown()

    def describe_stop(self, checkpoint: dict[str, Any]) -> None:
        """Make a preemption's checkpoint say where the last step ended, and what was left to do there."""
        if not self._is_writing:
            return
        state = checkpoint["loops"]["fit_loop"]
        if self._in_validation:
            state[VALIDATION_PROGRESS] = self._validation_progress
        # Gradients are not saved, so the batches that fed them are to be taken again.
        progress = state[BATCH_PROGRESS]
        if undone := min(self._open_batches, progress["current"]["completed"]):
            for counts in (progress["total"], progress["current"]):
                counts.update({name: count - undone for name, count in counts.items()})
            progress["is_last_batch"] = False
        state[OWED_KEY] = {"step_end": self._owes_step_end and not undone, "metrics": self._metrics()}

    def _metrics(self) -> dict[str, float]:
        """Give the values that a scheduler or callback may monitor, which Lightning's checkpoint lacks."""
        metrics = dict(self._trainer._logger_connector._callback_metrics)
        if self._owes_step_end and self._loop._is_training_done:
            metrics |= self._loop._results.metrics(on_step=False)["callback"]
        return {name: float(value) for name, value in metrics.items() if value.numel() == 1}
