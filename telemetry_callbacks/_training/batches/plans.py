"""Makes the functions that count a usual batch's tokens with the least work. They run in every step.

Each is made from a batch that was read whole: the tokens' holder lay at `path`, and had so many `fields`.
For a batch of another form it gives None, or raises one of `WRONG_PATH`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..._platform.probes import cuda
from .packing import TokenArrays
from .parts import Path, part_at
from .sequences import SequenceCounter, TokenCount

TokenPlan = Callable[[Any], TokenCount | None]
_LARGE_MASK = 1024  # from here on, it pays to narrow a mask to bytes before reading it twice


def plan_for_mask(path: Path, fields: int, name: str, example: Any) -> TokenPlan:
    """Plan to sum a mask of zeros and ones, on its own device."""
    kind, dimensions = type(example), example.ndim
    is_tensor, is_cuda = hasattr(example, "is_cuda"), getattr(example, "is_cuda", False)
    count_nonzero = sys.modules["numpy"].count_nonzero

    def count(batch: Any) -> TokenCount | None:
        holder = part_at(batch, path) if path else batch
        mask = holder[name]
        if len(holder) != fields or type(mask) is not kind or mask.ndim != dimensions:
            return None
        if is_cuda:
            return None if cuda.is_capturing() else TokenCount(mask.count_nonzero(), mask.numel())
        array = mask.numpy() if is_tensor else mask
        positions = array.size
        if positions > _LARGE_MASK and array.dtype.kind == "i":
            array = array.astype("B")
        # Any other largest value numbers the sequences, or is additive. `max` takes several times as long.
        if not positions or array.item(array.argmax()) != 1:
            return None
        return TokenCount(int(count_nonzero(array)), positions)

    return count


def plan_for_arrays(
    path: Path, fields: int, names: TokenArrays, kind: Any, counter: SequenceCounter
) -> TokenPlan:
    """Plan to hand the arrays that have `names` straight to the counter. They must lie on the host."""
    is_tensor = hasattr(kind, "is_cuda")
    wanted = [(place, name) for place, name in enumerate(names) if name is not None]

    def count(batch: Any) -> TokenCount | None:
        holder = part_at(batch, path) if path else batch
        arrays: list[Any] = [None] * len(names)
        shape: tuple[int, ...] = ()
        for place, name in wanted:
            if type(array := holder[name]) is not kind:
                return None
            array = arrays[place] = array.numpy() if is_tensor else array
            shape = shape or array.shape
            if array.shape != shape and name != names.boundaries:
                return None
        is_usual = len(holder) == fields and len(shape) == 2 and 0 not in shape
        return counter.count(TokenArrays._make(arrays)) if is_usual else None

    return count
