"""Brings a batch's arrays to the host as NumPy's, with no wait for a device on the training thread."""

from __future__ import annotations

import sys
from typing import Any

from ..._platform.probes import cuda

UNREADABLE = object()


def to_host(array: Any) -> Any:
    """Give an array as NumPy's, as a function that gives that on another thread, or as `UNREADABLE`.

    None stays None.
    """
    numpy = sys.modules.get("numpy")
    if array is None or type(array).__name__ == "ndarray":
        return array
    if numpy is None:
        return UNREADABLE
    if hasattr(array, "is_cuda"):
        return _from_torch(array)
    # JAX's and TensorFlow's arrays never change, so another thread can wait for them.
    is_symbolic = type(array).__name__.startswith("Symbolic")
    can_wait = getattr(array, "is_fully_addressable", True) and not is_symbolic
    return (lambda: numpy.asarray(array)) if can_wait and hasattr(array, "__array__") else UNREADABLE


def diagonal_on_host(mask: Any, offset: int) -> Any:
    """Give a diagonal of each row's square in a mask, for its first head, in the forms of `to_host`."""

    def diagonal(array: Any) -> Any:
        return (array[:, 0] if array.ndim == 4 else array).diagonal(offset, 1, 2)

    if hasattr(mask, "is_cuda"):  # cut first, so that the square is never copied
        return to_host(diagonal(mask)) if _is_plain_tensor(mask) else UNREADABLE
    whole = to_host(mask)
    if whole is UNREADABLE:
        return whole
    return (lambda: diagonal(whole())) if callable(whole) else diagonal(whole)


def _is_plain_tensor(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return False
    # On XLA a copy would add a program of its own to each step.
    return bool(tensor.is_cpu or (tensor.is_cuda and not cuda.is_capturing()))


def _from_torch(tensor: Any) -> Any:
    if not _is_plain_tensor(tensor):
        return UNREADABLE
    if tensor.is_cpu:
        return (tensor.detach().float() if tensor.is_floating_point() else tensor).numpy()
    torch = sys.modules["torch"]
    # A copy, since the step may write to its batch.
    copy = tensor.detach().to(torch.float32 if tensor.is_floating_point() else torch.int32, copy=True)
    gpu = cuda.gpu(tensor.get_device())
    if (written := gpu.mark()) is None:
        return UNREADABLE

    def read() -> Any:
        written.wait()
        return UNREADABLE if (array := gpu.read_array(copy)) is None else array

    return read
