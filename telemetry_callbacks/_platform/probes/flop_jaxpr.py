"""Prices the products in a traced JAX program with XLA's cost analysis. It imports JAX.

Given a whole step, XLA counts a loop's body once, adds the optimizer's arithmetic and, on an accelerator,
misses library calls. So it is asked about each product alone, and the loops are multiplied out here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

_PRODUCTS = ("dot_general", "conv_general_dilated")
_OPAQUE = ("pallas", "ffi_call", "attention", "ragged_dot", "scaled_matmul", "custom_partitioning", "rnn")


class Uncountable(Exception):
    """Raised for work whose FLOPs cannot be counted. Its text names that work."""


class ProgramCost:
    """Adds up the FLOPs of the products in a traced JAX program, pricing each shape once."""

    def __init__(self) -> None:
        self._prices: dict[str, float] = {}

    def flops(self, program: Any) -> float:
        return sum(map(self._equation, getattr(program, "jaxpr", program).eqns))

    def _equation(self, equation: Any) -> float:
        name, params = equation.primitive.name, equation.params
        if "rematted_computation" in str(equation.source_info.name_stack):
            return 0.0
        if name in _PRODUCTS:
            return self._product(equation)
        if any(part in name for part in _OPAQUE) or name.startswith("te_"):
            raise Uncountable(f"the custom kernel {name}")
        inner = [self.flops(program) for program in _programs(params)]
        if not any(inner):
            return 0.0
        if name == "while":
            raise Uncountable("a while loop, whose length is not known in advance")
        if name == "cond":
            if len(set(inner)) > 1:
                raise Uncountable("a conditional whose branches differ in cost")
            return inner[0]
        repeats: int = params["length"] if name == "scan" else 1
        if name == "shard_map":
            sizes = params["mesh"].shape
            repeats = math.prod(sizes[axis] for axis in params.get("manual_axes", sizes))
        return repeats * sum(inner)

    def _product(self, equation: Any) -> float:
        shapes = [tuple(operand.aval.shape) for operand in equation.invars]
        # Types and layout over devices change no count, and the host may not support them.
        ignored = ("precision", "preferred_element_type", "out_sharding")
        params = {key: None if key in ignored else value for key, value in equation.params.items()}
        key = repr((shapes, params))
        if key not in self._prices:
            # Only the host's backend analyses a program without compiling it.
            host = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
            operands = [jax.ShapeDtypeStruct(shape, "float32", sharding=host) for shape in shapes]
            alone = jax.jit(lambda *arrays: equation.primitive.bind(*arrays, **params))
            with ThreadPoolExecutor(1) as elsewhere:  # where the calling thread's mesh does not apply
                lowered = elsewhere.submit(alone.lower, *operands).result()
            self._prices[key] = float(lowered.cost_analysis().get("flops", 0.0))
        return self._prices[key]


def _programs(params: dict[str, Any]) -> Iterator[Any]:
    for value in params.values():
        for item in value if isinstance(value, (tuple, list)) else [value]:
            if hasattr(getattr(item, "jaxpr", item), "eqns"):
                yield item
