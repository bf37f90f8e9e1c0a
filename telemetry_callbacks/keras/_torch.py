"""Keras on torch: the step is given a list of batches that were fetched before it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from .._core.guard import guarded
from .._training import BatchCounts, Instrumentation, TorchNorms, Training, is_a, torch_float32_precision
from . import _internals
from ._backend import Backend, StepFunction


class TorchBackend(Backend):
    """The backend for torch, whose step function is given its batches as a list."""

    counts_torch_flops = True

    def __init__(self, training: Training, tools: Instrumentation, model: Any) -> None:
        super().__init__(training, tools, model)
        self._keras = sys.modules["keras"]
        self._norms = TorchNorms(tools.options.log_norms, self._guard)
        self._measured: list[BatchCounts | None] = []
        self._watched_optimizer: Any = None
        self._wants_gradients = False

    @property
    def _is_compiled(self) -> bool:
        """Whether the step is compiled.

        Nothing of ours may then run inside it: it would be traced, and split the graph.
        """
        return bool(self._model.jit_compile and not self._model.run_eagerly)

    def torch_device(self) -> Any:
        weights = self._model.weights
        return weights[0].value.device if weights else None

    def layout(self) -> dict[str, int]:
        # With ModelParallel a batch is a DTensor, which has the global shape.
        is_global = is_a(self._keras.distribution.distribution(), "ModelParallel")
        size = self._training.progress.ranks
        return {"devices": size, "data_parallel_size": 1 if is_global else size}

    def float32_precision(self) -> str | None:
        model = self._model
        on_gpu = getattr(self.torch_device(), "type", None) == "cuda"
        guard = self._guard if model.compute_dtype == "float32" else None
        return torch_float32_precision(model if on_gpu else None, guard)

    @property
    def hidden_waits(self) -> str:
        if not self._is_compiled:
            return ""
        return (
            "The wait for other ranks is inside the compiled step, so a rank that is slow on input is "
            "named, but one that computes slowly is not."
        )

    def tap_training(self, function: StepFunction) -> StepFunction:
        optimizer = self._model.optimizer
        if optimizer is not None and optimizer is not self._watched_optimizer and not self._is_compiled:
            self._watched_optimizer = optimizer
            if self._norms.wanted:
                inner = _internals.updating_optimizer(self._model)
                _internals.watch_gradients(self._tools.patches, inner, self._see_gradients)
        return super().tap_training(function)

    def copy(self, variables: Sequence[Any]) -> list[Any]:
        return [variable.value.detach().clone() for variable in variables]

    def norms(self) -> dict[str, Any]:
        self._norms.measure_parameters([variable.value for variable in self._model.trainable_weights])
        if not self._norms.has_gradients:
            self._guard.note(
                "A window has no gradient norm where the step is compiled, or makes no update with the "
                "model's own optimizer."
            )
        return self._norms.take()

    def on_host(self) -> AbstractContextManager[Any]:
        host: AbstractContextManager[Any] = self._keras.device("cpu")
        return host

    def _knows(self, args: tuple[Any, ...]) -> bool:
        return len(args) == 1 and type(args[0]) is list and bool(args[0])

    def _train(self, function: StepFunction, *args: Any) -> Any:
        (batches,) = args
        self._before_step(batches)
        logs = function(batches)
        self._after_step(logs, len(batches))
        return logs

    def _validate(self, function: StepFunction, *args: Any) -> Any:
        self._training.start_batch()
        return function(*args)

    @guarded
    def _before_step(self, batches: list[Any]) -> None:
        self._measured = [self._tools.count(batch) for batch in batches]
        self._wants_gradients = self.steps.is_reported(len(batches))
        self.learning.before_step()
        self.steps.start()

    @guarded
    def _after_step(self, logs: Any, batches: int) -> None:
        self.steps.end(logs, batches, self._measured)

    @guarded
    def _see_gradients(self, gradients: list[Any]) -> None:
        if self._wants_gradients:
            # The probe takes a torch optimizer, and Keras has its gradients in a list.
            holders = [SimpleNamespace(grad=gradient) for gradient in gradients]
            self._norms.measure_gradients(SimpleNamespace(param_groups=[{"params": holders}]))
