"""What the backends share. On its own it serves one whose step function has a form that we do not know."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from .._training import FETCH, BatchCounts, Frame, Instrumentation, Training
from ._learning import KerasLearning
from ._steps import TrainingSteps

StepFunction = Callable[..., Any]


class Inferred(NamedTuple):
    """What one call of `test_function` or `predict_function` did."""

    result: Any
    batches: int
    counts: Sequence[BatchCounts | None]


class Backend:
    """Taps Keras's step functions to time batches. Each backend's subclass knows the form of its own."""

    counts_torch_flops = False
    why_no_flop_count = ""
    fetches_after_batch_begin = False  # in `predict`, between that hook and the step function

    def __init__(self, training: Training, tools: Instrumentation, model: Any) -> None:
        self.learning = KerasLearning(tools, model, self)
        self.steps = TrainingSteps(training, self.learning)
        self._training, self._model, self._guard = training, model, tools.guard
        self._tools = tools
        self._fetch: Frame | None = None
        self._per_execution: int = getattr(model, "steps_per_execution", 1)

    # The job

    @property
    def sees_input(self) -> bool:
        return True

    @property
    def hidden_waits(self) -> str:
        """A note, if a wait for other ranks cannot be seen."""
        return ""

    def torch_device(self) -> Any:
        return None

    def layout(self) -> dict[str, int]:
        """`devices` and `data_parallel_size`, where they are not the number of ranks."""
        return {}

    def float32_precision(self) -> str | None:
        return "fp32"

    def begin(self) -> None:
        """Prepare the backend, just before the first step."""

    def abandon(self) -> None:
        """Let go of what a step holds, as the attempt ends, perhaps inside a step."""

    # Variables

    def copy(self, variables: Sequence[Any]) -> list[Any]:
        return [None] * len(variables)

    def norms(self) -> dict[str, Any]:
        return {}

    def on_host(self) -> AbstractContextManager[Any]:
        return nullcontext()

    # Step functions

    def tap_training(self, function: StepFunction) -> StepFunction:
        self._per_execution = getattr(self._model, "steps_per_execution", 1)
        with self._guard("Finding the optimizer's variables"):
            self.learning.find_variables()
        progress = self._training.progress

        def train_function(*args: Any, **kwargs: Any) -> Any:
            if progress.closed or progress.in_batch or progress.evaluating:
                return function(*args, **kwargs)
            try:
                if kwargs or not self._knows(args):
                    return self._train_unseen(function, args, kwargs)
                return self._train(function, *args)
            finally:
                if progress.in_batch:  # it raised, as it also does when the data ends
                    self.steps.leave()
                    self.abandon()

        return train_function

    def tap_validation(self, function: StepFunction) -> StepFunction:
        def test_function(*args: Any, **kwargs: Any) -> Any:
            is_validating = self._training.progress.evaluating and self._tools.on_training_thread()
            if kwargs or not (is_validating and self._knows(args)):
                return function(*args, **kwargs)
            result = self._validate(function, *args)
            self._training.end_batch()
            return result

        return test_function

    def tap_stage(self, function: StepFunction) -> StepFunction:
        """Wrap the step function of `evaluate` or `predict` outside a fit, where each batch is a step."""
        progress = self._training.progress

        def stage_function(*args: Any, **kwargs: Any) -> Any:
            if progress.closed or progress.in_batch or not self._tools.on_training_thread():
                return function(*args, **kwargs)
            self.stop_waiting()
            try:
                result, batches, counts = self._infer(functools.partial(function, **kwargs), *args)
            finally:
                self.steps.leave()
            self.steps.end_inference(batches, counts)
            return result

        return stage_function

    def start_waiting(self) -> None:
        self._fetch = self._training.enter(FETCH)

    def stop_waiting(self) -> None:
        fetch, self._fetch = self._fetch, None
        self._training.leave(fetch)

    def _infer(self, function: StepFunction, *args: Any) -> Inferred:
        """Run and count one call of a stage's step function.

        This serves a function that is given a list of batches, and one whose batches cannot be seen.
        """
        is_list = len(args) == 1 and type(args[0]) is list
        counts = [
            self._tools.count(batch) for batch in (args[0] if is_list else [None] * self._planned_batches())
        ]
        self.steps.start()
        return Inferred(function(*args), len(counts), counts)

    def _knows(self, args: tuple[Any, ...]) -> bool:
        return False

    def _train(self, function: StepFunction, *args: Any) -> Any:
        raise NotImplementedError

    def _validate(self, function: StepFunction, *args: Any) -> Any:
        raise NotImplementedError

    def _train_unseen(self, function: StepFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._guard("Starting a step"):
            self._guard.note(
                "`train_function` has an unknown form, so steps have the host's times, with any input wait "
                "inside the call, and there is no loss or inferred sample count."
            )
            self.steps.start()
        result = function(*args, **kwargs)
        with self._guard("Ending a step"):
            count = self._planned_batches()
            self.steps.end(None, count, [self._tools.count(None)] * count)
        return result

    def _planned_batches(self) -> int:
        left = self.steps.left_in_pass
        return left if left is not None and 0 < left < self._per_execution else self._per_execution
