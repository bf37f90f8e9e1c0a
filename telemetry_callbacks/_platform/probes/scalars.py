"""Turns numbers and one-element tensors into floats, away from the training thread."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .cuda import gpu

# What the frameworks raise for a value that is deleted, symbolic, or no number.
_UNREADABLE = (RuntimeError, TypeError, ValueError, OverflowError, AttributeError)


def to_floats(values: Sequence[Any]) -> list[float | None]:
    """Turn values into floats, reading those of one device and dtype together.

    None stands for anything that is not one real number. The device must have produced the values.
    """
    floats: list[float | None] = [None] * len(values)
    torch = sys.modules.get("torch")
    tensor_type = getattr(torch, "Tensor", ())
    on_gpu: dict[tuple[Any, Any], dict[int, Any]] = {}
    on_host: dict[Any, dict[int, Any]] = {}  # read together, since each read lets go of the GIL
    for position, value in enumerate(values):
        try:
            if type(value) is float:
                floats[position] = value
            elif not isinstance(value, tensor_type):
                floats[position] = _from_array_or_number(value)
            elif (tensor := value if type(value) is tensor_type else _local(value)) is None:
                continue
            elif (
                type(value) is tensor_type and tensor.is_cpu and not tensor.ndim and not tensor.requires_grad
            ):
                on_host.setdefault(tensor.dtype, {})[position] = tensor
            elif not tensor.is_cuda:
                floats[position] = float(tensor.item())
            elif tensor.numel() == 1 and not tensor.dtype.is_complex and not tensor.is_sparse:
                on_gpu.setdefault((tensor.device, tensor.dtype), {})[position] = tensor
        except _UNREADABLE:
            continue
    for tensors in on_host.values():
        with suppress(*_UNREADABLE):
            together = torch.stack([*tensors.values()]).tolist()  # type: ignore[union-attr]
            for position, number in zip(tensors, together, strict=True):
                floats[position] = float(number)
    for (device, _), tensors in on_gpu.items():
        # Such as a GPU too full for the few bytes that the copy needs.
        with suppress(*_UNREADABLE):
            for position, number in zip(tensors, gpu(device.index).read([*tensors.values()]), strict=False):
                floats[position] = float(number)
    return floats


def _local(tensor: Any) -> Any:
    """The plain tensor behind a subclass, or None where its value needs other ranks."""
    if hasattr(tensor, "placements"):
        if not all(placement.is_replicate() for placement in tensor.placements):
            return None
        with sys.modules["torch"].no_grad():
            tensor = tensor.to_local()
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return tensor.elem if tensor.completed else None
    return tensor


def _from_array_or_number(value: Any) -> float | None:
    if isinstance(value, numbers.Real):
        return float(value)
    if not hasattr(value, "__array__") or any(length != 1 for length in value.shape):
        return None
    if not getattr(value, "is_fully_addressable", True):
        if not value.is_fully_replicated:
            return None
        value = value.addressable_data(0)
    if type(value).__name__.startswith("SyncOnRead"):  # TensorFlow reduces these over workers when read
        return None
    # TensorFlow's own `__array__` fails on a bfloat16 scalar.
    array = sys.modules["numpy"].asarray(value.numpy() if hasattr(value, "numpy") else value)
    # bfloat16 and the 8-bit floats have the kind "V".
    return float(array.item()) if array.dtype.kind in "biufV" else None
