"""Keeps a tensor to read later, with no wait for its device."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterator, Mapping
from itertools import islice, repeat
from typing import Any

from .._platform.probes.cuda import is_capturing
from .._session.recording.events import HostCopy

_MAX_DEPTH = 3
_MAX_PARTS = 16
_PAGE_LENGTH = 256

# Places for the numbers of CPU tensors: a page as a tensor, the same page as floats, and an index.
_free_places: Iterator[tuple[Any, array[float], int]] = iter(())


def detached(value: Any) -> Any:
    """Detach a value that is to be read later, so that it does not keep its autograd graph alive."""
    return value.detach() if getattr(value, "requires_grad", False) else value


def snapshot(value: Any) -> Any:
    """Detach and copy a scalar that its owner may go on changing in place, such as a running sum."""
    if type(value) in (float, int):
        return value
    if hasattr(value, "is_cuda"):
        if (copied := host_copy(value)) is not None:
            return copied
        can_copy = value.numel() == 1 and not (value.is_cuda and is_capturing())
        return value.detach().clone() if can_copy else None
    if type(value).__name__ == "ndarray":
        return value.copy() if value.size == 1 else None
    return None if callable(value) else value


def host_copy(value: Any) -> HostCopy | None:
    """Copy the number in a plain CPU tensor to a shared page, or give None for any other value.

    Tensors that are kept until the next read scatter the heap, which slows each of the job's allocations.
    """
    global _free_places
    torch: Any = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or not value.is_cpu:
        return None
    if value.numel() != 1 or value.is_complex():
        return None
    while (place := next(_free_places, None)) is None:
        numbers = array("d", bytes(8 * _PAGE_LENGTH))
        with torch.inference_mode(False):  # or it could be written only in that mode
            page = torch.frombuffer(numbers, dtype=torch.float64)
        _free_places = zip(repeat(page), repeat(numbers), range(_PAGE_LENGTH))
    page, numbers, index = place
    try:
        page[index] = value.detach() if value.requires_grad else value
    except RuntimeError:  # such as one with no memory of its own, inside `vmap`
        return None
    return HostCopy(numbers, index)


def is_on_gpu(batch: Any, depth: int = _MAX_DEPTH) -> bool:
    """Whether one of a batch's first tensors is on a CUDA device."""
    if isinstance(batch, Mapping | list | tuple):
        parts = islice(batch.values() if isinstance(batch, Mapping) else batch, _MAX_PARTS)
        return depth > 0 and any(is_on_gpu(part, depth - 1) for part in parts)
    return getattr(batch, "is_cuda", False) is True
