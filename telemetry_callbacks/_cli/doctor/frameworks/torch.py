"""Runs the doctor's job in a hand-written torch loop, and has the model and data for the others on torch."""

from __future__ import annotations

import os
from typing import Any

import torch

from ..bench import BATCH_SIZE, FEATURES, PlantedJob
from ..results import CheckedDevice
from .python import run_loop


def find_device() -> CheckedDevice:
    """Choose the device to train on.

    A rank takes its own GPU. A single process takes the last, and never makes it the current one.
    """
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count < int(os.environ.get("WORLD_SIZE", 1)):
        return CheckedDevice()
    index = int(os.environ.get("LOCAL_RANK", count - 1))
    return CheckedDevice("gpu", torch.cuda.get_device_properties(index).name, index)


def train(job: PlantedJob) -> bytes:
    model = make_network().to(job.bench.torch_device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train_step(batch: Any) -> Any:
        job.compute()
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    run_loop(job, make_batch(job), train_step)
    return weights_of(model)


def make_network() -> Any:
    """Make a small network from a fixed seed.

    Its dropout would show a random number that the library had drawn.
    """
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.Dropout(0.1), nn.Linear(FEATURES, 1))


def make_batch(job: PlantedJob) -> Any:
    """Make one batch. It is on the device already, since a copy from the host would wait for the device."""
    return torch.randn(BATCH_SIZE, FEATURES).to(job.bench.torch_device)


def make_loader(job: PlantedJob, batch: Any) -> Any:
    def collate(_: Any) -> Any:
        job.fetch()
        return batch

    return torch.utils.data.DataLoader(range(job.steps * BATCH_SIZE), BATCH_SIZE, collate_fn=collate)


def weights_of(model: Any) -> bytes:
    return repr([parameter.tolist() for parameter in model.parameters()]).encode()
