"""`patch_torch=False` leaves torch's classes as they are."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import dataloader

from telemetry_callbacks import Telemetry
from telemetry_callbacks._training.progress import Progress
from tests.support.accounting import quiet, report

CLASSES = (dist.Work, torch.nn.parallel.DistributedDataParallel, dataloader._BaseDataLoaderIter)


@pytest.mark.parametrize("patch_torch", [True, False])
def test_with_several_ranks(monkeypatch, patch_torch):
    monkeypatch.setattr(Progress, "ranks", 2)
    before = [dict(vars(kind)) for kind in CLASSES]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with Telemetry(**quiet(patch_torch=patch_torch)) as telemetry:
            for step, _ in enumerate(telemetry.track(dataloader.DataLoader(range(8), 4))):
                with telemetry.step(step):
                    changed = [dict(vars(kind)) != was for kind, was in zip(CLASSES, before, strict=True)]
    finally:
        dist.destroy_process_group()
    assert changed == [patch_torch] * 3
    assert report()["throughput"]["samples"] == 8
    assert any("patch_torch=False" in note for note in report()["notes"]) != patch_torch
