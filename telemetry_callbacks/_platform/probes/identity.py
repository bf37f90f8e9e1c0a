"""Which accelerator this process trains on. Nothing here imports a framework or starts a backend."""

from __future__ import annotations

import sys
import weakref
from typing import Any, NamedTuple

from .cuda import started_cuda, working_index


class DeviceIdentity(NamedTuple):
    """An accelerator's name and UUID, and the job's number of devices where JAX tells it."""

    name: str = ""  # empty on a CPU
    uuid: str = ""  # as NVML spells it; empty where unknown, or where the process may drive several devices
    # The whole job's, where the framework knows it. The name hides `tuple.count`.
    count: int | None = None  # type: ignore[assignment]


def device_identity(device: Any = None) -> DeviceIdentity:
    """Describe a `torch.device`, or else the device in use. CUDA's current device differs by thread."""
    cuda = started_cuda()
    if device is not None and (device.type != "cuda" or cuda is None):
        return DeviceIdentity()
    if cuda is not None and (index := working_index() if device is None else device) is not None:
        properties = cuda.get_device_properties(index)
        return DeviceIdentity(properties.name, gpu_uuid(properties))
    jax_devices = started_jax_devices()
    count = sys.modules["jax"].device_count() if jax_devices else None
    if jax_devices and jax_devices[0].platform != "cpu":
        return DeviceIdentity(jax_devices[0].device_kind, count=count)
    if gpus := started_tensorflow_gpus():
        details = sys.modules["tensorflow"].config.experimental.get_device_details(gpus[0])
        return DeviceIdentity(str(details.get("device_name", "")))
    return DeviceIdentity(count=count)


def gpu_uuid(properties: Any) -> str:
    """Give a GPU's UUID as NVML spells it. Torch's device properties leave out the prefix."""
    uuid = str(getattr(properties, "uuid", ""))
    return uuid if not uuid or uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


def started_jax_devices() -> list[Any]:
    # Asking JAX itself would start its backends, and break a later `jax.distributed.initialize`.
    bridge = sys.modules.get("jax._src.xla_bridge")
    return sys.modules["jax"].local_devices() if getattr(bridge, "backends_are_initialized", bool)() else []


class JaxActivity:
    """Tells whether JAX has computed anything since this was made, which its having devices does not."""

    def __init__(self) -> None:
        self._earlier = weakref.WeakValueDictionary({id(array): array for array in self._live_arrays()})

    def has_made_arrays(self) -> bool:
        return any(self._earlier.get(id(array)) is not array for array in self._live_arrays())

    @staticmethod
    def _live_arrays() -> list[Any]:
        return sys.modules["jax"].live_arrays() if started_jax_devices() else []


def started_tensorflow_gpus() -> list[Any]:
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    started = getattr(context, "_initialized", False)
    return sys.modules["tensorflow"].config.get_visible_devices("GPU") if started else []
