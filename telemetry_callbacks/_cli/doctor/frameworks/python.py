"""A hand-written loop with no framework."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from .... import Telemetry
from ..bench import BATCH_SIZE, Job
from ..results import Device


def find_device() -> Device:
    return Device()


def train(job: Job) -> bytes:
    run_loop(job, [0.0] * BATCH_SIZE, lambda batch: job.compute())
    return b""


def run_loop(job: Job, batch: Any, train_step: Callable[[Any], Any]) -> None:
    """`train_step` gives the loss, or None."""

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
