"""Translates one `Model.evaluate` or `predict` outside a fit for `Training`. Each batch is a step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from .._training import FitCall, Instrumentation, Job, Training, around
from . import _internals
from ._fit import make_backend
from ._settings import describe_stage, parameter_count, precision_of


class KerasStage:
    """Translates one call of Keras's `evaluate` or `predict` for `Training`.

    `stage` is "test" or "predict", by which Keras also names its hooks and the model's step function.
    """

    def __init__(
        self,
        training: Training,
        tools: Instrumentation,
        model: Any,
        call: _internals.KerasCall,
        stage_call: FitCall,
        stage: str,
    ) -> None:
        self.training, self.call = training, stage_call
        tools.patches.on_undo(stage_call.release)
        self._follows_callbacks = False
        self._tools, self._guard, self._model, self._stage = tools, tools.guard, model, stage
        self._backend = make_backend(training, tools, model)
        with self._guard("Tapping Keras"):
            self._tap_callbacks(call)
            self._tap_batches(call)

    def begin(self, call: _internals.KerasCall, params: Mapping[str, Any]) -> None:
        backend, model = self._backend, self._model
        settings: dict[str, Any] = {}
        precision = None
        with self._guard("Describing the job"):
            settings = describe_stage(model, call, params.get("steps")) | backend.layout()
            settings["hidden_input"] = (self._stage == "test" and not backend.sees_input) or None
            precision = precision_of(model, backend.float32_precision())
        self.training.begin(
            Job(
                0,
                settings,
                precision,
                device=backend.torch_device(),
                counts_torch_flops=backend.counts_torch_flops,
                why_no_flop_count=""
                if backend.counts_torch_flops
                else "counts only the steps of a fit here.",
                count_parameters=lambda: parameter_count(model),
            )
        )
        backend.steps.start_pass(params.get("steps"), is_last=True)

    def end(self, results: dict[str, Any]) -> None:
        """Record the stage's results, in our own last hook.

        The stage closes after every callback's, where that can be seen.
        """
        self.training.record(results, averaged=False)
        if not self._follows_callbacks:
            self.training.close(None)

    def _tap_callbacks(self, call: _internals.KerasCall) -> None:
        """Wrap the callbacks' hooks, so that the stage ends with them.

        Keras calls no hook after an exception, so what the stage calls is wrapped.
        """
        wrap, stage = self._tools.patches.wrap, self._stage
        late = _internals.changed("an exception ends the stage only at exit or the next one")
        hooks = [f"on_{stage}_{moment}" for moment in ("batch_begin", "batch_end", "end")]
        watched = self.call.ending_on_error(self.training.close)
        if stage == "predict" and self._backend.fetches_after_batch_begin:
            wrap(call.callback_list, hooks[0], around(after=self._backend.start_waiting), late)
        for hook in hooks[:-1]:
            wrap(call.callback_list, hook, watched, late)
        ending = around(self._backend.stop_waiting, lambda: self.training.close(None))
        self._follows_callbacks = wrap(call.callback_list, hooks[-1], lambda end: watched(ending(end)), late)
        _internals.time_callbacks(self._tools, call.callbacks, hooks)

    def _tap_batches(self, call: _internals.KerasCall) -> None:
        watched = self.call.ending_on_error(self.training.close, _internals.is_end_of_data)
        name = f"{self._stage}_function"
        function = self._backend.tap_stage(getattr(self._model, name))
        self._tools.patches.shadow(self._model, name, watched(function))

        def timed(advance: Callable[[], Any]) -> Callable[..., Any]:
            return watched(functools.partial(self._tools.fetch, advance))

        otherwise = "The loop over the data could not be seen, so some input wait is inside `other`."
        self._tools.patches.wrap(call.epoch_iterator, "__next__", timed, otherwise)
