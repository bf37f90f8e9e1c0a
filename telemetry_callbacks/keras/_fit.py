"""One `Model.fit`, translated for `Training`."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._core.categories import EVALUATION
from .._core.guard import guarded
from .._training import FitCall, Frame, Instrumentation, Job, Training
from . import _internals
from ._backend import Backend
from ._jax import JaxBackend
from ._preemption import KerasStops
from ._settings import describe_job, parameter_count, precision_of, weights_key
from ._tensorflow import TensorFlowBackend
from ._torch import TorchBackend

_BACKENDS: dict[str, type[Backend]] = {
    "jax": JaxBackend,
    "tensorflow": TensorFlowBackend,
    "torch": TorchBackend,
}

_RANK_ZERO_SECONDS = 10.0
_LATE_ENDING = (
    "The call of `fit` could not be seen, so an exception ends the attempt only at exit or the next fit."
)


class _Counts(NamedTuple):
    """A model's counts at the end of its last epoch.

    Loss scaling and a new optimizer set the two counts of batches apart.
    """

    epochs: int
    batches: int
    optimizers_batches: int


_last_counts: weakref.WeakKeyDictionary[Any, _Counts] = weakref.WeakKeyDictionary()


def make_backend(training: Training, tools: Instrumentation, model: Any) -> Backend:
    return _BACKENDS.get(sys.modules["keras"].config.backend(), Backend)(training, tools, model)


class KerasFit:
    """Translates one call of Keras's `fit` for `Training`.

    Keras calls no hook after an exception, so what `fit` calls is wrapped.
    """

    def __init__(
        self,
        training: Training,
        tools: Instrumentation,
        model: Any,
        call: _internals.KerasCall,
        fit_call: FitCall,
    ) -> None:
        self.training, self.call = training, fit_call
        tools.patches.on_undo(fit_call.release)
        self.follows_callbacks = False
        self._model, self._arguments, self._tools, self._guard = model, call, tools, tools.guard
        self._backend = make_backend(training, tools, model)
        self._steps = self._backend.steps
        self._ending_on_error = fit_call.ending_on_error(training.close)
        self._ending_unless_data_ended = fit_call.ending_on_error(training.close, _internals.is_end_of_data)
        self._first_batch = self._uncounted = 0  # the latter by the optimizer
        self._evaluation: Frame | None = None
        self._validation_iterator: Any = None
        self._stops: KerasStops | None = None
        with self._guard("Tapping Keras"):
            wrap = tools.patches.wrap
            self.follows_callbacks = wrap(
                call.callback_list, "on_train_end", self._ending_after, _LATE_ENDING
            )
            if tools.options.save_on_preemption is not None and call.callback_list is not None:
                self._stops = KerasStops(training, tools, model, call, self.begin)
            for hook in _internals.HOOKS:
                wrap(call.callback_list, hook, self._ending_on_error, _LATE_ENDING)
            _internals.time_callbacks(tools, call.callbacks)
            _internals.warn_if_old(self._guard)
            _internals.time_checkpoints(tools, model, call.callbacks, self._note_save)
            # Another callback's own `evaluate` calls none of our hooks.
            untimed = _internals.changed("a callback's own `evaluate` counts as `other`")
            wrap(model, "evaluate", lambda f: self._ending_on_error(tools.timed(EVALUATION)(f)), untimed)
            judging = tools.timed(EVALUATION, lambda *_, **__: not training.progress.in_batch)
            for name in ("predict", "predict_on_batch", "test_on_batch"):
                wrap(model, name, judging, _internals.changed(f"a callback's `{name}` counts as `other`"))
            wrap(
                model, "reset_metrics", self._setting_aside, _internals.changed("a window's loss may be off")
            )

    def _find_first_batch(self, epoch: int, params: Mapping[str, Any]) -> None:
        """Find how many batches came before this fit.

        The optimizer's count is right only after all `on_train_begin` hooks, which may restore one.
        """
        with self._guard("Reading the optimizer's step"):
            self._first_batch = self._backend.learning.count_batches()
        counted, last = self._first_batch, _last_counts.get(self._model)
        by_epoch = epoch * (params.get("steps") or 0)
        # Fine-tuning often goes on from `history.epoch[-1]`, which is the number of the last epoch itself.
        follows_last = last is not None and epoch > 0 and last.epochs - epoch in (0, 1)
        if last is not None and (counted == last.optimizers_batches if counted else follows_last):
            self._first_batch = last.batches
        elif self._first_batch and _internals.scales_loss(self._model):
            self._first_batch = self._batches_of_save(max(self._first_batch, by_epoch))
        elif not self._first_batch and by_epoch:
            self._first_batch = by_epoch
            self._guard.note(
                "The model's optimizer has counted no steps, so the step restored is taken from the epoch."
            )
        self._uncounted = self._first_batch - counted
        if self._first_batch and last is None and not self._tools.saved_weights.is_named:
            self._tools.saved_weights.resumed_key = self._weights_key()

    def _batches_of_save(self, otherwise: int) -> int:
        """Give the batches before the restored save, with those whose update loss scaling skipped."""
        saved, key = self._tools.saved_weights, self._weights_key()
        found = None if key is None else saved.find(key)
        return saved.agree(max(found or 0, otherwise), self.training.progress.rank, _RANK_ZERO_SECONDS)

    def _note_save(self) -> None:
        """Leave a key to the saved weights, where a resume will need it to find its run or its step."""
        saved = self._tools.saved_weights
        if (not saved.is_named or _internals.scales_loss(self._model)) and (key := self._weights_key()):
            saved.note(key, self._steps.batches)

    def _weights_key(self) -> str | None:
        with self._guard.outside("Reading the weights"):
            return weights_key(self._model) if self.training.progress.rank == 0 else None
        return None

    def begin(self, epoch: int, params: Mapping[str, Any]) -> None:
        if self.training.progress.begun:
            return
        self._find_first_batch(epoch, params)
        backend, accumulation = self._backend, self._backend.learning.accumulation
        settings: dict[str, Any] = {}
        precision = None
        with self._guard("Describing the job"):
            settings = describe_job(self._model, self._arguments) | backend.layout()
            settings["hidden_input"] = not backend.sees_input or None
            precision = precision_of(self._model, backend.float32_precision())
            if params.get("steps") and params.get("epochs"):
                planned = self._first_batch + (params["epochs"] - epoch) * params["steps"]
                settings["total_steps"] = int(planned) // accumulation
        self.training.begin(
            Job(
                self._first_batch // accumulation,
                settings,
                precision,
                device=backend.torch_device(),
                counts_torch_flops=backend.counts_torch_flops,
                first_axis_is_samples=True,
                hidden_waits=backend.hidden_waits,
                why_no_flop_count=backend.why_no_flop_count,
                before_close=self._before_close,
                window_values=lambda is_last: backend.learning.take() or {},
                last_save=self._stops.last_save if self._stops else None,
                count_parameters=lambda: parameter_count(self._model),
            )
        )
        self._steps.batches = self._first_batch
        with self._guard("Preparing the backend"):
            backend.begin()
        self._follow_maker("train_function", backend.tap_training)
        self._follow_maker("test_function", backend.tap_validation)
        self._time_fetches(self._arguments.epoch_iterator, self._stops)
        self._arguments = _internals.KerasCall()  # so that the data is not kept

    def start_epoch(self, epoch: int, params: Mapping[str, Any]) -> None:
        self._steps.start_pass(params.get("steps"), is_last=epoch + 1 == params.get("epochs"))

    def start_validation(self) -> None:
        self.end_validation()
        self._evaluation = self.training.enter(EVALUATION)
        if self._evaluation is not None and self.training.progress.begun:
            iterator = _internals.validation_iterator(self._model)
            if iterator is not self._validation_iterator:
                self._validation_iterator = iterator
                self._time_fetches(iterator)

    def end_validation(self) -> None:
        evaluation, self._evaluation = self._evaluation, None
        self.training.leave(evaluation)

    def end_epoch(self, epoch: int, logs: Mapping[str, Any]) -> None:
        self.training.record(self._backend.learning.not_from_steps(logs), averaged=False)
        self.training.end_epoch(epoch)
        batches, counter = self._steps.batches, self._backend.learning.counter
        may_skip = counter is not None and _internals.scales_loss(self._model)
        counted = int(counter.numpy()) if may_skip else batches - self._uncounted
        _last_counts[self._model] = _Counts(epoch + 1, batches, counted)

    def _time_fetches(self, iterator: Any, stops: KerasStops | None = None) -> None:
        def wrapper(advance: Callable[[], Any]) -> Callable[..., Any]:
            timed = functools.partial(self._tools.fetch, advance) if self._backend.sees_input else advance
            return self._ending_unless_data_ended(stops.fetching(timed) if stops else timed)

        otherwise = "The loop over the data could not be seen, so some input wait is inside `other`."
        self._tools.patches.wrap(iterator, "__next__", wrapper, otherwise)

    def _ending_after(self, tell_all: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `on_train_end` to end the attempt after the last callback, which may wait for a save."""

        def on_train_end(*args: Any, **kwargs: Any) -> None:
            if self._stops is not None:
                self._stops.catch_up_at_the_end()
            tell_all(*args, **kwargs)
            self.training.close(None)

        return self._ending_on_error(on_train_end)

    def _setting_aside(self, reset: Callable[[], None]) -> Callable[..., Any]:
        def reset_metrics() -> None:
            if self._is_counting():
                self._backend.learning.set_aside()
            reset()

        return reset_metrics

    def _follow_maker(self, name: str, tap: Callable[[Any], Any]) -> None:
        """Tap a step function, now and whenever Keras makes it again.

        A callback may compile the model anew, and have Keras make another function.
        """

        def wrapper(make: Callable[..., Any]) -> Callable[..., Any]:
            def make_and_tap(*args: Any, **kwargs: Any) -> Any:
                before = getattr(self._model, name, None)
                result = make(*args, **kwargs)
                if getattr(self._model, name, None) is not before and self._is_counting():
                    self._tap(name, tap)
                return result

            return make_and_tap

        self._tap(name, tap)
        otherwise = _internals.changed("steps are not seen after the model is compiled anew")
        self._tools.patches.wrap(self._model, f"make_{name}", wrapper, otherwise)

    @guarded
    def _tap(self, name: str, tap: Callable[[Any], Any]) -> None:
        # There is none until Keras first needs it.
        if (function := getattr(self._model, name, None)) is not None:
            self._tools.patches.shadow(self._model, name, self._ending_unless_data_ended(tap(function)))

    def _is_counting(self) -> bool:
        return not self.training.progress.closed and self._tools.on_training_thread()

    def _before_close(self, status: str) -> None:
        self._backend.abandon()
        self._validation_iterator = None
        if status == "completed" and self._steps.passes and not self._steps.has_run:
            self._guard.note(
                "No step was seen. A loop that does not call `train_function` needs `Telemetry`."
            )
