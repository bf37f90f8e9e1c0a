"""A Lightning job whose learning rate follows its validations, so that a skipped one changes the weights."""

import lightning.pytorch as pl
import torch

from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.lightning_jobs import Model, trainer
from tests.training.preemption import jobs


class Module(Model):
    def __init__(self, at):
        super().__init__()
        self.at, self.losses = at, []

    def step_now(self):
        return self.global_step

    def setup(self, stage):
        self.at("setup", 0)

    def training_step(self, batch, batch_idx):
        self.at("step", self.global_step)
        loss = self.loss(jobs.batch_at(self.current_epoch * 1000 + batch_idx))
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, batch, batch_idx):
        self.at("validation", self.global_step)
        self.log("val_loss", 1.0, batch_size=1)

    def on_validation_end(self):
        self.at("validation end", self.global_step)
        jobs.note("validation", self.global_step)

    def on_train_epoch_end(self):
        self.at("epoch end", self.global_step)
        jobs.note("epoch", self.global_step)
        torch.stack(self.losses)  # as in Lightning's manual; it fails in an epoch with no batch
        self.losses.clear()

    def on_train_end(self):
        jobs.keep_weights(p.detach().numpy() for p in self.parameters())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        schedules = [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999), "interval": "step"}
        ]
        if self.trainer.limit_val_batches:
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            schedules.append({"scheduler": plateau, "monitor": "val_loss"})
        return [optimizer], schedules


class Disk(pl.plugins.TorchCheckpointIO):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def save_checkpoint(self, checkpoint, path, **options):
        is_last = f"last-{checkpoint.get('global_step', 0):09d}" in str(path)
        self.at("last save" if is_last else "save", checkpoint.get("global_step"))
        super().save_checkpoint(checkpoint, path, **options)


def fit(steps, options=jobs.OPTIONS, at=jobs.stepping, on_start=jobs.nothing, *, callbacks=(), **arguments):
    loading = {name: arguments.pop(name) for name in ("workers", "persistent", "early") if name in arguments}
    if arguments.pop("saves", False):
        callbacks = [pl.callbacks.ModelCheckpoint("own", save_on_train_epoch_end=False)]
        arguments["enable_checkpointing"] = True
    accumulation = arguments.get("accumulate_grad_batches", 1)
    torch.manual_seed(0)
    model, telemetry = Module(at), TelemetryCallback(**options)
    numbers = jobs.Numbers(range(jobs.EPOCH_STEPS * accumulation))
    batches = jobs.loader(numbers, batch_size=1, **loading)
    spread = {"strategy": "ddp", "devices": jobs.ranks()} if jobs.ranks() > 1 else {}
    defaults = {"max_steps": steps, "val_check_interval": 5 * accumulation, "use_distributed_sampler": False}
    path = arguments.pop("ckpt_path", jobs.latest("*.ckpt"))
    validation = arguments.pop("validation_batches", jobs.VALIDATION_BATCHES)
    fitter = trainer(
        telemetry, *callbacks, max_epochs=-1, plugins=[Disk(at)], **defaults | spread | arguments
    )
    if not loading.get("workers"):
        numbers.at, numbers.step = at, model.step_now
    on_start(telemetry)
    fitter.fit(model, batches, jobs.loader(jobs.Numbers(range(validation)), batch_size=1), ckpt_path=path)
