"""The adapter for a hand-written loop, which tells us less than a framework does."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Generator, Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

from .._core.guard import guarded
from .._platform.probes.identity import JaxActivity, started_jax_devices
from .._platform.ranks.world import torch_distributed
from .._session.state import Restored
from . import FETCH, BatchCounts, BatchResult, Frame, Instrumentation, Job, StepCorrection, Training, snapshot
from .batches.reader import BatchReader
from .batches.skips import SkipWatch
from .metric_names import MAX_METRIC_NAMES
from .preemption import Place

_Batch = TypeVar("_Batch")
_MAX_PENDING_FETCHES = 4096
_MAX_READERS = 16
_DISPATCH_TIMES = (
    "JAX returns before its work is done, so step times may be dispatch times. "
    'Pass an array that the step returns to record(), inside the step: record({"loss": loss}).'
)
_WAITS_IN_JAX = "JAX waits for other ranks inside the compiled step, so that wait is inside `productive`."
_WHAT_STEP_TAKES = (
    "step(n) takes the number of optimizer steps finished so far, from 0 and over the whole run. To "
    "accumulate gradients, give each of a step's micro-batches the same n."
)


class Loop:
    """Turns the calls that a user's loop makes on `Telemetry` into those of `Training`.

    A step's number says how many steps were finished before it, so only the next number says whether
    it finished one. The first step waits for that; if the numbers then rise by one, no later step does.
    """

    def __init__(self, training: Training, tools: Instrumentation) -> None:
        self._training, self._tools, self._guard = training, tools, tools.guard
        self._number: int | None = None  # the user's latest
        self._counts_by_one: bool | None = None
        self._total_steps = tools.options.total_steps
        self._loaded_step: int | None = None
        self._undecided = False  # a batch has ended, and may have finished its step
        self._counted_ahead = False
        self._aborted = False  # the last batch raised
        self._in_step = False
        # Dropped once the loop has recorded one of its arrays, or has been told to.
        self._unseen_jax: JaxActivity | None = JaxActivity()
        self._batch: Frame | None = None
        self._fetched: list[BatchCounts | None] = []
        self._skips = SkipWatch(tools.guard, tools.dispute_counts)
        self._may_be_skips = True  # all those came before the step, and from the last step's loader
        self._idle_pass: slice | None = None  # those of a whole pass that fed no step
        self._readers: dict[int, BatchReader] = {}  # by the loader's id, since a loop may zip several
        self._reader: BatchReader | None = None
        self._loss: Any = None

    def expect_resume(self, restored: Restored | None) -> None:
        """Take the state that the user has loaded, which the first step's number should agree with."""
        self._loaded_step = restored.carried.step if restored and restored.carried else None

    @guarded
    def start_step(self, step: int) -> bool:
        """Start the batch of `with telemetry.step(step)`. It gives whether `end_step` should follow."""
        if self._in_step:
            self._guard.warn("nested step", "step() was entered inside a step; the inner one is ignored.")
            return False
        if self._training.progress.evaluating:
            self._guard.warn("step in evaluation", 'step() inside phase("evaluation") counts as evaluation.')
            return False
        if (
            type(step) is not int
            or self._number is None
            or step != self._number + 1
            or self._undecided
            or self._aborted
            or step == self._total_steps
        ):
            self._follow(step)
        else:
            self._number = step
        self._in_step = True
        self._batch = self._training.start_batch()
        return True

    @guarded
    def end_step(self, finished: bool) -> None:
        training, fetched, loss = self._training, self._fetched, self._loss
        self._in_step, self._fetched, self._loss, self._aborted = False, [], None, not finished
        if len(fetched) > _MAX_PENDING_FETCHES:
            self._guard.note(
                f"A step took over {_MAX_PENDING_FETCHES:,} batches, so it has no samples or tokens."
            )
        else:
            fetched = self._skips.trained_on(fetched, may_be_skips=self._may_be_skips)
        self._may_be_skips, self._idle_pass = True, None
        if finished:
            self._undecided = not self._counts_by_one
            step = None if self._undecided else training.progress.step + 1
            training.end_batch(BatchResult(fetched or [self._tools.count(None)], step, loss))
        else:
            training.leave(self._batch)

    @guarded
    def record(self, values: Mapping[str, Any]) -> None:
        training = self._training
        if self._tools.on_training_thread():
            self._find_device(values)
        copies = training.record(values) or {}
        if self._in_step and "loss" in values and not training.progress.evaluating:
            self._loss = copies["loss"] if "loss" in copies else snapshot(values["loss"])

    def track(
        self, batches: Iterable[_Batch], save: Callable[[int], object] | None
    ) -> Generator[_Batch, None, None]:
        """Make one pass over `batches`, timing each fetch and counting each batch."""
        training = self._training
        reader = self._start_pass(batches)
        advance: Callable[[Any], Any] = next if save is None else functools.partial(self._wait_or_save, save)
        fetch = training.enter(FETCH)
        try:
            iterator = iter(batches)
            batch = advance(iterator)
        except StopIteration:
            return
        finally:
            training.leave(fetch)
        number, earlier = self._number, len(self._fetched)
        while True:
            newest = self._hand_over(batch, fetch, reader)
            try:
                yield batch
            except GeneratorExit:
                # A loop of steps was left by `break`, with a batch that no step will take.
                if self._number != number and self._fetched and self._fetched[-1] is newest:
                    self._fetched.pop()
                raise
            del batch  # so that it can be freed while the next one loads
            if training.progress.evaluating and fetch is not None:
                training.end_batch()
            fetch = training.enter(FETCH)
            try:
                batch = advance(iterator)
            except StopIteration:
                if self._number == number and training.progress.in_custom_phase:
                    del self._fetched[earlier:]  # a whole pass that fed no step
                elif self._number == number and not self._in_step and fetch is not None:
                    self._idle_pass = slice(earlier, None)  # it may have been gathered for the coming steps
                    self._may_be_skips = False
                return
            finally:
                training.leave(fetch)

    def _wait_or_save(self, save: Callable[[int], object], iterator: Any) -> Any:
        """Give the next batch. If a notice of preemption finds the loop waiting long, `save` and exit."""
        self._training.stop_if_preempted(Place.ACCUMULATING_INPUT, save)
        try:
            return next(iterator)
        finally:
            self._training.stop_if_preempted(Place.BUSY)

    @guarded
    def _hand_over(self, batch: Any, fetch: Frame | None, reader: BatchReader | None) -> BatchCounts | None:
        if fetch is None:
            return None
        if self._training.progress.evaluating:
            self._training.start_batch()
            return None
        if batch is None:  # what a collate function gives for a batch to skip
            return None
        if len(self._fetched) >= _MAX_PENDING_FETCHES:
            self._fetched[_MAX_PENDING_FETCHES:] = [None]  # the step's counts are then unknown
        if reader is not self._reader and reader is not None:
            self._read_with(reader)
            self._may_be_skips = False
        if self._in_step:
            self._may_be_skips = False
        self._fetched.append(self._tools.count(batch))
        return self._fetched[-1]

    @guarded
    def _start_pass(self, batches: Any) -> BatchReader | None:
        if not self._tools.on_training_thread():
            return None
        readers, reader = self._readers, None
        if not self._training.progress.evaluating:
            if self._idle_pass is not None:  # the steps have a loader of their own, so that was a validation
                del self._fetched[self._idle_pass]
                self._idle_pass = None
            self._may_be_skips = self._may_be_skips and not self._fetched
            reader = readers.pop(id(batches), None)
            if reader is None:
                reader = readers.pop(next(iter(readers))) if len(readers) >= _MAX_READERS else BatchReader()
            readers[id(batches)] = reader
            self._read_with(reader)
        self._training.start_pass(batches)
        return reader

    def _read_with(self, reader: BatchReader) -> None:
        self._reader = reader
        self._tools.read_with(reader, *(other for other in self._readers.values() if other is not reader))

    def _follow(self, given: Any) -> None:
        """Correct the count of steps, after any number but the one expected."""
        training, previous = self._training, self._number
        try:
            step = self._number = operator.index(given)
        except TypeError:
            self._guard.warn(
                "step type", f"step() takes a whole number, not {type(given).__name__}; counting instead."
            )
            step = self._number = 0 if previous is None else previous + 1
        self._check_number(step, is_first=previous is None)
        if previous is None:
            self._begin(step)
            return
        rise = step - previous
        if rise < 0:
            message = f"Step numbers went back from {previous} to {step}. They must count over the whole run."
            self._guard.warn("step order", message)
            rise = 1
        if self._undecided and rise:
            training.end_batch(
                StepCorrection(training.progress.step + rise - self._counted_ahead, by_last_batch=True)
            )
            self._counted_ahead = False
        elif (skipped := rise - (not self._aborted)) > 0:
            training.end_batch(StepCorrection(training.progress.step + skipped, by_last_batch=False))
        elif self._counts_by_one and rise == 0 and not self._aborted:
            # That step was counted too early. This batch finishes nothing, which sets the count right.
            self._counted_ahead, self._counts_by_one = True, False
        self._undecided = False
        if self._counts_by_one is None:
            self._counts_by_one = rise == 1

    def _check_number(self, step: int, *, is_first: bool) -> None:
        """Warn of a number that seems to count something else, such as micro-batches."""
        # A state that was saved inside a step may be one off.
        if is_first and self._loaded_step is not None and abs(step - self._loaded_step) > 1:
            found = (
                f"The first step is {step:,}, but the loaded state was saved at step {self._loaded_step:,}."
            )
        elif self._total_steps is not None and step >= self._total_steps:
            found = f"Step {step:,} is past the end of total_steps={self._total_steps:,}."
        else:
            return
        self._guard.warn("step meaning", f"{found} {_WHAT_STEP_TAKES}")

    def _begin(self, step: int) -> None:
        if step:
            del self._fetched[:-1]  # skipped on the way to the resumed step
        why = "" if "torch" in sys.modules else "counts only torch in a hand-written loop: give a number."
        on_jax = bool(started_jax_devices()) and torch_distributed() is None
        self._training.begin(
            Job(
                step,
                {"data_parallel_size": 1} if on_jax else {},  # there a batch is global already
                why_no_flop_count=why,
                hidden_waits=_WAITS_IN_JAX if on_jax else "",
                logs_after_step=True,
                window_values=self._at_window_end,
                before_close=self._finish,
            )
        )

    def _find_device(self, values: Mapping[str, Any]) -> None:
        """Follow the device of the recorded values: nothing else shows where the steps run."""
        found = [value for value in islice(values.values(), MAX_METRIC_NAMES) if type(value) is not float]
        if "jax" in sys.modules and (arrays := [v for v in found if hasattr(v, "block_until_ready")]):
            self._unseen_jax = None
            self._tools.follow_arrays(arrays)
        else:
            for value in found:
                if not getattr(value, "is_cpu", True):
                    self._tools.follow_device(value.device)

    def _finish(self, status: str) -> None:
        training = self._training
        if self._undecided and not self._in_step and (status == "completed" or self._counts_by_one is None):
            training.end_batch(
                StepCorrection(training.progress.step + 1 - self._counted_ahead, by_last_batch=True)
            )

    def _at_window_end(self, is_last: bool) -> dict[str, Any]:
        if self._unseen_jax is not None and self._unseen_jax.has_made_arrays():
            self._unseen_jax = None
            self._guard.warn("dispatch times", _DISPATCH_TIMES)
        return {}
