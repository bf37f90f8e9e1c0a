"""Hand-written loops on a real GPU: batches that lie there, CUDA graphs, and a search for syncs."""

import statistics
import time

import pytest
import torch
from torch.utils.data import default_collate

from telemetry_callbacks import Telemetry
from tests.training.real_gpu.models import DEVICE, LENGTH, OPTIONS, perceptron, texts, tokens_in, weights_of

pytestmark = pytest.mark.gpu


def on_the_device(batch):
    return {name: array.to(DEVICE) for name, array in batch.items()}


def counted(batches):
    with Telemetry(**OPTIONS) as telemetry:
        for step, batch in enumerate(telemetry.track(batches)):
            with telemetry.step(step):
                for array in batch.values():
                    array.zero_()  # a step may write to its batch
    throughput = telemetry.report().to_dict()["throughput"]
    return throughput["samples"], throughput["tokens"]


@pytest.mark.parametrize("fields", [("input_ids", "attention_mask"), ("input_ids", "labels")])
def test_padded_batches_on_the_device_are_counted(fields):
    rows = texts(400)
    batches = [default_collate(rows[first : first + 8]) for first in range(0, len(rows), 8)]
    batches = [on_the_device({name: batch[name] for name in fields}) for batch in batches]
    assert counted(batches) == (len(rows), tokens_in(rows))


def test_packed_batches_on_the_device_are_counted():
    positions = torch.arange(LENGTH // 4).repeat(2, 4)
    batches = [on_the_device({"input_ids": positions + 3, "position_ids": positions + 0}) for _ in range(50)]
    assert counted(batches) == (50 * 8, 50 * 2 * LENGTH)


def test_a_model_that_the_compiler_puts_into_cuda_graphs_trains_the_same():
    def train(enabled):
        torch.compiler.reset()
        model, losses = perceptron(), []
        optimizer, batch = torch.optim.SGD(model.parameters(), 0.1), torch.randn(256, 1024, device=DEVICE)
        loss_of = torch.compile(lambda x: (model(x) - 1).square().mean(), mode="reduce-overhead")
        with Telemetry(**OPTIONS, enabled=enabled) as telemetry:
            for step in range(200):
                with telemetry.step(step):
                    optimizer.zero_grad()
                    # Each new size is captured anew, while the steps before it are being read.
                    loss = loss_of(batch[: 256 - step // 50])
                    loss.backward()
                    optimizer.step()
                    telemetry.record({"loss": loss})
                    losses.append(loss.detach().clone())
                    time.sleep(0.01)
        return weights_of(model), losses, telemetry

    weights, losses, telemetry = train(enabled=True)
    last_loss = telemetry.report().to_dict()["model"]["last_loss"]
    assert last_loss == pytest.approx(statistics.mean(map(float, losses[-10:])), rel=1e-5)
    assert torch.equal(weights, train(enabled=False)[0])


def test_a_search_for_syncs_finds_none_of_ours():
    model, rows = perceptron(LENGTH), texts(8)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1), on_the_device(default_collate(rows))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with Telemetry(**OPTIONS) as telemetry:
            for step, _ in enumerate(telemetry.track([batch] * 300)):
                with telemetry.step(step), telemetry.timers("all"):
                    loss = model(batch["input_ids"] / 1000).mean()
                    loss.backward()
                    optimizer.step()
                    telemetry.record({"loss": loss})
                    time.sleep(0.005)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    report = telemetry.report().to_dict()
    assert (report["status"], report["steps"]) == ("completed", 300)


def test_a_full_device_ends_the_run_as_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError), Telemetry(**OPTIONS) as telemetry:
        for step in range(20):
            with telemetry.step(step):
                telemetry.record({"loss": torch.ones(1 << 50 if step == 15 else 1, device=DEVICE)})
    report = telemetry.report().to_dict()
    assert report["steps"] == 15
    assert "out_of_memory" in [each["category"] for each in report["findings"]]
