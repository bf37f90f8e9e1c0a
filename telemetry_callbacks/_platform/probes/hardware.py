"""One host's hardware sample: the host itself, its accelerators, and this process's allocator."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from ..._core.guard import Guard
from ..._core.records import Device
from .allocators import jax_allocations, torch_allocations
from .cuda import started_cuda
from .identity import started_jax_devices, started_tensorflow_gpus
from .tpu import TpuProbe

if TYPE_CHECKING:
    from .host import HostProbe
    from .nvidia import NvidiaProbe

_RANKS_PER_HOST = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


class HardwareProbe:
    """Samples a host and its accelerators.

    It opens its sources at the first sample. Call `sample` and `close` from one background thread.

    It gives only the GPUs that this process uses. With `has_peers` it also gives those that other ranks
    may use: rank zero knows every torch rank's UUID, and drops the GPUs of other jobs.
    """

    def __init__(self, guard: Guard, *, has_peers: bool = True) -> None:
        self._guard, self._has_peers = guard, has_peers
        self._host: HostProbe | None = None
        self._nvidia: NvidiaProbe | None = None
        self._tpu: TpuProbe | None = None
        self._opened = False

    def sample(self) -> tuple[dict[str, float], list[Device]]:
        if not self._opened:
            self._open()
        return self._host.sample() if self._host else {}, self._devices()

    def close(self) -> None:
        nvidia, self._nvidia, self._opened = self._nvidia, None, True
        if nvidia is not None:
            nvidia.close()

    def _open(self) -> None:
        self._opened = True
        with self._guard.outside("Opening the host's counters"):
            from .host import HostProbe

            self._host = HostProbe(self._guard)
        with self._guard.outside("Opening NVML"):
            from .nvidia import NvidiaProbe

            self._nvidia = NvidiaProbe(self._guard)

    def _devices(self) -> list[Device]:
        nvidia, cuda = self._nvidia, started_cuda()
        visible = nvidia.visible() if nvidia else []
        held: list[Device] = []
        devices: list[Device] = []
        with self._guard.outside("Reading the device allocator"):
            held = torch_allocations(cuda) if cuda else []
            held = held or jax_allocations(started_jax_devices(), visible)
        if nvidia is not None:
            with self._guard.outside("Reading NVML"):
                devices += self._gpus(nvidia, visible, {device.uuid for device in held}, cuda is not None)
        if any(device.kind == "tpu" for device in held):
            with self._guard.outside("Reading libtpu"):
                self._tpu = self._tpu or TpuProbe(self._guard)
                devices += self._tpu.sample()
        for allocation in held:
            _merge(devices, allocation)
        return [device for device in devices if device.values]

    def _gpus(self, nvidia: NvidiaProbe, visible: list[str], held: set[str], on_torch: bool) -> list[Device]:
        # A launcher may show each rank only its own GPU.
        is_narrowed = self._has_peers and on_torch and 0 < len(visible) < _ranks_per_host()
        # Unused ones are read too, so that a GPU's energy counts from before its first allocation.
        gpus = nvidia.sample(None if is_narrowed else {*visible, *held})
        if held and self._has_peers:
            return gpus
        if not held:
            # TensorFlow names a device by its CUDA ordinal, as in "/physical_device:GPU:1".
            ordinals = {gpu.name.rpartition(":")[2] for gpu in started_tensorflow_gpus()}
            held = {uuid for ordinal, uuid in enumerate(visible) if str(ordinal) in ordinals}
        return [gpu for gpu in gpus if gpu.uuid in held]


def _merge(devices: list[Device], allocation: Device) -> None:
    for device in devices:
        same_place = (device.kind, device.index) == (allocation.kind, allocation.index)
        if device.uuid == allocation.uuid and (device.uuid or same_place):
            device.values.update(allocation.values)
            return
    # NVML does not know it: an AMD GPU, or a MIG slice.
    if all((device.kind, device.index) != (allocation.kind, allocation.index) for device in devices):
        devices.append(allocation)


def _ranks_per_host() -> int:
    counts = (re.match(r"\d+", os.environ.get(name, "")) for name in _RANKS_PER_HOST)
    return next((int(count[0]) for count in counts if count), 1)
