"""Keeps a tensor to read later, with no wait for its device."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

from .._platform.probes.cuda import is_capturing

_MAX_DEPTH = 3
_MAX_PARTS = 16


def detached(value: Any) -> Any:
    """Detach a value that is to be read later, so that it does not keep its autograd graph alive."""
    return value.detach() if getattr(value, "requires_grad", False) else value


def snapshot(value: Any) -> Any:
    """Detach and copy a scalar that its owner may go on changing in place, such as a running sum."""
    if type(value) in (float, int):
        return value
    if hasattr(value, "is_cuda"):
        can_copy = value.numel() == 1 and not (value.is_cuda and is_capturing())
        return value.detach().clone() if can_copy else None
    if type(value).__name__ == "ndarray":
        return value.copy() if value.size == 1 else None
    return None if callable(value) else value


def is_on_gpu(batch: Any, depth: int = _MAX_DEPTH) -> bool:
    """Whether one of a batch's first tensors is on a CUDA device."""
    if isinstance(batch, Mapping | list | tuple):
        parts = islice(batch.values() if isinstance(batch, Mapping) else batch, _MAX_PARTS)
        return depth > 0 and any(is_on_gpu(part, depth - 1) for part in parts)
    return getattr(batch, "is_cuda", False) is True
