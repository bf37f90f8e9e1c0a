"""Measures how long a rank is blocked in torch's collectives, which is what gives a straggler away.

Every reach into torch.distributed's private parts is here. They are made on classes, so that a hand-written
loop needs to show no model, and nothing that is copied or saved with a model changes.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from .._core.guard import Guard, guarded
from .._core.kinds import is_a
from .._core.patches import Patches, Wrapper
from .._platform.probes.cuda import started_cuda, working_index
from .blocking import Blocking, Wait, in_backward_pass

_FSDP2_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_FSDP2_WAITS = ("wait_for_unshard", "post_backward", "finalize_backward")
# Methods of `ProcessGroup`. Releases of torch differ in the names of those that take a single tensor.
_OTHER_COLLECTIVES = (
    "allgather", "allgather_coalesced", "all_gather_single", "_allgather_base", "allreduce_coalesced",
    "alltoall", "alltoall_base", "all_to_all_single", "barrier", "broadcast", "gather", "reduce",
    "reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base", "scatter",
)  # fmt: skip
# These make the compute stream wait for the streams of their collectives.
_STREAM_ENGINES = ("FullyShardedDataParallel", "DeepSpeedEngine", "PipelineEngine")
# These also wait where no marker can stand: on the host, or inside a compiled program.
_PARTLY_HIDDEN = ("DeepSpeedEngine", "PipelineEngine", "XlaFullyShardedDataParallel")


class CollectiveWatch:
    """Wraps the calls in which torch waits for other ranks, until `patches` are undone.

    `model` is the wrapped one, such as a `DistributedDataParallel`. With None, there will be no
    `before_backward`, so DDP models are found as they run.
    """

    def __init__(self, blocking: Blocking, model: Any, patches: Patches, guard: Guard) -> None:
        self._blocking, self._patches, self._guard = blocking, patches, guard
        self.hidden_waits = ""  # a note, if some waits cannot be timed
        self._torch = torch = sys.modules["torch"]
        self._engine = torch.autograd.Variable._execution_engine
        self._gpu = working_index() if started_cuda() else None
        self._stream = None if self._gpu is None else torch.cuda.current_stream(self._gpu)
        self._hooked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._on_gradient = self._uncompiled(lambda gradient: self._queue())
        self._on_gradient.__torch_unserializable__ = True  # type: ignore[attr-defined]
        ddp = torch.nn.parallel.DistributedDataParallel
        # With buffers, DDP's broadcast moves the wait into the next forward pass.
        self._wrap(ddp, "_sync_buffers", self._timed)
        if model is None:
            self._wrap(ddp, "_check_sync_bufs_pre_fwd", self._finding_models)
        # What a blocking collective in Python ends with, on gloo: all_reduce, barrier, `sync_dist`, FSDP's.
        self._wrap(getattr(torch.distributed, "Work", None), "wait", self._timed)
        if self._stream is not None:
            self._watch_streams()
        if self._stream is not None and is_a(model, *_STREAM_ENGINES):
            for name in ("wait_stream", "wait_event"):
                self._wrap(type(self._stream), name, self._timed_on_compute_stream)
        if is_a(model, *_PARTLY_HIDDEN):
            self.hidden_waits = (
                f"Waits in the collectives of {type(model).__name__} are timed only in part, so a rank that "
                "is slow in compute may go unnamed, with the wait for it inside `productive`."
            )

    def before_backward(self, loss: Any) -> None:
        """Time this backward pass's wait, from this rank's last gradient to the end of the pass."""
        if getattr(loss, "grad_fn", None) is not None and not self._torch.compiler.is_compiling():
            loss.register_hook(self._on_gradient)

    def _watch_streams(self) -> None:
        """Wrap the calls that hold up the compute stream with no `Work`. Markers around them show it."""
        if (group := getattr(sys.modules.get(_FSDP2_MODULE), "FSDPParamGroup", None)) is not None:
            for name in _FSDP2_WAITS:
                self._wrap(group, name, self._timed)
        process_group = self._torch.distributed.ProcessGroup
        if process_group.__subclasses__():
            # pybind11 would send a subclass's call of `super()` through our wrapper back to the subclass.
            self.hidden_waits = (
                "A process group is written in Python, so waits in blocking NCCL calls count as `productive`."
            )
            return
        self._wrap(process_group, "allreduce", self._timed_if_blocking)
        for name in _OTHER_COLLECTIVES:
            if hasattr(process_group, name):
                self._wrap(process_group, name, self._timed_if_blocking)

    def _wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        self._patches.wrap(
            owner,
            name,
            lambda original: self._uncompiled(functools.wraps(original)(wrapper(original))),
            "Torch has changed, so some waits for other ranks count as `productive`.",
        )

    def _uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Hide `function` from Dynamo, which would trace any function of ours that eager code calls."""
        if "torch._dynamo" not in sys.modules:
            return function
        disabled: Callable[..., Any] = self._torch.compiler.disable(function)
        return disabled

    def _timed(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            wait = self._begin()
            try:
                return original(*args, **kwargs)
            finally:
                self._end(wait)

        return timed

    def _timed_if_blocking(self, original: Callable[..., Any]) -> Callable[..., Any]:
        timed = self._timed(original)

        def collective(*args: Any, **kwargs: Any) -> Any:
            options = kwargs.get("opts", args[-1] if args else None)
            return (original if getattr(options, "asyncOp", True) else timed)(*args, **kwargs)

        return collective

    def _timed_on_compute_stream(self, original: Callable[..., Any]) -> Callable[..., Any]:
        timed = self._timed(original)

        def wait(stream: Any, *args: Any, **kwargs: Any) -> Any:
            return (timed if stream == self._stream else original)(stream, *args, **kwargs)

        return wait

    def _finding_models(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def finding(model: Any, *args: Any, **kwargs: Any) -> Any:
            self._hook(model)
            return original(model, *args, **kwargs)

        return finding

    @guarded
    def _hook(self, model: Any) -> None:
        if model not in self._hooked:
            self._hooked.add(model)
            # Any one gradient will do, but a step may leave some parameters unused.
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            for parameter in trained[:1] + trained[1:][-1:]:
                self._patches.on_undo(parameter.register_hook(self._on_gradient).remove)

    @guarded
    def _begin(self) -> Wait | None:
        # A wait on a side stream holds up no compute.
        if self._stream is not None and self._torch.cuda.current_stream(self._gpu) != self._stream:
            return None
        return self._blocking.begin(self._stream is not None and in_backward_pass())

    @guarded
    def _end(self, wait: Wait | None) -> None:
        self._blocking.end(wait)

    @guarded
    def _queue(self) -> None:
        # Queued first, so it runs before the callback in which DDP waits for the other ranks.
        self._engine.queue_callback(self._gradients_ready)

    @guarded
    def _gradients_ready(self) -> None:
        if (wait := self._begin()) is not None:
            self._engine.queue_callback(lambda: self._end(wait))
