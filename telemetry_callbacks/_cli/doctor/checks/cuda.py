"""Checks of what can go wrong only on a CUDA device."""

from __future__ import annotations

import threading
import time
from typing import Any

import torch

from .... import Telemetry
from ..bench import Bench, PlantedJob, quiet_options, read_report
from ..kernels import Kernel
from ..results import Figure, Verdict, exactly, judge
from .runs import HANG_OPTIONS, HANG_SECONDS

# Long enough for the library's threads to have read whatever was waiting.
_BACKGROUND_SECONDS = 1.5
_PLANTED_BYTES = 64 << 20


def no_other_context(bench: Bench) -> Verdict:
    """Check that the library makes no CUDA context on another GPU.

    The job runs on the last GPU, and a careless thread would start the first.
    """

    def started() -> set[int]:
        return set(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))

    if torch.cuda.device_count() < 2:
        return Verdict("skipped", "This needs two GPUs.")
    bench.run(PlantedJob(bench, 3, enabled=False, compute_seconds=0.01, save_seconds=0.01))
    if 0 in (before := started()):
        return Verdict("skipped", "Torch made a context on GPU 0 by itself.")
    options: dict[str, Any] = {"log_every_n_steps": 5, "system_interval_seconds": 0.2}
    bench.run(PlantedJob(bench, 15, fetch_seconds=_BACKGROUND_SECONDS / 15, compute_seconds=0.01, **options))
    if others := sorted(started() - before):
        return Verdict(
            "failed", f"The library made a CUDA context on GPU {others[0]}, which the job never uses."
        )
    return Verdict("passed", "The library made no CUDA context on another GPU.")


class _RunningAhead(PlantedJob):
    """Queues one long kernel, and looks a window later whether the host has had to wait for it.

    The windows before it have loaded every kernel, which waits for the device. The few steps after it
    fit into CUDA's queue of launches.
    """

    def __init__(self, bench: Bench, *, enabled: bool) -> None:
        super().__init__(bench, 16, fetch_seconds=0.03, log_every_n_steps=3, enabled=enabled)
        self.stayed_ahead = False
        self._long: Kernel | None = None

    def compute(self) -> None:
        super().compute()
        if len(self.step_starts) == 10:
            self._long = self.bench.kernels.launch(_BACKGROUND_SECONDS)
        elif len(self.step_starts) == 15 and self._long is not None:
            self.stayed_ahead = self._long.is_running


def no_sync(bench: Bench) -> Verdict:
    if _stays_ahead(bench, enabled=True):
        return Verdict("passed", "The host ran five steps ahead of a busy GPU, so nothing waited for it.")
    if _stays_ahead(bench, enabled=False):
        return Verdict("failed", "The host waits for the GPU with the library, and not without it.")
    return Verdict("skipped", "The framework itself waits for the GPU in its steps.")


def _stays_ahead(bench: Bench, *, enabled: bool) -> bool:
    job = _RunningAhead(bench, enabled=enabled)
    bench.run(job)
    return job.stayed_ahead


def values(bench: Bench) -> Verdict:
    """Check that values are read only after the GPU has written them.

    Each loss is written by a kernel that runs long after the host has recorded it.
    """
    options, loss = quiet_options(), torch.zeros((), device=bench.torch_device)
    with Telemetry(**options) as telemetry:
        for step in range(9):
            with telemetry.step(step):
                bench.kernels.launch(_BACKGROUND_SECONDS / 9)
                telemetry.record({"loss": loss.add_(1)})
    return judge(
        "Values are read only after the GPU has written them.",
        exactly("mean loss", 5, read_report(options)["model"]["last_loss"]),
    )


def graph_capture(bench: Bench) -> Verdict:
    """Check that the library does not ruin the capture of a CUDA graph.

    The capture stays open while the library reads the events and losses of the steps before it.
    """
    options, loss = quiet_options(), torch.zeros((), device=bench.torch_device)
    with torch.cuda.device(bench.torch_device), Telemetry(**options) as telemetry:
        graph = torch.cuda.CUDAGraph()
        for step in range(9):
            with telemetry.step(step):
                if step == 4:
                    with torch.cuda.graph(graph), telemetry.timers("captured"):
                        loss.add_(1)
                        time.sleep(_BACKGROUND_SECONDS)
                if step < 4:
                    loss.add_(1)
                else:
                    graph.replay()
                telemetry.record({"loss": loss})
    return judge(
        "A CUDA graph was captured and replayed while the library was reading the GPU.",
        exactly("mean loss", 5, read_report(options)["model"]["last_loss"]),
    )


def hang(bench: Bench) -> Verdict:
    reported, loss = threading.Event(), torch.zeros((), device=bench.torch_device)
    with Telemetry(**quiet_options(**HANG_OPTIONS, on_hang=lambda _: reported.set())) as telemetry:
        for step in range(4):
            with telemetry.step(step):
                kernel = bench.kernels.launch(HANG_SECONDS if step == 3 else 0.01)
                telemetry.record({"loss": loss})
        kernel.span()
        if reported.is_set():
            return Verdict("passed", "A kernel that hangs is reported while it runs.")
    return Verdict("failed", f"A kernel hung for {HANG_SECONDS:g} s, and that was not reported meanwhile.")


def nvml(bench: Bench) -> Verdict:
    if torch.version.hip or "MIG" in bench.device.name:
        return Verdict("skipped", "NVML has no readings for an AMD GPU or a MIG slice.")
    held = torch.empty(_PLANTED_BYTES, dtype=torch.uint8, device=bench.torch_device)
    job = bench.run(PlantedJob(bench, 20, compute_seconds=0.1, system_interval_seconds=0.2))
    readings = job.report()["hardware"]["readings"]
    del held

    def reading(name: str) -> float | None:
        highest: float | None = readings.get(f"system/gpu/{name}", {}).get("max")
        return highest

    if reading("utilization_percent") is None:
        return Verdict("failed", "NVML gave no reading for the GPU that the job ran on.")
    peak = torch.cuda.memory_stats(bench.device.cuda_index)["allocated_bytes.all.peak"]
    shown = {"power_watts": "W", "temperature_celsius": "C"}
    others = [f"{value:.0f} {unit}" for name, unit in shown.items() if (value := reading(name)) is not None]
    return judge(
        f"NVML sees the job's GPU at work{': ' if others else ''}{', '.join(others)}.",
        Figure("utilization_percent", "", 100, reading("utilization_percent"), 50, 100),
        Figure("peak_allocated_bytes", "bytes", peak, reading("peak_allocated_bytes"), _PLANTED_BYTES, peak),
    )
