"""Counts Keras's batches, on any backend, and works out the optimizer's steps from them.

One call is an execution: one batch, or up to `steps_per_execution` of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._training import BatchCounts, BatchResult, Frame, Training
from ._learning import KerasLearning


class TrainingSteps:
    """Starts and ends Keras's executions as batches of `Training`, and counts the steps in them."""

    def __init__(self, training: Training, learning: KerasLearning) -> None:
        self.batches = 0  # over the whole run
        self.passes = 0
        self.has_run = False
        self._training, self._learning = training, learning
        self._batch: Frame | None = None
        self._pass_end: int | None = None
        self._is_last_pass = False

    @property
    def left_in_pass(self) -> int | None:
        return None if self._pass_end is None else self._pass_end - self.batches

    def start_pass(self, length: int | None, *, is_last: bool) -> None:
        self.passes += 1
        self._pass_end, self._is_last_pass = self.batches + length if length else None, is_last
        self._training.start_pass()

    def is_reported(self, batches: int) -> bool:
        """Whether so many more batches make the last step of a window, or of the fit."""
        size = self._learning.accumulation
        step = (self.batches + batches) // size
        if step <= self._training.progress.step:
            return False
        return step >= self._training.progress.window_end or (
            self._is_last_pass and self._pass_end is not None and step >= self._pass_end // size
        )

    def start(self) -> None:
        self._batch = self._training.start_batch()

    def leave(self) -> None:
        """Leave the batch, as the execution's work is over.

        Without `end`, as after an error, it counts for nothing.
        """
        self._training.leave(self._batch)

    def end_inference(self, batches: int, counts: Sequence[BatchCounts | None]) -> None:
        self.batches += batches
        self._training.end_batch(BatchResult(counts, self.batches))

    def end(self, logs: Any, batches: int, measured: Sequence[BatchCounts | None]) -> None:
        training, learning = self._training, self._learning
        training.leave(self._batch)
        self.has_run, reported = True, self.is_reported(batches)
        self.batches += batches
        step = self.batches // learning.accumulation
        loss = learning.after_step(logs, step > training.progress.step)
        if reported:
            learning.measure_norms()
        training.end_batch(BatchResult(measured, step, loss, loss_is_mean=learning.logs_a_mean))
