"""Keras on JAX: the step takes and returns all state, and returns before the device has run it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .._core import metrics
from .._core.guard import guarded
from .._training import BatchCounts, Instrumentation, Patches, Training, xla_flops
from . import _internals
from ._backend import Backend, Inferred, StepFunction

_TRAINABLE, _OPTIMIZER, _METRICS = 0, 2, 3  # parts of the state


class JaxBackend(Backend):
    """The backend for JAX, which reads variables from the step's state and times steps by their arrays."""

    def __init__(self, training: Training, tools: Instrumentation, model: Any) -> None:
        super().__init__(training, tools, model)
        self._jax, self._keras = sys.modules["jax"], sys.modules["keras"]
        self._state: Any = None  # its arrays are deleted when the next step takes them
        self._places: dict[int, tuple[int, int]] = {}
        self._measured: list[BatchCounts | None] = []
        options = tools.options
        self._wants_norms = options.log_norms is True
        rules = (options.samples_per_batch, options.tokens_per_batch, options.flops_per_batch)
        self._shows_values = any(map(callable, rules))
        self._gradient_norm = self._measure_gradients = self._measure_parameters = None
        self._stacks = _internals.stacks_batches()

    def layout(self) -> dict[str, int]:
        distribution = self._keras.distribution.distribution()
        if distribution is None:
            processes = self._jax.process_count()
            return {"devices": processes, "data_parallel_size": processes}
        return {"devices": int(distribution.device_mesh.devices.size), "data_parallel_size": 1}

    def float32_precision(self) -> str | None:
        platform, chosen = self._jax.default_backend(), self._jax.config.jax_default_matmul_precision
        if platform == "cpu" or (platform == "gpu" and chosen in ("highest", "float32")):
            return "fp32"
        return {"gpu": "tf32", "tpu": "bf16"}.get(platform) if chosen in (None, "default") else None

    @property
    def hidden_waits(self) -> str:
        return (
            "On JAX the wait for other ranks is inside the compiled step, so a rank that is slow on "
            "input is named, but one that computes slowly is not."
        )

    def begin(self) -> None:
        if self._tools.options.log_norms is None:
            self._guard.note(
                "On JAX the norms cost a compilation and an extra pass: set log_norms=True for them."
            )

    def tap_training(self, function: StepFunction) -> StepFunction:
        model = self._model
        parts = {_OPTIMIZER: getattr(model.optimizer, "variables", ()), _METRICS: model.metrics_variables}
        self._places = {
            id(v): (part, i) for part, variables in parts.items() for i, v in enumerate(variables)
        }
        self._state = self._measure_gradients = None
        if self._wants_norms:
            self._prepare_norms()
        return super().tap_training(function)

    def copy(self, variables: Sequence[Any]) -> list[Any]:
        """Copy variables' values from the step's state, as during an epoch the variables themselves are
        empty.
        """
        try:
            arrays = [self._state[part][index] for part, index in (self._places[id(v)] for v in variables)]
            # One device's copy of a replicated scalar, so that no other process has to take part.
            return list(
                self._jax.device_put([array.addressable_data(0) for array in arrays], may_alias=False)
            )
        except (
            LookupError,
            TypeError,
            AttributeError,
            RuntimeError,
        ):  # no such state, or a failed step has it
            return [None] * len(variables)

    def norms(self) -> dict[str, Any]:
        if self._measure_parameters is None:
            return {}
        gradient, self._gradient_norm = self._gradient_norm, None
        parameters = self._measure_parameters(self._state[_TRAINABLE])
        return {metrics.GRAD_NORM: gradient, metrics.PARAM_NORM: parameters}

    def on_host(self) -> AbstractContextManager[Any]:
        try:
            host: AbstractContextManager[Any] = self._jax.default_device(
                self._jax.local_devices(backend="cpu")[0]
            )
        except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
            return nullcontext()
        return host

    def _knows(self, args: tuple[Any, ...]) -> bool:
        return len(args) == 2 and isinstance(args[0], tuple) and isinstance(args[1], Iterator)

    def _train(self, function: StepFunction, *args: Any) -> Any:
        state, iterator = args
        data = self._tools.fetch(iterator.__next__)
        self._before_step(state, data)
        result = function(state, self._batches(data, iterator))
        self._after_step(result)
        return result

    def _validate(self, function: StepFunction, *args: Any) -> Any:
        state, iterator = args
        data = self._tools.fetch(iterator.__next__)
        self._training.start_batch()
        result = function(state, self._batches(data, iterator))
        self._watch(result)
        return result

    def _infer(self, function: StepFunction, *args: Any) -> Inferred:
        if not self._knows(args):
            return super()._infer(function, *args)
        state, iterator = args
        data = self._tools.fetch(iterator.__next__)
        self._measured = []
        with self._guard("Counting a batch"):
            self._measured = [self._tools.count(batch) for batch in self._in_execution(data)]
        self.steps.start()
        result = function(state, self._batches(data, iterator))
        self._tools.follow_arrays(result[0])
        return Inferred(result, len(self._measured) or 1, self._measured)

    def _in_execution(self, data: Any) -> Sequence[Any]:
        """The batches that one fetch has brought."""
        return (data,) if self._per_execution == 1 or not self._stacks else self._unstacked(data)

    def _batches(self, first: Any, rest: Iterator[Any]) -> Iterator[Any]:
        yield first
        while True:
            with self._guard("Following an execution"):
                # Without this, a fetch that the device's work hides would look like a wait.
                self._watch((_internals.logs_so_far(sys._getframe(1)),))
            try:
                data = self._tools.fetch(rest.__next__)
            except StopIteration:
                return
            if not self._training.progress.evaluating:
                self._measured.append(self._tools.count(data))
            yield data

    @guarded
    def _before_step(self, state: Any, data: Any) -> None:
        # Keras hands back the state that it was given, unless a callback has had the model in between.
        is_new, self._state = state is not self._state, state
        self.learning.before_step(is_new)
        batches = self._in_execution(data)
        first = self._tools.count(batches[0])
        if self._tools.wants_flop_count:
            with self._guard("Counting FLOPs"):
                flops = xla_flops(self._model.train_step, state, batches[0], guard=self._guard)
                self._tools.learn_flops(flops, first)
        self._measured = [first, *map(self._tools.count, batches[1:])]
        self.steps.start()
        if self._measure_gradients is not None and self.steps.is_reported(1):
            with self._guard.outside("The gradient norm") as shield:
                self._gradient_norm = self._measure_gradients(state, data)
            if shield.error is not None:
                self._measure_gradients = None

    @guarded
    def _after_step(self, result: Any) -> None:
        logs, self._state = result
        self._watch(result)
        self.steps.end(logs, len(self._measured) or 1, self._measured)

    @guarded
    def _watch(self, result: Any) -> None:
        if hasattr(result[0], "shape") or result[0]:  # predictions may be one array
            self._tools.follow_arrays(result[0])
        else:
            self._guard.note("A step returned no logs to wait for, so its time may be that of its dispatch.")

    def _unstacked(self, data: Any) -> Sequence[Any]:
        if _internals.is_remainder(data):
            return list(data)
        tree = self._keras.tree

        def each(take: Any) -> Any:
            return tree.map_structure(lambda array: None if array is None else take(array), data)

        count = next(array for array in tree.flatten(data) if array is not None).shape[0]
        if self._shows_values:
            return [each(lambda array, index=index: array[index]) for index in range(count)]
        return [each(lambda array: self._jax.ShapeDtypeStruct(array.shape[1:], array.dtype))] * count

    def _prepare_norms(self) -> None:
        self._measure_parameters = self._jax.jit(self._norm)
        if self._model.steps_per_execution > 1 or _internals.scales_loss(self._model):
            self._guard.note(
                "On JAX there is no gradient norm with steps_per_execution or dynamic loss scaling."
            )
        else:
            self._measure_gradients = self._jax.jit(self._repeat_for_gradient_norm)

    def _repeat_for_gradient_norm(self, state: Any, data: Any) -> Any:
        """Give the gradient's norm from a second, stateless run of the step.

        The program that makes the weights thus stays as it is.
        """
        norms: list[Any] = []
        with Patches(self._guard) as patches:
            _internals.watch_gradients(patches, self._model.optimizer, lambda g: norms.append(self._norm(g)))
            self._model.train_step(state, data)
        if len(norms) != 1:
            self._guard.note(
                "The step does not make one update with the model's optimizer: no gradient norm."
            )
            return None
        return norms[0]

    def _norm(self, arrays: Sequence[Any]) -> Any:
        jnp = self._jax.numpy
        wide = [a.astype(jnp.promote_types(a.dtype, jnp.float32)) for a in arrays if a is not None]
        return jnp.sqrt(sum(jnp.sum(jnp.square(array)) for array in wide))
