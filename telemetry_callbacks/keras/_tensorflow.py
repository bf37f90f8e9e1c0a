"""Keras on TensorFlow: the step is given an iterator, and Keras waits for the device after each call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from msgspec.structs import replace

from .._core import metrics
from .._core.categories import COMPILATION
from .._core.guard import guarded
from .._training import BatchCounts, Instrumentation, Patches, Training
from . import _internals
from ._backend import Backend, Inferred, StepFunction

_MAX_SHAPES = 4096
_NO_NORM = -1.0
_FETCHED_IN_GRAPH = (
    "With steps_per_execution, TensorFlow fetches inside its graph: input wait is unknown and counts as part "
    "of the steps, and functions of the batch cannot be called."
)
_UNSEEN = "A batch could not be seen, so its input wait counts as part of its step."


class TensorFlowBackend(Backend):
    """The backend for TensorFlow, which taps the step's iterator to time fetches and see batches."""

    why_no_flop_count = "cannot count TensorFlow: give a number or a function."
    fetches_after_batch_begin = True

    def __init__(self, training: Training, tools: Instrumentation, model: Any) -> None:
        super().__init__(training, tools, model)
        self._tf = sys.modules["tensorflow"]
        self._strategy = model.distribute_strategy
        self._replicas: int = self._strategy.num_replicas_in_sync
        self._iterator_types = (self._tf.data.Iterator, self._tf.distribute.DistributedIterator)
        self._training_traces = self._validation_traces = _Retraces(training, tools, None, False)
        self._batch: Any = None
        self._iterator: Any = None
        self._counts_before: list[float] = []
        self._gradient_norm: Any = None

    @property
    def sees_input(self) -> bool:
        return self._per_execution == 1

    def layout(self) -> dict[str, int]:
        # The batches of a process's replicas are added up.
        ranks = self._training.progress.ranks
        return {"devices": max(self._replicas, ranks), "data_parallel_size": ranks}

    def float32_precision(self) -> str | None:
        config = self._tf.config
        in_use = config.get_visible_devices("GPU") and config.experimental.tensor_float_32_execution_enabled()
        return "tf32" if in_use else "fp32"

    def begin(self) -> None:
        tools = self._tools
        if not self.sees_input:
            self._guard.note(_FETCHED_IN_GRAPH)
        if tools.options.log_norms is None:
            self._guard.note("On TensorFlow the norms cost extra operations: set log_norms=True for them.")
        elif tools.options.log_norms:
            self._store_gradient_norms()

    def abandon(self) -> None:
        self._iterator = None

    def tap_training(self, function: StepFunction) -> StepFunction:
        self._training_traces = self._watch_traces(function)
        return super().tap_training(self._fetching_apart(function))

    def tap_validation(self, function: StepFunction) -> StepFunction:
        self._validation_traces = self._watch_traces(function)
        return super().tap_validation(self._fetching_apart(function))

    def tap_stage(self, function: StepFunction) -> StepFunction:
        if function is self._model.test_function:
            self._validation_traces = self._watch_traces(function)
            function = self._fetching_apart(function)
            if not self.sees_input:
                self._guard.note(_FETCHED_IN_GRAPH)
        return super().tap_stage(function)

    def copy(self, variables: Sequence[Any]) -> list[Any]:
        return [variable.value.read_value() for variable in variables]

    def norms(self) -> dict[str, Any]:
        if not self._tools.options.log_norms:
            return {}
        norms = {metrics.PARAM_NORM: self._norm([weight.value for weight in self._model.trainable_weights])}
        if self._gradient_norm is not None and (norm := float(self._gradient_norm)) != _NO_NORM:
            norms[metrics.GRAD_NORM] = norm
            self._gradient_norm.assign(_NO_NORM)
        return norms

    def on_host(self) -> AbstractContextManager[Any]:
        host: AbstractContextManager[Any] = self._tf.device("cpu")
        return host

    def _knows(self, args: tuple[Any, ...]) -> bool:
        return len(args) == 1 and isinstance(args[0], (*self._iterator_types, Iterator))

    def _train(self, function: StepFunction, *args: Any) -> Any:
        if self.sees_input and args[0] is not self._iterator:
            # The last epoch's iterator waits for its prefetch as it is freed, so that happens here.
            self._tools.fetch(lambda: setattr(self, "_iterator", args[0]))
        self._before_step()
        logs = self._call(function, args[0], self._training_traces)
        self._after_step(logs)
        return logs

    def _validate(self, function: StepFunction, *args: Any) -> Any:
        self._training.start_batch()
        logs = self._call(function, args[0], self._validation_traces)
        self._batch = None
        return logs

    def _infer(self, function: StepFunction, *args: Any) -> Inferred:
        if not (self._knows(args) and self.sees_input):
            inferred = super()._infer(function, *args)
            if self._replicas > 1 and type(args[0]) is list:
                return inferred._replace(
                    counts=[part for batch in args[0] for part in self._count_parts(batch)]
                )
            return inferred
        self.steps.start()
        logs = self._call(function, args[0], self._validation_traces)
        batch, self._batch = self._batch, None
        return Inferred(logs, 1, self._count_parts(batch))

    def _count_parts(self, batch: Any) -> list[BatchCounts | None]:
        """Count each replica's part of a batch."""
        is_whole = self._replicas == 1 or batch is None
        parts = [batch] if is_whole else self._strategy.experimental_local_results(batch)
        return [self._tools.count(part) for part in parts]

    def _call(self, function: StepFunction, iterator: Any, traces: _Retraces) -> Any:
        """Call a step function, and time the fetch inside it.

        Keras picks its path by the iterator's type, so the iterator is tapped and not replaced.
        """

        def get_next(advance: Callable[[], Any]) -> Any:
            optional = self._tools.fetch(advance)
            traces.start()
            patches.wrap(optional, "get_value", lambda get: functools.partial(self._keep_batch, get), _UNSEEN)
            return optional

        traces.start()
        with Patches(self._guard) as patches:
            if self.sees_input:
                patches.wrap(
                    iterator, "get_next_as_optional", lambda f: functools.partial(get_next, f), _UNSEEN
                )
            logs = function(iterator)
        self._await_logs(logs, traces)
        return logs

    def _fetching_apart(self, function: StepFunction) -> StepFunction:
        """Has an older Keras fetch before the step's graph, as 3.16 does, so that the fetch can be timed."""
        if self._model.steps_per_execution > 1 or (graph := _internals.fetching_graph(function)) is None:
            return function
        traced: list[Any] = []

        def step(iterator: Any) -> Any:
            if not (self._tools.on_training_thread() and isinstance(iterator, self._iterator_types)):
                return function(iterator)
            if hasattr(graph, "get_concrete_function") and (spec := iterator.element_spec) not in traced:
                # The step is traced for the dataset's shapes, not one batch's, so it is Keras's own graph.
                graph.get_concrete_function(iterator)
                traced.append(spec)
            if not (optional := iterator.get_next_as_optional()).has_value():
                raise StopIteration
            return function(iter((optional.get_value(),)))

        return step

    def _keep_batch(self, get_value: Callable[[], Any]) -> Any:
        self._batch = get_value()
        return self._batch

    @guarded
    def _await_logs(self, logs: Any, traces: _Retraces) -> None:
        # Keras is about to read these, so waiting here adds no wait, and puts it inside the step.
        first = next(iter(logs.values()), None) if isinstance(logs, dict) else None
        if hasattr(first, "numpy"):
            with self._guard.outside("Waiting for the device"):
                first.numpy()  # type: ignore[union-attr]
        traces.end(self._batch)

    @guarded
    def _before_step(self) -> None:
        self._batch = None
        self.steps.start()
        self.learning.before_step()
        if not self.sees_input:
            self._counts_before = self._counts()

    @guarded
    def _after_step(self, logs: Any) -> None:
        batch, self._batch = self._batch, None
        if not self.sees_input:
            self.steps.end(logs, *self._count_unseen())
            return
        if batch is None:
            self._guard.note(_UNSEEN)
        self.steps.end(logs, 1, self._count_parts(batch))

    def _counts(self) -> list[float]:
        """The batches that the optimizer has counted, and the samples in Keras's mean of the loss."""
        variables = (self.learning.counter, self.learning.sample_counter)
        return [0.0 if variable is None else float(variable.numpy()) for variable in variables]

    def _count_unseen(self) -> tuple[int, list[BatchCounts | None]]:
        counted, samples = (new - old for old, new in zip(self._counts_before, self._counts(), strict=True))
        # A custom step may make no update or several for a batch, and loss scaling skips some.
        skips = _internals.scales_loss(self._model)
        is_exact = self.learning.sample_counter is not None and not skips and counted > 0
        batches = int(counted) if is_exact else self._planned_batches()
        parts, amounts = batches * self._replicas, self._tools.count(None)
        if amounts is not None and samples > 0 and self._tools.options.samples_per_batch is None:
            amounts = replace(amounts, samples=samples / parts)
        return batches, [amounts] * parts

    def _watch_traces(self, function: StepFunction) -> _Retraces:
        model = self._model
        graph = _internals.graph_function(function, model.steps_per_execution)
        if not model.run_eagerly:
            otherwise = "TensorFlow's tracing could not be seen, so retracing is not told from stalls."
            self._tools.patches.wrap(graph, "_initialize", self._tools.timed(COMPILATION), otherwise)
        return _Retraces(self._training, self._tools, graph, bool(model.jit_compile))

    def _store_gradient_norms(self) -> None:
        """Train with a graph of our own that also keeps the norm. The model gets its own back at the end."""
        model, patches = self._model, self._tools.patches
        if model.jit_compile or self._replicas > 1:
            # Under XLA one more operation can change how the others are fused, and so their rounding.
            self._guard.note("On TensorFlow there is no gradient norm with jit_compile or several replicas.")
            return
        stored = self._gradient_norm = self._tf.Variable(_NO_NORM, trainable=False)
        optimizer = _internals.updating_optimizer(model)
        _internals.watch_gradients(patches, optimizer, lambda grads: stored.assign(self._norm(grads)))
        for_later_fits = model.train_function
        model.make_train_function(force=True)
        ours, model.train_function = model.train_function, for_later_fits
        patches.shadow(model, "train_function", ours)

    def _norm(self, tensors: Sequence[Any]) -> Any:
        tf = self._tf
        values = [self._summed(tensor) for tensor in tensors if tensor is not None]
        return tf.linalg.global_norm([tf.cast(value, tf.float32) for value in values])

    def _summed(self, tensor: Any) -> Any:
        """Give a gradient's values, with a sparse one's repeated rows added up.

        An embedding's gradient may name a row several times, which must be added before squaring.
        """
        tf = self._tf
        if not isinstance(tensor, tf.IndexedSlices):
            return tf.convert_to_tensor(tensor)
        rows, positions = tf.unique(tensor.indices)
        return tf.math.unsorted_segment_sum(tensor.values, positions, tf.size(rows))


