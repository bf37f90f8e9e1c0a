"""What this process's torch or JAX allocator holds on the devices that it has used."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..._core.records import Device
from .identity import gpu_uuid

_TORCH = {
    "allocated_bytes": "allocated_bytes.all.current",
    "peak_allocated_bytes": "allocated_bytes.all.peak",
    "reserved_bytes": "reserved_bytes.all.current",
    "allocation_retries": "num_alloc_retries",
}
_JAX = {
    "allocated_bytes": "bytes_in_use",
    "peak_allocated_bytes": "peak_bytes_in_use",
    "reserved_bytes": "pool_bytes",
}


def torch_allocations(cuda: Any) -> list[Device]:
    """Read torch's allocator on each GPU that it has used, indexed by CUDA ordinal.

    The sampler's thread has no current device, so it looks at each.
    """
    devices = []
    for ordinal in range(cuda.device_count()):
        stats = cuda.memory_stats(ordinal)
        if stats.get("reserved_bytes.all.peak"):
            uuid = gpu_uuid(cuda.get_device_properties(ordinal))
            devices.append(Device("gpu", ordinal, _pick(stats, _TORCH), uuid))
    return devices


def jax_allocations(local_devices: list[Any], uuids: list[str]) -> list[Device]:
    """Read JAX's allocator on each device.

    GPUs go by CUDA ordinal, which also indexes `uuids`. TPUs go by chip, which may hold two JAX devices.
    """
    devices = []
    chips: dict[tuple[int, ...], Counter[str]] = {}
    for device in local_devices:
        if device.platform == "tpu":
            chips.setdefault(tuple(device.coords), Counter()).update(_pick(device.memory_stats(), _JAX))
        elif device.platform != "cpu":
            ordinal = device.local_hardware_id
            uuid = uuids[ordinal] if ordinal < len(uuids) else ""
            devices.append(Device("gpu", ordinal, _pick(device.memory_stats(), _JAX), uuid))
    return devices + [Device("tpu", chip, dict(values)) for chip, values in enumerate(chips.values())]


def _pick(stats: dict[str, int] | None, names: dict[str, str]) -> dict[str, float]:
    return {ours: float(stats[theirs]) for ours, theirs in names.items() if stats and theirs in stats}
