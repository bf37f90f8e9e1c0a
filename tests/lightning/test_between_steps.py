"""What Lightning's own loop does between and beside steps, on the scripted clock."""

import pytest
import torch
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, IterableDataset

from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.accounting import Keeping, exactly, quiet, report, spent
from tests.support.lightning_jobs import Model, Rows, SlowDisk, loader, trainer
from tests.support.loops import new_process


class Tunable(Model):
    def __init__(self, clock, step=0.1, making=0.0, validation=0.0):
        super().__init__(clock.sleep, step, validation)
        self.lr, self.batch_size, self.making, self.batches = 0.01, 2, making, 0

    def training_step(self, batch, batch_idx):
        self.batches += 1
        return super().training_step(batch, batch_idx)

    def train_dataloader(self):
        self.sleep(self.making)
        return DataLoader(Rows(40), self.batch_size)

    def val_dataloader(self):
        return loader(2)


class RateFinderAtEpoch1(LearningRateFinder):
    def on_fit_start(self, trainer, module):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


class SizeFinderAtEpoch1(BatchSizeFinder):
    def on_fit_start(self, trainer, module):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.scale_batch_size(trainer, module)


SEARCH = {"num_training_steps": 60, "early_stop_threshold": None, "max_lr": 0.01}
FINDERS = {
    "rate at the start": lambda: LearningRateFinder(**SEARCH),
    "rate at epoch 1": lambda: RateFinderAtEpoch1(**SEARCH),
    "size at the start": lambda: BatchSizeFinder(max_trials=2),
    "size at epoch 1": lambda: SizeFinderAtEpoch1(max_trials=2, steps_per_trial=23),
}


@pytest.mark.parametrize("finder", FINDERS)
def test_a_finders_search_is_preparation_named_as_tuning(clock, finder):
    model, disk = Tunable(clock), SlowDisk(lambda: clock.sleep(1), lambda: clock.sleep(2))
    job = trainer(
        TelemetryCallback(**quiet()), FINDERS[finder](), max_epochs=3, plugins=[disk], limit_val_batches=0
    )
    job.fit(model)
    figures, trials = report(), model.batches - job.global_step
    assert trials > 0
    assert spent() == exactly(productive=0.1 * job.global_step, training_preparation=0.1 * trials + 3)
    assert (figures["steps"], figures["checkpoints"]["saves"]) == (job.global_step, 0)
    assert figures["step_time"]["max_seconds"] == pytest.approx(0.1)
    [note] = [note for note in figures["notes"] if "tuning" in note.lower()]
    assert "was tuning, by the" in note
    assert [each["title"] for each in figures["findings"]] in ([], ["Tuning takes much of the run"])


def test_the_tuners_search_before_a_fit_is_no_slow_import(clock):
    new_process(clock, age=2)
    model, job = (
        Tunable(clock, step=2),
        trainer(TelemetryCallback(**quiet()), max_epochs=1, limit_val_batches=0),
    )
    Tuner(job).lr_find(model, num_training=20, early_stop_threshold=None, max_lr=0.01)
    clock.age = 42
    job.fit(model)
    assert spent() == exactly(startup=2, training_preparation=40, productive=40)
    assert [each["title"] for each in report()["findings"]] == ["Tuning takes much of the run"]


def test_making_the_loader_anew_is_data_loading(clock):
    job = trainer(
        TelemetryCallback(**quiet()), max_epochs=4, reload_dataloaders_every_n_epochs=1, limit_val_batches=0
    )
    job.fit(Tunable(clock, making=0.8))
    assert spent() == exactly(productive=8, training_preparation=0.8, data_loading=2.4)
    assert "at the start of each epoch" in report()["findings"][0]["advice"]


def test_making_the_validation_loader_anew_is_evaluation(clock):
    class Validating(Tunable):
        def val_dataloader(self):
            self.sleep(0.5 if self.trainer.global_step else 0)
            return loader(2)

    trainer(TelemetryCallback(**quiet()), max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(
        Validating(clock, validation=0.05)
    )
    assert spent() == exactly(productive=6, evaluation=3 * 0.1 + 2 * 0.5)


def test_a_first_batch_that_lightning_fetches_ahead_has_one_figure(clock):
    class Late(IterableDataset):
        def __iter__(self):
            clock.sleep(20)
            yield from (Rows(20)[index] for index in range(20))

    trainer(TelemetryCallback(**quiet()), max_epochs=1).fit(Model(clock.sleep, 0.1), DataLoader(Late(), 2))
    figures = report()
    assert figures["input"]["train"]["first_batch_max_seconds"] == pytest.approx(20)
    assert "The first batch took 20.0 s" in figures["findings"][0]["evidence"]


def test_a_loggers_upload_and_a_copied_link_are_part_of_the_save(clock, monkeypatch):
    class Uploading(CSVLogger):
        def after_save_checkpoint(self, checkpoint):
            clock.sleep(1)

    monkeypatch.setattr("os.symlink", lambda *_: clock.sleep(0.25))
    saver = ModelCheckpoint("saves", every_n_train_steps=5, save_last="link", save_top_k=-1)
    job = trainer(
        TelemetryCallback(**quiet()), saver, max_steps=10, logger=Uploading("."), enable_checkpointing=True
    )
    job.fit(Model(clock.sleep, 0.1), loader(20))
    assert spent() == exactly(productive=1, checkpoint_save=2.5)
    assert (report()["checkpoints"]["saves"], report()["checkpoints"]["save_seconds"]) == (2, 1.25)


def test_the_pass_in_which_weight_averaging_updates_batch_norm_is_no_slow_step(clock):
    model = Model(clock.sleep, 0.5)
    model.layer = torch.nn.Sequential(torch.nn.BatchNorm1d(4), model.layer)
    averaging = StochasticWeightAveraging(0.01, swa_epoch_start=2)
    trainer(TelemetryCallback(**quiet()), averaging, max_epochs=3).fit(model, loader(20))
    figures = report()
    assert spent() == exactly(productive=30, evaluation=10)
    assert (figures["step_time"]["max_seconds"], figures["throughput"]["samples"]) == (0.5, 120)


@pytest.mark.parametrize("second_every", [1, 3])
def test_a_batch_with_two_optimizers_is_one_step_long(clock, second_every):
    class Pair(Model):
        def training_step(self, batch, batch_idx):
            clock.sleep(0.043)
            for optimizer in self.optimizers()[: 1 if batch_idx % second_every else 2]:
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([each], lr=0.1) for each in self.parameters()]

    model, sink = Pair(), Keeping()
    model.automatic_optimization = False
    job = trainer(TelemetryCallback(**quiet(sinks=[sink], log_every_n_steps=24)), max_epochs=1)
    job.fit(model, loader(72))
    figures = report()
    assert figures["steps"] == job.global_step
    assert [figures["step_time"][f"{key}_seconds"] for key in ("min", "max")] == pytest.approx([0.043] * 2)
    assert sink.values("perf/step_time_seconds") == pytest.approx([0.043] * (job.global_step // 24), rel=0.01)


def test_a_sampler_that_prepares_each_epoch_is_input_wait(clock):
    class Curriculum(torch.utils.data.SequentialSampler):
        def set_epoch(self, epoch):
            clock.sleep(2)

    data = DataLoader(rows := Rows(8), 2, sampler=Curriculum(rows))
    trainer(TelemetryCallback(**quiet()), max_epochs=3).fit(Model(clock.sleep, 0.1), data)
    assert spent() == exactly(productive=1.2, data_loading=6)
