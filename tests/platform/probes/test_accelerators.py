"""NVIDIA's real Python bindings over a scripted library, and stand-ins for the frameworks' devices."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._core.metrics import describe, device_keys
from telemetry_callbacks._platform.probes import hardware
from telemetry_callbacks._platform.probes.hardware import HardwareProbe
from telemetry_callbacks._platform.probes.identity import device_identity
from telemetry_callbacks._platform.probes.peaks import PARTS, peak_flops
from tests.support.nvml import UUIDS, Library

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def library(monkeypatch):
    library = Library()
    library.install(monkeypatch.setattr)
    for name in ("CUDA_VISIBLE_DEVICES", *hardware._RANKS_PER_HOST):
        monkeypatch.delenv(name, raising=False)
    return library


def use_cuda(monkeypatch, uuids, own):
    """It has no way to reset a peak or to start CUDA, so trying either fails."""
    stats = {"allocated_bytes.all.current": 3, "allocated_bytes.all.peak": 5}
    stats |= {"reserved_bytes.all.current": 8, "reserved_bytes.all.peak": 8}
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: len(uuids),
        current_device=lambda: own,
        memory_stats=lambda ordinal: stats if ordinal == own else dict.fromkeys(stats, 0),
        get_device_properties=lambda n: SimpleNamespace(name="NVIDIA L4", uuid=uuids[n].removeprefix("GPU-")),
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    private = SimpleNamespace(_cuda_hasPrimaryContext=lambda ordinal: ordinal == own)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, _C=private))


def use_jax(monkeypatch, devices, count):
    monkeypatch.setitem(
        sys.modules, "jax._src.xla_bridge", SimpleNamespace(backends_are_initialized=lambda: True)
    )
    monkeypatch.setitem(
        sys.modules, "jax", SimpleNamespace(local_devices=lambda: devices, device_count=lambda: count)
    )


def use_tensorflow(monkeypatch, ordinals):
    gpus = [SimpleNamespace(name=f"/physical_device:GPU:{ordinal}") for ordinal in ordinals]
    context = SimpleNamespace(_context=SimpleNamespace(_initialized=True))
    monkeypatch.setitem(sys.modules, "tensorflow.python.eager.context", context)
    config = SimpleNamespace(get_visible_devices=lambda kind: gpus)
    monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace(config=config))


def test_every_reading_of_the_gpu_that_torch_uses(library, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    use_cuda(monkeypatch, [UUIDS[2], UUIDS[0]], own=0)
    guard = Guard()
    probe = HardwareProbe(guard)
    _, (_, first) = probe.sample()
    assert (first.values["throttled"], first.values["energy_joules"]) == (0, 0)
    assert "tensor_core_percent" not in first.values
    library.millijoules, library.reasons = 9500, 0x20
    _, (other, own) = probe.sample()
    assert (own.kind, own.index, own.uuid) == ("gpu", 2, device_identity().uuid)
    assert own.values == {
        "utilization_percent": 90,
        "memory_percent": 25,
        "memory_bytes": 20,
        "tensor_core_percent": 42.5,
        "power_watts": 350.5,
        "energy_joules": 2.5,
        "temperature_celsius": 61,
        "throttled": 1,
        "allocated_bytes": 3,
        "peak_allocated_bytes": 5,
        "reserved_bytes": 8,
    }
    assert all(describe(key).unit for key in device_keys(own.kind, own.index, own.values))
    assert (other.index, "allocated_bytes" in other.values) == (0, False)
    library.millijoules = 100  # the driver was reloaded
    assert probe.sample()[1][1].values["energy_joules"] == 2.5
    probe.close()
    probe.close()
    assert (library.users, library.samples, dict(guard.faults)) == (0, 0, {})


@pytest.mark.parametrize(
    ("setting", "indexes"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("1, 7, 0", [1]),
        ("GPU-bbc", [2]),
        ("GPU-bb", []),
        ("MIG-1", []),
    ],
)
def test_only_visible_gpus_are_read(library, monkeypatch, setting, indexes):
    use_tensorflow(monkeypatch, range(3))
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [device.index for device in HardwareProbe(Guard()).sample()[1]] == indexes


def test_a_rank_that_sees_only_its_own_gpu_still_reads_its_neighbours(library, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "3(x2)")
    use_cuda(monkeypatch, [UUIDS[1]], own=0)
    assert [device.uuid for device in HardwareProbe(Guard()).sample()[1]] == UUIDS


def test_a_job_reports_none_of_its_neighbours_gpus(library, monkeypatch):
    alone, among_ranks = HardwareProbe(Guard(), has_peers=False), HardwareProbe(Guard(), has_peers=True)
    assert alone.sample()[1] == among_ranks.sample()[1] == []  # as for a job on the CPU
    library.millijoules += 4000
    use_tensorflow(monkeypatch, [2])
    assert [device.index for device in alone.sample()[1]] == [2]
    use_cuda(monkeypatch, UUIDS, own=1)
    assert [(device.index, device.values["energy_joules"]) for device in alone.sample()[1]] == [(1, 4)]


@pytest.mark.parametrize(
    ("reasons", "power_limit", "throttled"),
    [(0x4, 400_000, 0), (0x4, 250_000, 1), (0x1, 250_000, 0), (0x4 | 0x40, 400_000, 1), (0x88, 400_000, 1)],
)
def test_the_power_cap_is_throttling_only_if_lowered(library, monkeypatch, reasons, power_limit, throttled):
    use_cuda(monkeypatch, UUIDS, own=0)
    library.reasons, library.power_limit = reasons, power_limit
    assert HardwareProbe(Guard()).sample()[1][0].values["throttled"] == throttled


def test_a_failed_query_means_no_key_and_a_renamed_one_is_found(library, monkeypatch):
    use_tensorflow(monkeypatch, [0])
    library.errors = {
        "nvmlDeviceGetPowerUsage": pynvml.NVML_ERROR_NOT_SUPPORTED,
        "nvmlDeviceGetMemoryInfo": pynvml.NVML_ERROR_NO_PERMISSION,
        "nvmlGpmSampleGet": pynvml.NVML_ERROR_UNKNOWN,
        "nvmlDeviceGetTemperature": pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        "nvmlDeviceGetCurrentClocksThrottleReasons": pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    }
    values = HardwareProbe(Guard()).sample()[1][0].values
    assert values == {
        "utilization_percent": 90,
        "energy_joules": 0,
        "temperature_celsius": 61,
        "throttled": 0,
    }
    assert library.samples == 0


@pytest.mark.parametrize(
    ("error", "noted"),
    [(pynvml.NVML_ERROR_DRIVER_NOT_LOADED, 0), (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, 1)],
)
def test_without_nvml_only_the_allocator_is_read(library, monkeypatch, error, noted):
    library.errors = {"nvmlInitWithFlags": error}
    notes = []
    probe = HardwareProbe(Guard(notes.append))
    assert probe.sample()[1] == []
    use_cuda(monkeypatch, ["GPU-amd"], own=0)
    (device,) = probe.sample()[1]
    assert set(device.values) == {"allocated_bytes", "peak_allocated_bytes", "reserved_bytes"}
    assert len(notes) == noted


def test_jax_gpus_are_matched_through_the_visible_list(library, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    stats = {"bytes_in_use": 4, "peak_bytes_in_use": 6}
    gpu = SimpleNamespace(
        platform="gpu", device_kind="NVIDIA L4", local_hardware_id=1, memory_stats=lambda: stats
    )
    use_jax(monkeypatch, [gpu], 16)
    devices = HardwareProbe(Guard()).sample()[1]
    assert {device.index: device.values.get("peak_allocated_bytes") for device in devices} == {1: 6, 2: None}
    assert device_identity() == ("NVIDIA L4", "", 16)
    assert device_identity(SimpleNamespace(type="cpu")) == ("", "", None)


@pytest.mark.parametrize("module", ["tpumonitoring", "monitoring"])
def test_tpu_chips(monkeypatch, module):
    metrics = {
        "duty_cycle_pct": ["97.5", "N/A"],
        "hbm_capacity_usage": ["8", "4"],
        "hbm_capacity_total": ["16"] * 2,
    }
    monitoring = SimpleNamespace(get_metric=lambda name: SimpleNamespace(data=lambda: metrics[name]))
    monkeypatch.setitem(sys.modules, "libtpu.sdk", SimpleNamespace(**{module: monitoring}))
    cores = [
        SimpleNamespace(platform="tpu", coords=[chip, 0, 0], memory_stats=lambda: {"bytes_in_use": 1})
        for chip in (0, 0, 1, 1)
    ]
    use_jax(monkeypatch, cores, 4)
    tpus = [device for device in HardwareProbe(Guard()).sample()[1] if device.kind == "tpu"]
    assert [device.values for device in tpus] == [
        {"utilization_percent": 97.5, "memory_bytes": 8, "memory_percent": 50, "allocated_bytes": 2},
        {"memory_bytes": 4, "memory_percent": 25, "allocated_bytes": 2},
    ]


@pytest.mark.parametrize(
    ("name", "precision", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "fp8", 1513),
        ("NVIDIA H100 NVL", "bf16", 835),
        ("NVIDIA H200", "tf32", 494.5),
        ("NVIDIA H20", "bf16", 148),
        ("NVIDIA GH200 480GB", "bf16", 989),
        ("NVIDIA B200", "bf16", 2250),
        ("NVIDIA GB200", "bf16", 2500),
        ("NVIDIA A100-SXM4-40GB", "fp16", 312),
        ("NVIDIA A100 80GB PCIe", "fp32", 19.5),
        ("NVIDIA A10G", "bf16", 70),
        ("NVIDIA L4", "bf16", 121),
        ("NVIDIA L40S", "bf16", 362),
        ("NVIDIA GeForce RTX 4090", "bf16", 165.2),
        ("Tesla V100-SXM2-16GB", "tf32", 15.7),
        ("AMD Instinct MI300X", "bf16", 1307.4),
        ("AMD Instinct MI325X OAM", "fp8", 2614.9),
        ("AMD Instinct MI250X", "bf16", 191.5),
        ("TPU v3", "bf16", 61.5),
        ("TPU v5", "bf16", 459),
        ("TPU v5 lite", "fp32", 197),
        ("TPU v6 lite", "bf16", 918),
        ("TPU7x", "bf16", 1153.5),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", "bf16", None),
        ("NVIDIA A10-4Q", "bf16", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bf16", None),
        ("NVIDIA RTX A4000", "bf16", None),
        ("NVIDIA H100", "bf16", None),
        ("AMD Instinct MI250X/MI250", "bf16", None),
        ("TPU v4 lite", "bf16", None),
        ("Tesla T4", "bf16", None),
        ("NVIDIA L4", "int4", None),
        ("", "fp32", None),
    ],
)
def test_peaks(name, precision, teraflops):
    assert peak_flops(name, precision) == (teraflops and teraflops * 1e12)


def test_the_docs_list_every_peak_and_source():
    page = (DOCS / "hardware.md").read_text()
    for part in PARTS:
        figures = " | ".join("" if figure is None else str(figure) for figure in part.teraflops)
        assert f"| {part.label} | {figures} | {part.sources} |" in page
        assert all(f"\n| {source} |" in page for source in part.sources.split(", "))
