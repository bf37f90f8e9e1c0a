"""The last whole save is the step that Lightning's own checkpoint holds."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)

from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.accounting import quiet, report
from tests.support.lightning_jobs import Model, SlowDisk, loader, trainer
from tests.support.loops import Crash


@pytest.mark.parametrize(
    ("saver", "accumulated", "saved"),
    [
        (lambda: ModelCheckpoint("saves", every_n_train_steps=15), 1, 15),
        (lambda: ModelCheckpoint("saves", every_n_train_steps=15), 2, 15),
        (lambda: ModelCheckpoint("saves"), 1, 20),
        (lambda: OnExceptionCheckpoint("saves"), 1, 27),
    ],
)
def test_a_fit_that_fails_at_step_27(clock, saver, accumulated, saved):
    def crash(trainer, *_):
        if trainer.global_step == 27:
            raise Crash

    callbacks = TelemetryCallback(**quiet()), saver(), LambdaCallback(on_train_batch_start=crash)
    options = {"enable_checkpointing": True, "accumulate_grad_batches": accumulated, "max_steps": 40}
    with pytest.raises(Crash):
        job = trainer(*callbacks, plugins=[SlowDisk(lambda: clock.sleep(0.5))], **options)
        job.fit(Model(clock.sleep, step=1 / accumulated), loader(10 * accumulated))
    figures = report()
    [checkpoint] = Path("saves").iterdir()
    assert figures["checkpoints"]["last_step"] == torch.load(checkpoint)["global_step"] == saved
    assert figures["progress"]["remaining_steps"] == 40 - saved
    worth = {finding["category"]: finding["seconds"] for finding in figures["findings"]}
    assert worth.get("unsaved_work", 0) == pytest.approx(27 - saved)


@pytest.mark.parametrize("schedule", [{1: 4}, {0: 8, 2: 1}, {0: 2, 9: 5}])
def test_the_planned_steps_follow_a_schedule_of_accumulation(schedule):
    job = trainer(TelemetryCallback(**quiet()), GradientAccumulationScheduler(schedule), max_epochs=3)
    job.fit(Model(), loader(10))
    assert report()["progress"]["total_steps"] == job.global_step


def test_the_planned_steps_follow_a_reloaded_loader():
    class Growing(Model):
        def train_dataloader(self):
            return loader(5 * (self.current_epoch + 1))

    job = trainer(TelemetryCallback(**quiet()), max_epochs=3, reload_dataloaders_every_n_epochs=1)
    job.fit(Growing())
    assert report()["progress"]["total_steps"] == job.global_step == 30


@pytest.mark.parametrize(
    ("bad", "diverged_at"), [(range(20, 60), [21]), (range(55, 60), [56]), ([20, 35, 49], [])]
)
def test_a_loss_that_stays_nan_is_seen_though_its_steps_are_skipped(clock, bad, diverged_at):
    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx) * (torch.nan if batch_idx in bad else 1)
            self.log("train_loss", loss)
            return loss if loss.isfinite() else None

    trainer(TelemetryCallback(**quiet()), max_epochs=1).fit(Skipping(clock.sleep, 1), loader(60))
    found = [each["start_step"] for each in report()["findings"] if each["category"] == "divergence"]
    assert found == diverged_at
