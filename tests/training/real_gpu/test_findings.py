"""Findings inside the step, on a real GPU that nothing else is using."""

import itertools
import time

import pytest
import torch
from torch.utils.data import DataLoader

from telemetry_callbacks import Telemetry
from tests.training.real_gpu.models import DEVICE, OPTIONS, perceptron

pytestmark = pytest.mark.gpu


def report_on(take_step, batches=None, seconds=2.5):
    batches = itertools.repeat(None) if batches is None else batches
    take_step(next(iter(batches)))
    end = time.monotonic() + seconds
    with Telemetry(**OPTIONS) as telemetry:
        for step, batch in enumerate(telemetry.track(batches)):
            with telemetry.step(step):
                take_step(batch)
            if time.monotonic() > end:
                break
    return telemetry.report().to_dict()


def findings(report, category):
    return [each for each in report["findings"] if each["category"] == category]


@pytest.mark.parametrize("waits", [True, False])
def test_a_sync_answers_for_the_launches_that_the_device_then_waits_for(waits):
    large, small = perceptron(8192, 6).bfloat16(), perceptron(16, 150)
    wide, narrow = torch.ones(8192, 8192, device=DEVICE).bfloat16(), torch.ones(4, 16, device=DEVICE)

    def read(value):
        return value.item()

    @torch.no_grad()
    def take_step(_):
        total = large(wide).sum()
        if waits:
            read(total)
        small(narrow)

    report = report_on(take_step)
    assert [each["causes"][0]["name"] for each in findings(report, "host_bound")] == ["read"] * waits
    assert report["step_breakdown"]["tensor_core_activity"] > 0.3


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_float32_products_without_tensor_cores_are_named(precision):
    model, batch = perceptron(4096), torch.ones(4096, 4096, device=DEVICE)
    torch.set_float32_matmul_precision(precision)
    try:
        report = report_on(lambda _: model(batch).sum().item())
    finally:
        torch.set_float32_matmul_precision("highest")
    titles = [each["title"] for each in findings(report, "slow_setting")]
    assert titles == ["Float32 products run without TF32"] * (precision == "highest")


def test_copies_from_unpinned_memory_are_named():
    model, batch = perceptron(), torch.ones(16_384, 1024)
    loader = DataLoader(range(10**6), collate_fn=lambda _: batch)

    def take_step(batch):
        batch = batch.to(DEVICE)
        model(batch[:256])

    titles = [each["title"] for each in findings(report_on(take_step, loader), "slow_setting")]
    assert titles == ["Batches are copied from unpinned memory"]
