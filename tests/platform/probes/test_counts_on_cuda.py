"""Counts of batches that lie on the simulated device, and what is withheld on a device with no clock."""

import random

import pytest
import torch
from torch.utils.data import DataLoader

from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet, report
from tests.support.simulated_cuda import simulate
from tests.training.test_counts import TEXT, text


@pytest.mark.parametrize(
    "form", ["mask", "labels", "packed and padded", "packed by the mask", "packed by additive blocks"]
)
def test_counts_are_exact_and_nothing_waits_for_the_device(clock, form):
    rows = text(random.Random(0), 96)

    def collate(some):
        return {name: array.to("cuda", non_blocking=True) for name, array in TEXT[form](some).items()}

    with simulate() as machine, Telemetry(**quiet(log_every_n_steps=4)) as telemetry:
        torch.ones(1, device="cuda")
        for step, batch in enumerate(telemetry.track(DataLoader(rows, 4, collate_fn=collate))):
            began = clock.now_ns()
            with telemetry.step(step):
                torch.cuda.current_stream().launch(1)
                for array in batch.values():
                    array.zero_()  # a step may write to its batch
            assert clock.now_ns() - began < 1e6
            if step == 11:
                assert clock.now_ns() - 10**12 < 1e8  # twelve seconds of work are queued
                torch.cuda.synchronize()
                telemetry.state_dict()  # has the worker read what is there
        torch.cuda.synchronize()
    figures = report()["throughput"]
    assert (figures["samples"], figures["tokens"], figures["guessed"]) == (96, sum(map(len, rows)), [])
    assert machine.early_reads == []


def test_a_device_with_no_clock_gets_no_finding_on_input(clock):
    class OnApplesGpu(float):
        is_cpu, device = False, torch.device("mps")

    def batches():
        for _ in range(200):
            clock.sleep(1)  # the copy to the device waits for the last step's queued work
            yield [0.0] * 4

    with Telemetry(**quiet()) as telemetry:
        for step, _ in enumerate(telemetry.track(batches())):
            with telemetry.step(step):
                telemetry.record({"loss": OnApplesGpu(1)})
                clock.sleep(0.01)
    figures = report()
    assert (figures["findings"], figures["events"]) == ([], [])
    assert any("no device clock for mps" in note and "not judged" in note for note in figures["notes"])
    assert "Goodput at least" in str(telemetry.report())
