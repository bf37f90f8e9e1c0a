"""Runs the doctor's job in a hand-written loop with no framework."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from .... import Telemetry
from ..bench import BATCH_SIZE, PlantedJob
from ..results import CheckedDevice


def find_device() -> CheckedDevice:
    return CheckedDevice()


def train(job: PlantedJob) -> bytes:
    run_loop(job, [0.0] * BATCH_SIZE, lambda batch: job.compute())
    return b""


def run_loop(job: PlantedJob, batch: Any, train_step: Callable[[Any], Any]) -> None:
    """Run the job's steps under `Telemetry`. `train_step` gives the loss, or None."""

    def batches() -> Iterator[Any]:
        for _ in range(job.steps):
            job.fetch()
            yield batch

    with Telemetry(**job.options) as telemetry:
        for step, fetched in enumerate(telemetry.track(batches())):
            with telemetry.step(step):
                if (loss := train_step(fetched)) is not None:
                    telemetry.record({"loss": loss})
        if job.save_seconds:
            with telemetry.phase("checkpoint_save"):
                job.save()
