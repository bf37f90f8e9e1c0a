"""Times and counts each of Lightning's training batches. This is the hot path."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from .._core.categories import CHECKPOINT_SAVE, EVALUATION
from .._core.guard import guarded
from .._training import FETCH, FORWARD, OPTIMIZER, BatchCounts, BatchResult, Frame, Instrumentation, Training
from . import _internals
from ._settings import training_loader


class Batches:
    """Times each batch by the profiler's actions, which no callback's order affects, or else by hooks."""

    def __init__(
        self,
        training: Training,
        tools: Instrumentation,
        trainer: Any,
        module: Any,
        logged: _internals.LoggedScalars,
    ) -> None:
        self.has_ended_one = False
        self._training, self._trainer, self._module, self._guard = training, trainer, module, tools.guard
        self._tools, self._progress, self._logged = tools, training.progress, logged
        self._active = False  # the Tuner runs batches before the fit begins
        self._automatic, self.after_backward = True, OPTIMIZER
        self._fetch: Frame | None = None
        self._work: Frame | None = None
        self._save: Frame | None = None
        self._forward_pass: Frame | None = None
        self._measured: list[BatchCounts | None] = []
        self._fetched_inside: list[Any] | None = None  # by a step that takes `dataloader_iter`
        self._ran = self._by_hooks = self._saw_fetch = self._has_run_forward = False

    def activate(self) -> None:
        self._active, self._automatic = True, self._module.automatic_optimization
        self.after_backward = OPTIMIZER if self._automatic else FORWARD

    # Profiler actions

    @guarded
    def start_pass(self) -> None:
        """Start a pass over the training loader, and the wait for its first batch.

        The loader's `__iter__` runs between here and the first fetch, with no action of its own.
        """
        if self._active:
            if _internals.skips_backward(self._trainer):
                self._forward_pass = self._training.enter(EVALUATION)
            if self._fetched_inside:  # by a step that found the last epoch's end
                self._fetched_inside.clear()
            self._training.start_pass(training_loader(self._trainer))
            self._fetch = self._training.enter(FETCH)

    @guarded
    def end_pass(self) -> None:
        self.stop_waiting()
        forward_pass, self._forward_pass = self._forward_pass, None
        self._training.leave(forward_pass)

    @guarded
    def start_fetch(self) -> None:
        if self._active and self._fetch is None:
            if self._progress.in_batch and not self._progress.evaluating:
                self._note_fetch_inside()
            self._fetch = self._training.enter(FETCH)

    @guarded
    def end_fetch(self) -> None:
        if (fetch := self._fetch) is not None:
            self._fetch, self._saw_fetch = None, True
            self._training.leave(fetch)

    @guarded
    def stop_waiting(self) -> None:
        fetch, self._fetch = self._fetch, None
        self._training.leave(fetch)

    @guarded
    def start_work(self) -> None:
        if self._active and not (self._progress.in_batch or self._tools.tuning.is_on):
            self._ran, self._has_run_forward = True, False
            self._work = self._training.start_batch(FORWARD)

    @guarded
    def end_work(self) -> None:
        work, self._work = self._work, None
        self._training.leave(work)

    @guarded
    def start_forward(self) -> None:
        """Mark a forward pass, unless it is the batch's first.

        A batch begins with one, and an optimizer may run it again.
        """
        if self._has_run_forward:
            self._training.mark(FORWARD)
        self._has_run_forward = True

    @guarded
    def end_manual_step(self) -> None:
        if not self._automatic:
            self._training.mark(FORWARD)

    @guarded
    def start_save(self) -> None:
        self._save = self._training.enter(CHECKPOINT_SAVE)

    @guarded
    def end_save(self) -> None:
        save, self._save = self._save, None
        self._training.leave(save)

    # Hooks

    @guarded
    def announce(self, batch: Any, /) -> None:
        if self._fetch is not None:
            self.stop_waiting()
        if self._active and self._fetched_inside is None:
            self._measured = [self._tools.count(batch)]
        if self._by_hooks:
            self.start_work()

    @guarded
    def end(self, outputs: Any, batch: Any, /) -> None:
        # For a batch of None, Lightning runs no step, and of the hooks only this one.
        if not self._active or (batch is None and not self._ran and self._fetched_inside is None):
            return
        trainer = self._trainer
        if not (self._ran and self._saw_fetch):
            self._fall_back()
        measured = self._measured if self._fetched_inside is None else self._measure_inside(batch)
        loss = outputs.get("loss") if type(outputs) is dict else outputs
        self._ran, self.has_ended_one = False, True
        self._training.end_batch(
            BatchResult(
                measured,
                trainer.global_step,
                loss,
                loss_factor=trainer.accumulate_grad_batches if self._automatic else 1.0,
                loss_may_change=not self._automatic,
                logged=self._logged.latest() if loss is None else None,
            )
        )

    def _note_fetch_inside(self) -> None:
        if self._fetched_inside is None:
            self._fetched_inside = []
        # Each batch is counted once the step has it: at the next fetch, or at the step's end.
        self._fetched_inside.append(_internals.latest_batch(self._trainer, self._guard))

    def _measure_inside(self, last: Any) -> list[BatchCounts | None]:
        assert self._fetched_inside is not None
        seen, self._fetched_inside = [*self._fetched_inside, last], []
        fresh = [batch for before, batch in pairwise(seen) if batch is not before]
        return [self._tools.count(batch) for batch in fresh or seen[1:]]

    def _fall_back(self) -> None:
        if not self._ran and not self._by_hooks:
            self._by_hooks = True
            self._guard.note(
                "Lightning's profiler did not report the step, so it is timed from hook to hook."
            )
        if not self._saw_fetch:
            self._saw_fetch = True
            self._guard.note(
                "Lightning's profiler did not report the fetches, so input wait is inside `other`."
            )
