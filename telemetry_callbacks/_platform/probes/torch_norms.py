"""L2 norms of gradients and parameters, left on the device so that nothing waits for them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

# FSDP1, DeepSpeed and Megatron leave these on ordinary tensors that hold one rank's part.
_SHARD_MARKS = ("_is_flat_param", "_fsdp_flattened", "ds_id", "_hp_mapping", "tensor_model_parallel")


def gradient_norm(optimizer: Any, scale: Any = None, *, may_wait: bool = False) -> Any:
    """The norm of the optimizer's gradients divided by a GradScaler's `scale`, as a 0-d tensor or None.

    With `may_wait`, DTensors communicate, so every rank must call this at the same point; and a sparse
    gradient on a device is coalesced, which waits for that device.
    """
    parameters = _distinct(parameter for group in optimizer.param_groups for parameter in group["params"])
    # DeepSpeed's optimizers hold flat partitions that bear no mark.
    if type(optimizer).__module__.startswith("deepspeed.") or any(map(_is_opaque_shard, parameters)):
        return None
    norm = _norm([parameter.grad for parameter in parameters if parameter.grad is not None], may_wait)
    if norm is None or scale is None:
        return norm
    if hasattr(scale, "detach"):
        scale = scale.detach().reshape(())
        scale = scale if scale.device.type == "cpu" else _moved(scale, norm.device)
        norm = _moved(norm, scale.device) if norm.device.type == "cpu" else norm
    return norm / scale


def has_sparse_gradients(optimizer: Any) -> bool:
    gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    return any(gradient is not None and gradient.is_sparse for gradient in gradients)


def parameter_norm(parameters: Iterable[Any], *, may_wait: bool = False) -> Any:
    """The norm of the trainable parameters, as a 0-d tensor or None."""
    trainable = _trainable(parameters)
    if trainable is None or any(map(_is_opaque_shard, trainable)):
        return None
    return _norm(trainable, may_wait)


def parameter_count(parameters: Iterable[Any]) -> int | None:
    """The whole model's trainable elements, or None where this rank cannot know."""
    trainable = _trainable(parameters)
    if trainable is None:
        return None
    total = 0
    for parameter in trainable:
        if hasattr(parameter, "ds_numel"):
            total += parameter.ds_numel
        elif _is_opaque_shard(parameter) and not hasattr(parameter, "_hp_mapping"):  # ZeRO 1, 2 are whole
            return None
        else:
            total += parameter.numel()  # a DTensor gives its global size
    return total


def _distinct(parameters: Iterable[Any]) -> list[Any]:
    return list({id(parameter): parameter for parameter in parameters}.values())


def _trainable(parameters: Iterable[Any]) -> list[Any] | None:
    """Give the trainable parameters, or None while a lazy module has yet to learn its shapes."""
    from torch.nn.parameter import is_lazy

    trainable = [parameter for parameter in _distinct(parameters) if parameter.requires_grad]
    return None if any(map(is_lazy, trainable)) else trainable


def _is_opaque_shard(parameter: Any) -> bool:
    attributes = vars(parameter)
    return bool(attributes) and any(attributes.get(mark, False) is not False for mark in _SHARD_MARKS)


def _norm(tensors: list[Any], may_wait: bool) -> Any:
    import torch

    groups: dict[tuple[Any, ...], list[Any]] = {}
    with torch.no_grad():
        for tensor in tensors:
            placements = getattr(tensor, "placements", None)
            if placements is not None and not may_wait:
                return None
            if tensor.layout is not torch.strided:
                # Repeated indices must be summed before they are squared.
                if tensor.is_sparse and not (may_wait or tensor.is_cpu or tensor.is_coalesced()):
                    return None
                tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
            spread = None if placements is None else (tensor.device_mesh, placements)
            groups.setdefault((tensor.device, tensor.dtype, spread), []).append(tensor)
        if not groups or any(device.type == "meta" for device, _, _ in groups):
            return None
        parts = []
        for (_, dtype, spread), group in groups.items():
            wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else None
            part = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(group, 2, dtype=wide)))
            parts.append(part if spread is None else _gathered(part))
        if len(parts) == 1:
            return parts[0]
        # A copy to the host would wait for the device, so the parts meet on an accelerator if there is one.
        home = next((part.device for part in parts if part.device.type != "cpu"), parts[0].device)
        return torch.linalg.vector_norm(torch.stack([_moved(part, home) for part in parts]))


def _gathered(norm: Any) -> Any:
    whole = norm.full_tensor()
    return whole.wait() if hasattr(whole, "wait") else whole


def _moved(tensor: Any, device: Any) -> Any:
    return tensor.to(device, non_blocking=True)
