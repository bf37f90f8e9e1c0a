"""Runs the doctor's job with a Lightning `Trainer`."""

from __future__ import annotations

from typing import Any

import torch

from ....lightning import TelemetryCallback
from ..bench import PlantedJob
from .torch import find_device, make_batch, make_loader, make_network, weights_of

try:
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment
except ImportError:
    import pytorch_lightning as pl
    from pytorch_lightning.plugins.environments import LightningEnvironment

__all__ = ["find_device", "train"]


class _Module(pl.LightningModule):  # type: ignore[misc]
    def __init__(self, job: PlantedJob) -> None:
        super().__init__()
        self.job, self.network = job, make_network()

    def training_step(self, batch: Any, index: int) -> Any:
        self.job.compute()
        return self.network(batch).square().mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_epoch_end(self) -> None:
        if self.job.save_seconds:
            self.trainer.save_checkpoint("doctor.ckpt")

    def on_save_checkpoint(self, checkpoint: Any) -> None:
        self.job.save()


def train(job: PlantedJob) -> bytes:
    module, index = _Module(job), job.bench.device.cuda_index
    pl.Trainer(
        accelerator="cpu" if index is None else "cuda",
        devices=1 if index is None else [index],
        # Looking for a cluster starts MPI where mpi4py is installed, and that can end the process.
        plugins=[LightningEnvironment()],
        max_epochs=1,
        callbacks=[TelemetryCallback(**job.options)] if job.is_watched else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, make_loader(job, make_batch(job)))
    return weights_of(module)
