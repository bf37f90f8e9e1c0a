"""A Lightning model whose work is sleep, so that ranks can share a few cores, with one rank made slow."""

import hashlib
from dataclasses import dataclass

import lightning.pytorch as pl
import torch

from tests.session.distributed import stopwatch


@dataclass
class Plant:
    where: str = ""  # "data", "forward" or "backward"
    ranks: tuple[int, ...] = (1,)
    seconds: float = 0.03
    every: int = 1

    def delay(self, where, index):
        is_slow = where == self.where and torch.distributed.get_rank() in self.ranks
        return self.seconds if is_slow and index % self.every == self.every - 1 else 0.0


class Batches:
    def __init__(self, count, plant, accumulation=1):
        self.count, self.plant, self.accumulation = count, plant, accumulation

    def __len__(self):
        return self.count

    def __iter__(self):
        generator = torch.Generator().manual_seed(torch.distributed.get_rank())
        for index in range(self.count):
            stopwatch.sleep(self.plant.delay("data", index), index // self.accumulation, "data")
            yield torch.randn(4, 8, generator=generator)


class Model(pl.LightningModule):
    def __init__(
        self, plant=None, work=0.04, buffers=False, sync_dist=False, shard=False, timed=None, logs=True
    ):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)
        self.norm = torch.nn.BatchNorm1d(8) if buffers else torch.nn.Identity()
        self.plant, self.work, self.sync_dist, self.shard = plant or Plant(), work, sync_dist, shard
        self.timed, self.logs = timed, logs

    def configure_model(self):
        if self.shard:
            from torch.distributed.fsdp import fully_shard

            for layer in (self.first, self.last):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        hidden = self.norm(self.first(batch))
        if self.work:
            step = self.global_step
            stopwatch.sleep(self.work / 2 + self.plant.delay("forward", index), step)
            hidden.register_hook(
                lambda _: stopwatch.sleep(self.work / 2 + self.plant.delay("backward", index), step)
            )
        loss = (self.last(hidden) + 0).square().mean()
        if self.timed is not None:
            self.timed(self.global_rank)
        if self.logs:
            self.log("train_loss", loss, sync_dist=self.sync_dist, batch_size=4)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.last(self.first(batch)).square().mean(), sync_dist=True, batch_size=4)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def digest(self):
        tensors = [getattr(value, "_local_tensor", value) for value in self.state_dict().values()]
        return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def fit(model, callbacks, ranks, steps=20, validate=False, ckpt_path=None, **settings):
    defaults = {
        "strategy": "ddp",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        max_steps=steps,
        callbacks=callbacks,
        enable_model_summary=False,
        limit_val_batches=2 if validate else 0,
        **defaults | settings,
    )
    accumulation = trainer.accumulate_grad_batches
    batches = Batches(10 if validate else steps * accumulation, model.plant, accumulation)
    trainer.fit(model, batches, Batches(2, Plant()) if validate else None, ckpt_path=ckpt_path)
    return trainer
