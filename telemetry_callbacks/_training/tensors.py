"""Keeps a tensor to read later, with no wait for its device."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Mapping
from itertools import islice
from typing import Any

from .._platform.probes.cuda import is_capturing
from .._session.recording.events import PackedLoss

_MAX_DEPTH = 3
_MAX_PARTS = 16
_LOSSES_IN_A_PACK = 12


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


class LossPacker:
    """Copies CPU losses into plain memory, a dozen at once, and lets go of their tensors.

    Hundreds of tensors that wait to be read would scatter the heap, which slows the job's own allocations.
    """

    def __init__(self) -> None:
        self._loose: list[PackedLoss] = []

    def add(self, loss: Any) -> Any:
        """Give what stands for `loss` from now on. Nothing may change its tensor any more."""
        torch = sys.modules.get("torch")
        if torch is None or type(loss) is not torch.Tensor or not loss.is_cpu:
            return loss
        self._loose.append(packed := PackedLoss(loss))
        if len(self._loose) >= _LOSSES_IN_A_PACK:
            self._pack(torch)
        return packed

    def _pack(self, torch: Any) -> None:
        losses, self._loose = self._loose, []
        numbers = array("d", bytes(8 * len(losses)))
        try:
            stacked = torch.stack([each.tensor for each in losses]).reshape(len(losses))
        except RuntimeError:  # they differ in shape, or are not one number each
            return
        if stacked.is_floating_point():
            torch.frombuffer(numbers, dtype=torch.float64).copy_(stacked.detach())
            for index, each in enumerate(losses):
                each.numbers, each.index = numbers, index
                each.tensor = None  # last, since the worker may be looking


def is_on_gpu(batch: Any, depth: int = _MAX_DEPTH) -> bool:
    """Whether one of a batch's first tensors is on a CUDA device."""
    if isinstance(batch, Mapping | list | tuple):
        parts = islice(batch.values() if isinstance(batch, Mapping) else batch, _MAX_PARTS)
        return depth > 0 and any(is_on_gpu(part, depth - 1) for part in parts)
    return getattr(batch, "is_cuda", False) is True
