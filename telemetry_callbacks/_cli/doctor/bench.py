"""What a check works with: a framework on a device, and jobs whose costs a stopwatch has timed."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ... import load_report
from .kernels import Kernels, KernelSpan
from .results import CheckedDevice

BATCH_SIZE, FEATURES = 8, 16


@dataclass
class Bench:
    """The framework and the device on which checks run their jobs."""

    train: Callable[[PlantedJob], bytes]
    device: CheckedDevice
    log_dir: str | None = None  # the user's, to be tried

    @property
    def torch_device(self) -> str:
        return "cpu" if self.device.cuda_index is None else f"cuda:{self.device.cuda_index}"

    @cached_property
    def kernels(self) -> Kernels:
        assert self.device.cuda_index is not None
        return Kernels(self.device.cuda_index)

    @cached_property
    def pairs(self) -> list[tuple[PlantedJob, PlantedJob]]:
        """The same job without the library and with it, twice over."""
        return [
            (self.run(PlantedJob(self, 80, enabled=False)), self.run(PlantedJob(self, 80))) for _ in range(2)
        ]

    def run(self, job: PlantedJob) -> PlantedJob:
        job.weights = self.train(job)
        job.ended = time.perf_counter()
        return job


class PlantedJob:
    """A small training job with planted costs, which a stopwatch times.

    A framework calls `fetch` for each batch and `compute` in each step. They spend the planted seconds.

    Where `save_seconds` is set, it saves one checkpoint after the last step, and calls `save` within that.
    """

    def __init__(
        self,
        bench: Bench,
        steps: int,
        *,
        fetch_seconds: float = 0,
        compute_seconds: float = 0,
        save_seconds: float = 0,
        **options: Any,
    ) -> None:
        self.bench, self.steps, self.options = bench, steps, quiet_options(**options)
        self.fetch_seconds, self.compute_seconds = fetch_seconds, compute_seconds
        self.save_seconds = save_seconds
        self.step_starts: list[float] = []
        self.fetches: list[KernelSpan] = []
        self.saves: list[KernelSpan] = []
        self.weights, self.ended = b"", 0.0
        self._computes: list[Callable[[], KernelSpan]] = []
        self._kernels = bench.kernels if bench.device.cuda_index is not None else None

    @property
    def is_watched(self) -> bool:
        """Whether the library is on. If not, the framework gets no callback at all."""
        return bool(self.options.get("enabled", True))

    def fetch(self) -> None:
        # Some frameworks look at a batch or two before they train.
        if self.fetch_seconds and self.step_starts:
            self.fetches.append(sleep(self.fetch_seconds))

    def compute(self) -> None:
        self.step_starts.append(time.perf_counter())
        if self.compute_seconds and self._kernels is not None:
            self._computes.append(self._kernels.launch(self.compute_seconds).span)
        elif self.compute_seconds:
            span = sleep(self.compute_seconds)
            self._computes.append(lambda: span)

    def save(self) -> None:
        self.saves.append(sleep(self.save_seconds))

    def computes(self) -> list[KernelSpan]:
        """When the device did each step's planted work."""
        return [span() for span in self._computes]

    def report(self) -> dict[str, Any]:
        return read_report(self.options)


def quiet_options(**options: Any) -> dict[str, Any]:
    """Give the options for a run of its own in the working folder, which sends and prints nothing."""
    name = f"doctor-{secrets.token_hex(4)}"
    return {
        "run_name": name,
        "log_dir": ".",
        "sinks": [],
        "print_summary": False,
        "html_report": False,
    } | options


def read_report(options: dict[str, Any]) -> dict[str, Any]:
    return load_report(options["run_name"]).to_dict()


def sleep(seconds: float) -> KernelSpan:
    began = time.perf_counter()
    time.sleep(seconds)
    return KernelSpan(began, time.perf_counter())
