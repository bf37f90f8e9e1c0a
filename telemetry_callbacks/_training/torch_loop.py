"""The adapter for a torch loop that tells us nothing, with or without Accelerate or Fabric.

`run` taps torch's loaders, backward pass, optimizers and saves, and passes each call on to it. A batch lasts
from the end of its fetch until the optimizers have stepped, or else until the next fetch.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._core import metrics
from .._core.categories import CHECKPOINT_RESTORE, CHECKPOINT_SAVE, TRAINING_PREPARATION
from .._core.guard import guarded
from .._session.recording.timeline import COMPUTE, OTHER
from . import (
    BACKWARD,
    FETCH,
    FORWARD,
    OPTIMIZER,
    BatchResult,
    Frame,
    Instrumentation,
    Job,
    StepCorrection,
    TorchNorms,
    Training,
    loader_settings,
    snapshot,
)
from .batches.skips import SkipWatch
from .torch_loss import BatchLoss
from .torch_passes import Pass, Passes
from .torch_resume import ResumePoint

_Result = TypeVar("_Result")
_NO_LOADER = (
    "Some steps took no batch from a DataLoader on the main thread, so their samples are unknown, and "
    "whatever ran between them, such as loading or evaluation, counts as `productive`."
)


class TorchLoop:
    """Works out batches and steps from the calls of a plain torch loop.

    It is for the main thread. `optimizers` is a weak set of those that the script has made.
    """

    def __init__(
        self, training: Training, tools: Instrumentation, optimizers: Any, on_begin: Callable[[], object]
    ) -> None:
        self.is_fetching = False  # what a dataset does meanwhile is part of the fetch
        self.has_loaded = self.scales_loss = False  # as far as the taps have seen
        self._training, self._tools, self._guard = training, tools, tools.guard
        self._progress, self._now_ns = training.progress, tools.now_ns
        self._optimizers, self._on_begin = optimizers, on_begin
        self._has_gradients = sys.modules["torch"].is_grad_enabled
        self._passes = Passes(training, tools)
        self._by_iterator: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._norms = TorchNorms(tools.options.log_norms, tools.guard)
        self._resume_point = ResumePoint(tools, training.progress, optimizers)
        self._epoch = 0
        self._has_begun = self._in_backward = False
        # The batch in progress
        self._batch: Frame | None = None
        self._since_ns = self._now_ns()  # when it began, or else when the last activity ended
        self._has_worked = self._may_have_skipped = False
        self._backwards = 0
        self._after_backward = FORWARD  # OPTIMIZER where batches have one backward pass, as most do
        self._loss, self._skips = BatchLoss(), SkipWatch(tools.guard, tools.dispute_counts)
        # The step in progress. Optimizers are known by their ids, so that none is kept alive.
        self._stepped: set[int] = set()
        self._last_stepped: set[int] = set()
        self._expected: set[int] = set()  # the step is over once these have stepped
        self._step_depth = 0
        self._is_fed = self._last_was_fed = False  # by a loader
        self._rate: Any = None

    def close(self, error: BaseException | None) -> None:
        """End the attempt. One that never trained, and did not fail, leaves no trace."""
        self._training.close(error, discard=not self._has_begun and not isinstance(error, Exception))

    # Loaders and checkpoints. These make the script's own call, whose errors pass through.

    def start_pass(self, loader: Any, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Call `start`, which is `iter(loader)`: it starts the loader's workers."""
        current = Pass(loader)
        token = self._start_fetch(current)
        self.is_fetching = True
        try:
            iterator = start()
        finally:
            self.is_fetching = False
            self._training.leave(token)
        self._follow(iterator, current)
        return iterator

    def fetch(self, iterator: Any, advance: Callable[[Any], _Result]) -> _Result:
        current = self._by_iterator.get(iterator)
        if (
            current is None or current.is_exhausted
        ):  # begun before the attempt, or by a loader of another kind
            self._follow(iterator, current := Pass(None))
        token = self._start_fetch(current)
        self.is_fetching = True
        try:
            batch = advance(iterator)
        except BaseException as error:
            self.is_fetching = False
            self._training.leave(token)
            if isinstance(error, StopIteration):
                self._end_pass(current)
            raise
        self.is_fetching = False
        self._training.leave(token)
        self._take_batch(current, batch)
        return batch

    def checkpoint(self, category: str, call: Callable[[], _Result]) -> _Result:
        token = self._start_checkpoint(category)
        try:
            return call()
        finally:
            if token is not None:
                self._training.leave(token)
                self._go_on()

    @guarded
    def see_restore(self, since_ns: int) -> None:
        """Book a call that has turned out to read a checkpoint."""
        self._training.enter(CHECKPOINT_RESTORE, since_ns)
        self._since_ns = self._now_ns()

    # The step

    @guarded
    def see_loss(self, loss: Any, owner: Any) -> None:
        """Keep a batch's first loss, as it was before `owner`, a scaler or an `Accelerator`, changes it."""
        self._loss.see(loss, is_whole=getattr(owner, "gradient_accumulation_steps", 1) > 1)

    @guarded
    def start_backward(self, loss: Any) -> bool:
        """Start a backward pass, and say whether `end_backward` should follow.

        Recomputing activations nests one pass in another.
        """
        if self._in_backward:
            return False
        if not self._has_worked or self._batch is None:
            self._work()
        self._loss.see(loss)
        self._backwards += 1
        self._in_backward = True
        self._training.mark(BACKWARD)
        return True

    def end_backward(self) -> None:
        self._in_backward = False
        self._training.mark(OPTIMIZER if self._step_depth else self._after_backward)

    @guarded
    def before_step(self, optimizer: Any) -> None:
        self._step_depth += 1
        if self._step_depth > 1:  # inside a scaler's step, or that of an optimizer which wraps this one
            return
        if id(optimizer) in self._stepped:  # so the others sat that step out
            self._end_batch()
        if not self._has_worked or self._batch is None:
            self._work()
        if self._after_backward != OPTIMIZER or not self._backwards:
            self._training.mark(OPTIMIZER)
        if not self._stepped and optimizer.param_groups:
            rate = optimizer.param_groups[0].get("lr")
            self._rate = rate if type(rate) is float else snapshot(rate)

    @guarded
    def after_step(self, optimizer: Any) -> None:
        if self._step_depth > 1:
            self._step_depth -= 1
            return
        self._step_depth = 0
        self._stepped.add(id(optimizer))
        if self._stepped >= self._expected:
            self._end_batch()
            if not self._last_was_fed:
                self._go_on()
        else:
            self._training.mark(FORWARD)

    @guarded
    def _follow(self, iterator: Any, current: Pass) -> None:
        # Persistent workers have one iterator for all passes.
        if (earlier := self._by_iterator.get(iterator)) is not None:
            earlier.iterator = lambda: None
        self._by_iterator[iterator] = current
        current.iterator = weakref.ref(iterator, lambda _: self._see_drop(current))

    @guarded
    def _see_drop(self, current: Pass) -> None:
        """End an evaluation whose iterator is being freed, as it is at a `break`."""
        is_ours = self._tools.on_training_thread() and not (self.is_fetching or self._progress.closed)
        if is_ours and not self._has_worked and self._passes.ends_an_evaluation(current):
            self._end_unworked_batch()
            self._passes.end_pass(current)
            self._go_on()

    @guarded
    def _start_fetch(self, current: Pass) -> Frame | None:
        passes, has_gradients = self._passes, self._has_gradients()
        self._step_depth = 0  # a step that raised has had no `after_step`
        if self._has_worked:
            self._end_batch()
        else:
            self._end_unworked_batch()
        if not (current.kind == "training" and has_gradients and passes.is_settled):
            passes.before_fetch(current, has_gradients)
        return self._training.enter(FETCH)

    @guarded
    def _take_batch(self, current: Pass, batch: Any) -> None:
        self._passes.add_batch(current, batch)
        self._batch, self._since_ns = self._training.start_batch(FORWARD), self._now_ns()

    @guarded
    def _end_pass(self, current: Pass) -> None:
        current.is_exhausted = True
        self._passes.end_pass(current)
        if current.kind == "training":
            self._training.end_epoch(self._epoch)
            self._epoch += 1
        self._go_on()

    @guarded
    def _start_checkpoint(self, category: str) -> Frame | None:
        if self._stepped:
            self._end_batch()
        elif self._batch is not None and not self._has_worked:
            self._leave_batch(was_idle=True)
        self._passes.cut_evaluation(OTHER)
        token = self._training.enter(category)
        if category == CHECKPOINT_SAVE and self._has_begun:
            self._resume_point.before_save()
        return token

    @guarded
    def _go_on(self) -> None:
        """After a step, an evaluation or a save, start the next batch, unless a fetch will."""
        self._since_ns = self._now_ns()
        is_due = self._passes.waiting or (self._has_begun and not self._last_was_fed)
        if is_due and self._batch is None and not self._progress.evaluating:
            self._start_batch()

    def _start_batch(self) -> None:
        self._batch = self._training.start_batch(FORWARD)
        self._since_ns = self._now_ns()

    def _end_unworked_batch(self) -> None:
        if self._progress.evaluating:
            self._training.end_batch()
        elif self._batch is not None:
            self._leave_batch(was_idle=not self._passes.waiting)

    def _leave_batch(self, *, was_idle: bool) -> None:
        """Leave a batch that has seen no backward pass. If it `was_idle`, its time was no step's."""
        batch, self._batch = self._batch, None
        if was_idle:
            self._training.enter(OTHER, self._since_ns)
        self._training.leave(batch)
        self._since_ns = self._now_ns()

    def _work(self) -> None:
        """Take the open batch for training, as the first backward pass or step since a fetch
        shows it to be.
        """
        self._has_worked, was_evaluating = True, self._progress.evaluating
        if not self._passes.is_settled:
            self._may_have_skipped = self._passes.see_training(self._last_was_fed or not self._has_begun)
        if self._batch is None:
            if self._has_begun and not was_evaluating:
                self._training.enter(COMPUTE, self._since_ns)
            self._start_batch()
        if not self._has_begun:
            self._begin()

    def _end_batch(self) -> None:
        """End the batch, and with it the step if an optimizer has stepped."""
        passes, stepped = self._passes, self._stepped
        counts = [counted for _, counted in passes.waiting]
        if self._may_have_skipped:
            del counts[: -max(1, self._backwards)]
        is_one_pass = not counts[1:] or all(each is passes.waiting[0][0] for each, _ in passes.waiting)
        counts = self._skips.trained_on(counts, may_be_skips=is_one_pass and self._backwards == 1)
        self._is_fed = self._is_fed or bool(counts)
        step = None
        # With no batch of its own, an optimizer that steps only now and then adds to the last step.
        if stepped and (self._is_fed or not self._last_was_fed or stepped & self._last_stepped):
            step = self._progress.step + 1
            if not self._is_fed:
                counts = [self._tools.count(None)] * max(1, self._backwards // len(stepped))
                if self._last_was_fed or not self._last_stepped:
                    self._guard.note(_NO_LOADER)
                    self._training.begin(Job(0, {"hidden_input": True}))
            self._expected = stepped & self._last_stepped or stepped
            self._last_stepped, self._last_was_fed, self._is_fed = stepped, self._is_fed, False
        loss, factor = self._loss.take(self._backwards // (len(stepped) or 1), ends_step=bool(stepped))
        self._training.end_batch(BatchResult(counts, step, loss, factor))
        if stepped and self._tools.saved_weights.awaits_count:
            self._take_up_rank_zeros_count()
        passes.waiting, self._stepped, self._batch = [], set(), None
        self._has_worked = self._may_have_skipped = False
        self._after_backward = OPTIMIZER if self._backwards == 1 else FORWARD
        self._backwards, self._since_ns = 0, self._now_ns()

    def _take_up_rank_zeros_count(self) -> None:
        if missed := self._tools.saved_weights.missed_count():
            self._training.end_batch(StepCorrection(self._progress.step + missed, by_last_batch=False))

    def _begin(self) -> None:
        self._has_begun = True
        self._on_begin()
        preparing = self._training.enter(TRAINING_PREPARATION)
        self._expected = set(map(id, self._optimizers))
        # An optimizer that has a state already was restored, and such a script skips what it has trained on.
        self._may_have_skipped |= (
            any(each.state for each in self._optimizers) and len(self._passes.waiting) > 2
        )
        loader = self._passes.waiting[0][0].loader() if self._passes.waiting else None
        step = self._resume_point.find(has_loaded=self.has_loaded, may_skip_updates=self.scales_loss)
        self._training.begin(
            Job(
                step or 0,
                {**loader_settings(loader), "resume_step_is_unknown": step is None or None},
                device=next((p.device for p in self._parameters() if not p.is_cpu), None),
                window_values=self._window_values,
                count_parameters=lambda: TorchNorms.count_parameters(self._parameters()) or None,
                before_close=self._before_close,
            )
        )
        self._training.leave(preparing)

    def _parameters(self) -> list[Any]:
        """List the parameters that the optimizers train, once each."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return list({id(parameter): parameter for group in groups for parameter in group["params"]}.values())

    def _window_values(self, is_last: bool) -> dict[str, Any]:
        if self._norms.wanted and not is_last:
            self._norms.measure_parameters(self._parameters())
        return {**self._norms.take(), metrics.LEARNING_RATE: self._rate}

    def _before_close(self, status: str) -> None:
        if self._stepped and not self._has_failed_inside(status):
            self._end_batch()
        elif self._batch is not None and not self._has_worked:
            self._leave_batch(was_idle=status == "completed")
        if self._batch is not None:
            self._training.leave(self._batch)
        self._passes.settle()
        if status == "completed" and not self._last_stepped:
            self._guard.note(
                "Backward passes ran, but no `torch.optim.Optimizer` stepped on the main thread."
            )

    def _has_failed_inside(self, status: str) -> bool:
        """Whether the job ended between two optimizers that each take part in every step."""
        return status != "completed" and bool(self._stepped & self._expected)
