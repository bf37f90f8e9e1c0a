"""A dispatch mode that watches a real step. It imports torch, and holds our reaches into its dispatcher.

`FlopCounterMode` will not do: it decomposes operators, which changes rounding, hooks every module, and
makes `torch.compile` fall back to eager. This one runs each operator exactly as it came.
"""

from __future__ import annotations

import re
import sys
from types import FrameType
from typing import Any

import torch
from torch.utils import _python_dispatch

from ..._core.guard import Guard
from .flop_formulas import is_product, operator_flops

_PLUMBING = {"aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "_dtensor", "fsdp", "inductor"}
# Under any dispatch mode, their backward takes another formula, which rounds differently.
_MODE_SENSITIVE = {"prod", "cumprod", "masked_fill", "masked_fill_", "index_fill", "index_fill_"}
_PRODUCT_FUNCTION = re.compile(r"attn|attention|linear|gemm|matmul|conv(?!ert)|mlp|moe", re.IGNORECASE)


def would_stop_compiling() -> bool:
    """Whether counting FLOPs would switch `torch.compile` off.

    An older torch, such as 2.8, runs compiled code eagerly once it has met a dispatch mode.
    """
    if hasattr(_python_dispatch.TorchDispatchMode, "ignore_compile_internals"):
        return False
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and any(frames.cached_backends.values())


class CountingMode(_python_dispatch.TorchDispatchMode):  # type: ignore[misc]
    """A torch dispatch mode that adds up the FLOPs of the operators that run under it."""

    supports_higher_order_operators = True

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard
        self._counting = True
        self._nodes: set[Any] = set()
        self._counted_nodes: set[str] = set()
        self._obstacles: set[str] = set()
        self._sensitive: Any = None
        self.flops = 0.0
        self.passed_over: set[str] = set()  # custom operators that do not look like products

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @property
    def saw_backward(self) -> bool:
        return bool(self._nodes)

    def obstacles(self) -> list[str]:
        """The work that ran and could not be counted."""
        found = set(self._obstacles)
        for node in self._nodes:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                name = node.name()
                if name.startswith("CompiledFunction"):
                    return ["code compiled by torch.compile"]
                # Such a function launched its own kernels, which no dispatcher sees.
                if _PRODUCT_FUNCTION.search(name) and name not in self._counted_nodes:
                    found.add(f"the custom function {name.removesuffix('Backward')}")
        return sorted(found)

    def leave(self) -> None:
        """Step off this thread's stack of modes, even from under one that was entered later."""
        self._counting = False
        stack = _python_dispatch._get_current_dispatch_mode_stack()
        if self in stack:
            later = stack[stack.index(self) + 1 :]
            # The base class's methods restore torch's flags without running a subclass's own set-up.
            for mode in [*reversed(later), self]:
                _python_dispatch.TorchDispatchMode.__exit__(mode, None, None, None)
            for mode in later:
                _python_dispatch.TorchDispatchMode.__enter__(mode)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kinds = {kind.__name__ for kind in types}
        if "NestedTensor" in kinds:
            return NotImplemented  # it goes first, and its plain operators come back here
        out = func(*args, **kwargs)
        if self._counting and "FakeTensor" not in kinds:
            with self._guard.outside("Counting an operator's FLOPs") as shield:
                self._observe(func, kinds, args, kwargs, out)
            if shield.error is not None:
                self._obstacles.add(f"the operator {func}")
        return out

    def _observe(self, func: Any, kinds: set[str], args: Any, kwargs: Any, out: Any) -> None:
        node = torch._C._current_autograd_node()
        self._explore(node)
        if (packet := getattr(func, "overloadpacket", None)) is None:  # a higher-order one, such as `cond`
            self._obstacles.add(f"the operator {func.name()}")
            return
        self._hide_from_backward(out if packet.__name__ in _MODE_SENSITIVE else None)
        flops = operator_flops(packet, args, kwargs, out)
        if flops is None and not is_product(packet.__name__):
            if func.namespace not in _PLUMBING:
                self.passed_over.add(str(packet))
        elif not _is_model_work(args):
            return
        elif "DTensor" in kinds:
            self._obstacles.add("products of DTensors, which several ranks share")
        elif flops is None:
            self._obstacles.add(f"the operator {packet}")
        elif any(isinstance(arg, torch.Tensor) and arg.layout is not torch.strided for arg in args):
            self._obstacles.add("products of sparse tensors")
        else:
            self.flops += flops
            if node is not None:
                self._counted_nodes.add(node.name())

    def _hide_from_backward(self, result: Any) -> None:
        """Keep this mode out of the backward pass of an operator that behaves differently under a mode.

        A result gets its node only after we return, so each call deals with the previous one's.
        """
        previous, self._sensitive = self._sensitive, result
        if previous is not None and previous.grad_fn is not None:
            previous.grad_fn.register_prehook(self._step_aside)

    def _step_aside(self, gradients: Any) -> None:
        # Autograd restores the thread's modes after each node.
        if _python_dispatch._get_current_dispatch_mode_stack()[-1:] == [self]:
            _python_dispatch._pop_mode()

    def _explore(self, node: Any) -> None:
        """Collect the backward graph, where kernels that bypass the dispatcher still leave a node."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._nodes:
                self._nodes.add(node)
                pending += [earlier for earlier, _ in node.next_functions]


def _is_model_work(args: Any) -> bool:
    """Whether a product is the model's own work.

    A checkpointed block's second run is not, nor are an optimizer's products.
    """
    if torch._C._current_autograd_node() is not None:
        return not (torch.is_grad_enabled() and _called_from("utils/checkpoint.py"))
    if torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args):
        return True
    return not _called_from("optim/optimizer.py", unless=("_call_impl", "closure", "training_step"))


def _called_from(file: str, unless: tuple[str, ...] = ()) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name not in unless:
        if frame.f_code.co_filename.replace("\\", "/").endswith(f"torch/{file}"):
            return True
        frame = frame.f_back
    return False
