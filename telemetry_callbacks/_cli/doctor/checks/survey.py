"""Holds the survey's estimate of a GPU's idle time against torch's profiler and NVML."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from .... import Telemetry
from ...._interop.traces.summary import summarize_trace
from ..bench import Bench, quiet_options, read_report
from ..results import Figure, Verdict, judge

_KERNEL_SECONDS, _PYTHON_SECONDS = 0.004, 0.006
_SURVEYED_STEPS, _PROFILED_STEPS = 500, 50
_TOLERANCE = 0.08  # of the step; sampling alone is off by up to 0.05


def idle_share(bench: Bench) -> Verdict:
    """Check the survey's share of idle time against the profiler's.

    The profiler comes last, since it can slow a process for good.
    """
    loss, options = torch.zeros((), device=bench.torch_device), quiet_options()

    def step() -> None:
        bench.kernels.launch(_KERNEL_SECONDS)
        loss.add_(1).item()
        _run_python(_PYTHON_SECONDS)

    step()
    with Telemetry(**options) as telemetry:
        for number in range(_SURVEYED_STEPS):
            with telemetry.step(number):
                step()
    report = read_report(options)
    parts = report["step_breakdown"]
    if parts["host_seconds"] is None:
        return Verdict("failed", "The survey of the step gave no figure for the GPU's idle time.")
    estimate = parts["host_seconds"] / report["seconds"]["productive"]
    if (truth := _profiled_idle_share(step)) is None:
        return Verdict(
            "skipped", f"The GPU was idle for {estimate:.0%} of a step, but the profiler saw no kernel."
        )
    by_nvml = "" if parts["gpu_utilization"] is None else f", and {1 - parts['gpu_utilization']:.0%} by NVML"
    return judge(
        f"The GPU was idle for {estimate:.0%} of a step by the survey, {truth:.0%} by the profiler{by_nvml}.",
        Figure("idle share of a step", "", truth, estimate, truth - _TOLERANCE, truth + _TOLERANCE),
    )


def _run_python(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def _profiled_idle_share(step: Callable[[], None]) -> float | None:
    with torch.profiler.profile() as profile:
        for _ in range(_PROFILED_STEPS):
            step()
    profile.export_chrome_trace("idle-share.json")
    devices = summarize_trace("idle-share.json").devices
    return devices[0].whole.idle_seconds / devices[0].whole.window_seconds if devices else None
