"""A window's loss, learning rate, norms and metrics. Variables are copied here and read off this thread."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .._core import metrics
from .._core.guard import guarded
from .._training import Instrumentation, detached, snapshot, to_floats
from . import _internals

_Copies = list[Any]
_MAX_STRETCHES = 1000


class Variables(Protocol):
    """What `KerasLearning` needs of a backend to read the model's variables."""

    def copy(self, variables: Sequence[Any]) -> _Copies:
        """Copy the variables' present values, with no wait for the device."""

    def norms(self) -> dict[str, Any]:
        """Give the norms of the step that just ended."""

    def on_host(self) -> AbstractContextManager[Any]:
        """Give a context that keeps this thread's operations out of the accelerator's queue."""


class KerasLearning:
    """Collects a window's loss, learning rate, norms and metrics.

    Keras logs the loss as a mean over the epoch so far. A window's is the growth of that mean's sums.
    """

    def __init__(self, tools: Instrumentation, model: Any, variables: Variables) -> None:
        self._model, self._variables, self._guard = model, variables, tools.guard
        self._wants_norms = tools.options.log_norms is not False
        self.accumulation = 1
        self.counter: Any = None
        self.sample_counter: Any = None  # the samples so far in this epoch, if the step is Keras's own
        self._loss_sums: list[Any] = []  # the total and the count of each mean named "loss"
        self._rate_variable = self._schedule = self._optimizer = None
        self._first_count = 0
        self._rate = self._used_rate = None
        self._logs: Any = None
        self._step_names: set[str] = set()
        self._norms: dict[str, Any] = {}
        self._sums_before: _Copies | None = None
        self._stretches: list[tuple[_Copies, _Copies]] = []
        self.logs_a_mean = False

    def count_batches(self) -> int:
        """Give the batches that the optimizer has counted.

        Call it only between epochs, as it waits for the device.
        """
        optimizer = _internals.updating_optimizer(self._model)
        self.accumulation = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        counter = _internals.batch_counter(optimizer)
        if counter is None:
            self._first_count = int(getattr(optimizer, "iterations", 0)) * self.accumulation
        else:
            self._first_count = int(counter.numpy())
        return self._first_count

    def find_variables(self) -> None:
        keras, optimizer = sys.modules["keras"], _internals.updating_optimizer(self._model)
        if self._optimizer is not None and optimizer is not self._optimizer:
            self._first_count = -1
        self._optimizer, self.counter = optimizer, _internals.batch_counter(optimizer)
        source = _internals.rate_source(optimizer)
        self._rate_variable = source if isinstance(source, keras.Variable) else None
        self._schedule = (
            source if isinstance(source, keras.optimizers.schedules.LearningRateSchedule) else None
        )
        if self.counter is None or (self._rate_variable is None and self._schedule is None):
            self._guard.note("The learning rate is neither a number nor a schedule, so it is not logged.")
        means = [m for m in self._model.metrics if m.name == "loss" and isinstance(m, keras.metrics.Mean)]
        self._loss_sums = [variable for mean in means for variable in (mean.total, mean.count)]
        self.logs_a_mean = getattr(self._model.train_step, "__module__", "").startswith("keras.")
        self.sample_counter = means[0].count if means and self.logs_a_mean else None
        self._sums_before = None

    def before_step(self, rate_may_differ: bool = True) -> None:
        if self._sums_before is None:
            self._sums_before = self._variables.copy(self._loss_sums)
        # Copied beforehand, as a callback may have set the next step's rate by the time the fit ends.
        if rate_may_differ and self._rate_variable is not None:
            (self._rate,) = self._variables.copy([self._rate_variable])

    def after_step(self, logs: Any, stepped: bool) -> Any:
        """Keep a step's logs, and give its loss as Keras logs it."""
        self._logs = logs
        if stepped:
            self._used_rate = self._rate
        return detached(logs.get("loss")) if isinstance(logs, Mapping) else None

    @guarded
    def measure_norms(self) -> None:
        if self._wants_norms:
            self._norms = self._variables.norms()

    @guarded
    def set_aside(self) -> None:
        """Keep the loss's sums and the logs, before Keras resets its metrics for an epoch or
        for validation.
        """
        self._cut_sums()
        self._sums_before, self._logs = None, self._logged()

    @guarded
    def take(self) -> dict[str, Any]:
        self._cut_sums()
        stretches, self._stretches = self._stretches, []
        norms, self._norms = self._norms, {}
        values = {**self._logged(), **norms, metrics.LOSS: functools.partial(self._mean_loss, stretches)}
        if self.counter is not None:
            (count,) = self._variables.copy([self.counter])
            values[metrics.LEARNING_RATE] = functools.partial(
                self._last_rate, count, self._used_rate, self._schedule
            )
        return values

    def not_from_steps(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """The part of an epoch's logs that no window has, such as `val_loss`."""
        self._logged()
        return {name: snapshot(value) for name, value in logs.items() if name not in self._step_names}

    def _logged(self) -> dict[str, Any]:
        values = {name: snapshot(value) for name, value in _flat(self._logs)}
        self._step_names = set(values)
        return values

    def _cut_sums(self) -> None:
        if self._sums_before is not None:
            now = self._variables.copy(self._loss_sums)
            self._stretches.append((self._sums_before, now))
            self._sums_before = now
            del self._stretches[:-_MAX_STRETCHES]

    # Off the training thread

    def _mean_loss(self, stretches: list[tuple[_Copies, _Copies]]) -> float | None:
        total = count = 0.0
        for before, after in stretches:
            pairs = zip(to_floats(before), to_floats(after), strict=True)
            growth = [new - old for old, new in pairs if old is not None and new is not None]
            if len(growth) < len(before):
                return None
            # A custom `train_step` keeps either Keras's mean or one of its own.
            for more_total, more_count in zip(growth[::2], growth[1::2], strict=True):
                if more_count > 0:
                    total, count = total + more_total, count + more_count
                    self.logs_a_mean = True
                    break
        return total / count if count else None

    def _last_rate(self, counted: Any, rate: Any, schedule: Any) -> Any:
        (count,) = to_floats([counted])
        if count is None:
            return None
        if count == self._first_count:
            self._guard.note(
                "The model's own optimizer made no update in a window, which has no learning rate."
            )
            return None
        if schedule is None:
            return rate
        with self._guard.outside("The learning-rate schedule"), self._variables.on_host():
            index = int(count) // self.accumulation * self.accumulation - 1
            return schedule(sys.modules["keras"].ops.convert_to_tensor(index, self.counter.dtype))
        return None


def _flat(logs: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(logs, Mapping):
        for name, value in logs.items():
            if isinstance(value, Mapping):
                yield from _flat(value)
            else:
                yield name, value
