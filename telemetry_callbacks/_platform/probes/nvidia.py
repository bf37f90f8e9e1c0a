"""Reads NVIDIA GPUs through NVML, which needs no CUDA context."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pynvml

from ..._core.guard import Guard
from ..._core.records import Device

# Hardware slowdown, software and hardware thermal slowdown, power brake.
_SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80
_POWER_CAP = 0x4
_LOWERED_POWER_LIMIT = 0.9  # of the part's default
_TEMPERATURE = ("nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV")
_CLOCK_REASONS = ("nvmlDeviceGetCurrentClocksThrottleReasons", "nvmlDeviceGetCurrentClocksEventReasons")
_TENSOR_CORES = {"tensor_core_percent": pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL}
_COUNTERS = _TENSOR_CORES | {"fp32_percent": pynvml.NVML_GPM_METRIC_FP32_UTIL}


@dataclass
class _NvmlGpu:
    index: int
    uuid: str
    handle: Any
    millijoules: int | None = None
    joules: float = 0.0
    counters: Any = None  # the previous sample of the performance counters


class NvidiaProbe:
    """Samples the host's NVIDIA GPUs through NVML. Without a driver it finds none."""

    def __init__(self, guard: Guard) -> None:
        self._gpus: list[_NvmlGpu] = []
        self._started = False
        try:
            pynvml.nvmlInit()
            self._started = True
            for index in range(pynvml.nvmlDeviceGetCount()):
                # A container can be refused some of the host's GPUs.
                with suppress(pynvml.NVMLError):
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    self._gpus.append(_NvmlGpu(index, pynvml.nvmlDeviceGetUUID(handle), handle))
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
            pass
        except pynvml.NVMLError as error:
            guard.note(f"There are no GPU readings: NVML did not start ({type(error).__name__}).")

    def visible(self) -> list[str]:
        """Give the UUIDs of the visible GPUs, by CUDA ordinal.

        Like CUDA, it stops at the first entry that names no GPU.
        """
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        if setting is None:
            return [gpu.uuid for gpu in self._gpus]
        uuids: list[str] = []
        for entry in map(str.strip, setting.split(",")):
            named = [
                gpu.uuid
                for position, gpu in enumerate(self._gpus)
                if entry == str(position) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
            ]
            if len(named) != 1 or named[0] in uuids:
                break
            uuids += named
        return uuids

    def sample(self, uuids: set[str] | None) -> list[Device]:
        """Read the GPUs with these UUIDs, or all of them for None."""
        wanted = [gpu for gpu in self._gpus if uuids is None or gpu.uuid in uuids]
        return [Device("gpu", gpu.index, _read(gpu), gpu.uuid) for gpu in wanted]

    def activity(self, uuid: str) -> dict[str, float]:
        """How busy one GPU has been lately, in percent. Counters give the mean since the last call."""
        values: dict[str, float] = {}
        for gpu in (gpu for gpu in self._gpus if gpu.uuid == uuid):
            with suppress(pynvml.NVMLError):
                values["utilization_percent"] = float(pynvml.nvmlDeviceGetUtilizationRates(gpu.handle).gpu)
            with suppress(pynvml.NVMLError):
                values |= _counter_means(gpu, _COUNTERS)
            if "tensor_core_percent" in values:
                with suppress(pynvml.NVMLError, ZeroDivisionError):
                    clock = pynvml.nvmlDeviceGetClockInfo(gpu.handle, pynvml.NVML_CLOCK_SM)
                    fastest = pynvml.nvmlDeviceGetMaxClockInfo(gpu.handle, pynvml.NVML_CLOCK_SM)
                    values["flop_percent"] = values["tensor_core_percent"] * clock / fastest
        return values

    def close(self) -> None:
        gpus, self._gpus = self._gpus, []
        for gpu in gpus:
            _free(gpu.counters)
        if self._started:
            self._started = False
            # NVML counts its users, so this leaves it running for any other library.
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()


def _read(gpu: _NvmlGpu) -> dict[str, float]:
    handle = gpu.handle
    queries: dict[str, Callable[[], float | None]] = {
        "utilization_percent": lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
        "tensor_core_percent": lambda: _counter_means(gpu, _TENSOR_CORES).get("tensor_core_percent"),
        "power_watts": lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
        "energy_joules": lambda: _energy(gpu),
        "temperature_celsius": lambda: _renamed(_TEMPERATURE, handle, pynvml.NVML_TEMPERATURE_GPU),
        "throttled": lambda: _is_throttled(handle),
    }
    values: dict[str, float] = {}
    for name, query in queries.items():
        with suppress(pynvml.NVMLError):
            if (value := query()) is not None:
                values[name] = float(value)
    with suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        if memory.total:
            values.update(memory_bytes=float(memory.used), memory_percent=100 * memory.used / memory.total)
    return values


def _is_throttled(handle: Any) -> bool:
    """Whether heat or a power limit holds a GPU's clocks down.

    A busy GPU sits at its power cap by design, so that counts only where the cap was lowered.
    """
    reasons = _renamed(_CLOCK_REASONS, handle)
    if reasons & _POWER_CAP and not reasons & _SLOWDOWNS:
        with suppress(pynvml.NVMLError):
            default = pynvml.nvmlDeviceGetPowerManagementDefaultLimit(handle)
            return bool(pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) < _LOWERED_POWER_LIMIT * default)
    return bool(reasons & _SLOWDOWNS)


def _renamed(names: tuple[str, str], *args: Any) -> Any:
    """Call an NVML function by whichever of its two names the driver has.

    Old drivers have only the first name, which CUDA 14 is to remove.
    """
    try:
        return getattr(pynvml, names[0])(*args)
    except (AttributeError, pynvml.NVMLError_FunctionNotFound):
        return getattr(pynvml, names[1] if hasattr(pynvml, names[1]) else names[0])(*args)


def _energy(gpu: _NvmlGpu) -> float:
    millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu.handle)
    if gpu.millijoules is not None:
        gpu.joules += max(0, millijoules - gpu.millijoules) / 1000  # a reloaded driver starts again at 0
    gpu.millijoules = millijoules
    return gpu.joules


def _counter_means(gpu: _NvmlGpu, counters: dict[str, int]) -> dict[str, float]:
    """The means of performance counters since the previous sample, on Hopper and later."""
    if not pynvml.nvmlGpmQueryDeviceSupport(gpu.handle).isSupportedDevice:
        return {}
    spare = pynvml.nvmlGpmSampleAlloc()
    try:
        pynvml.nvmlGpmSampleGet(gpu.handle, spare)
        spare, gpu.counters = gpu.counters, spare
        if spare is None:
            return {}
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(counters)
        request.sample1, request.sample2 = spare, gpu.counters
        for metric, counter in zip(request.metrics, counters.values(), strict=False):
            metric.metricId = counter
        pynvml.nvmlGpmMetricsGet(request)
        return {
            name: metric.value
            for name, metric in zip(counters, request.metrics, strict=False)
            if metric.nvmlReturn == pynvml.NVML_SUCCESS and 0 <= metric.value <= 100
        }
    finally:
        _free(spare)


def _free(counters: Any) -> None:
    if counters is not None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlGpmSampleFree(counters)