class _Retraces:
    """Books the time that TensorFlow spends tracing again.

    Where a call traced, or gave XLA a new shape, its excess over the last plain call is compilation.
    """

    def __init__(
        self, training: Training, tools: Instrumentation, graph: Any, compiles_each_shape: bool
    ) -> None:
        self._training, self._graph, self._compiles_each_shape = training, graph, compiles_each_shape
        self._now_ns = tools.now_ns
        self._traces = graph.experimental_get_tracing_count() if graph is not None else 0
        self._shapes: set[tuple[str, ...]] = set()
        self._began_ns = 0
        self._usual_ns: int | None = None

    def start(self) -> None:
        self._began_ns = self._now_ns()

    def end(self, batch: Any) -> None:
        if self._graph is None:
            return
        took = self._now_ns() - self._began_ns
        before, self._traces = self._traces, self._graph.experimental_get_tracing_count()
        if not (self._is_new_shape(batch) or self._traces > before):
            self._usual_ns = took
        elif self._usual_ns is not None and took > self._usual_ns:
            self._training.enter(COMPILATION, self._began_ns + self._usual_ns)

    def _is_new_shape(self, batch: Any) -> bool:
        if not self._compiles_each_shape or len(self._shapes) >= _MAX_SHAPES:
            return False
        known = len(self._shapes)
        parts = sys.modules["tensorflow"].nest.flatten(batch)
        self._shapes.add(tuple(str(getattr(part, "shape", "")) for part in parts))
        return len(self._shapes) > known
