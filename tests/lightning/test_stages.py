"""`validate`, `test` and `predict`: alone each is a run, and beside a fit it is listed there."""

import re
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from pytest import approx

from telemetry_callbacks import list_runs, load_report
from telemetry_callbacks._cli import main
from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.accounting import QUIET, Keeping, exactly, quiet, report, spent
from tests.support.forking import exit_code, fork
from tests.support.lightning_jobs import Model, Rows, SlowDisk, loader, trainer

STAGES = ["validate", "test", "predict"]


class Inferring(Model):
    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.sleep(self.validation_seconds)
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.sleep(self.validation_seconds)
        return self.layer(batch[0])


class Writer(BasePredictionWriter):
    def __init__(self, on_batch, at_end=lambda: None):
        super().__init__("batch_and_epoch")
        self.on_batch, self.at_end = on_batch, at_end

    def write_on_batch_end(self, *_):
        self.on_batch()

    def write_on_epoch_end(self, *_):
        self.at_end()


def listed(figures):
    return [(each["stage"], round(each["wall_seconds"], 4), each["samples"]) for each in figures["stages"]]


@pytest.fixture
def aging(clock, monkeypatch):
    """A process that is 5 s old, and gets older."""
    born = clock.ns - 5 * 10**9
    monkeypatch.setattr(clock, "process_age", lambda: (clock.ns - born) / 1e9)
    monkeypatch.setattr("telemetry_callbacks._session.process.Process.fits", 0)
    return clock


@pytest.mark.parametrize("stage", STAGES)
def test_alone_a_stage_is_a_run_whose_steps_are_batches(clock, stage):
    telemetry = TelemetryCallback(**quiet())
    model, data = Inferring(clock.sleep, validation=0.1), loader(30, clock.sleep, 0.02, size=4)
    getattr(trainer(telemetry), stage)(model, data)
    figures = telemetry.report().to_dict()
    assert figures == report()
    assert (figures["stage"], figures["status"], figures["steps"]) == (stage, "completed", 30)
    assert (figures["stages"], figures["progress"]["total_steps"]) == ([], 30)
    assert spent() == exactly(productive=3, data_loading=0.6)
    assert figures["throughput"]["samples"] == 120
    assert figures["throughput"]["samples_per_second"] == approx(4 / 0.12)


def test_the_outputs_are_those_without_the_callback():
    model = Inferring()
    bare, watched = (
        trainer(*extra).predict(model, loader(7)) for extra in ([], [TelemetryCallback(**quiet())])
    )
    assert torch.equal(torch.cat(bare), torch.cat(watched))


def test_several_loaders_and_a_short_last_batch_are_counted():
    loaders = [torch.utils.data.DataLoader(Rows(10), 4), torch.utils.data.DataLoader(Rows(9), 3)]
    trainer(TelemetryCallback(**quiet())).predict(Inferring(), loaders)
    assert (report()["steps"], report()["throughput"]["samples"]) == (6, 19)


def test_loading_the_model_and_writing_results_have_their_time_and_fitting_words(clock):
    model = Inferring(clock.sleep, validation=0.1)
    fitted = trainer(max_steps=1)
    fitted.fit(model, loader(1))
    fitted.save_checkpoint("model.ckpt")
    writer = Writer(lambda: clock.sleep(0.2), lambda: clock.sleep(1))
    telemetry, disk = TelemetryCallback(**quiet()), SlowDisk(lambda: None, lambda: clock.sleep(9))
    predicting = trainer(telemetry, writer, plugins=[disk])
    predicting.predict(model, loader(40, clock.sleep, 0.3), ckpt_path="model.ckpt")
    assert spent() == exactly(productive=4, data_loading=12, writing_results=9, checkpoint_restore=9)
    found = {finding["category"] for finding in report()["findings"]}
    assert found == {"data_loading", "writing_results", "checkpoint_restore"}
    assert not re.search(r"(?i)train|checkpoint|restart|learns", str(telemetry.report()))


def test_a_failed_stage_says_how_long_the_rest_takes_and_nothing_of_saves(clock):
    class Failing(Inferring):
        def predict_step(self, batch, batch_idx):
            if batch_idx == 200:
                raise KeyError
            return super().predict_step(batch, batch_idx)

    telemetry = TelemetryCallback(**quiet())
    for _ in range(2):
        with pytest.raises(KeyError):
            trainer(telemetry).predict(Failing(clock.sleep, validation=1), loader(300))
    figures = report()
    assert [(a["status"], a["end_step"], a["error"]) for a in figures["attempts"]] == [
        ("failed", 200, "KeyError")
    ]
    assert (figures["run"], figures["findings"]) == (2, [])
    assert figures["progress"]["remaining_seconds"] == approx(100, rel=0.01)


def test_a_slow_line_of_the_dataset_is_named():
    class Slow(Rows):
        def __getitem__(self, index):
            time.sleep(0.02)
            return super().__getitem__(index)

    trainer(TelemetryCallback(**quiet())).predict(Inferring(), torch.utils.data.DataLoader(Slow(150), 1))
    (finding,) = [each for each in report()["findings"] if each["category"] == "data_loading"]
    assert finding["causes"][0]["line"] == Slow.__getitem__.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    "place", [{"run_name": "run"}, {}, {"run_name": "run", "log_dir": "memory://stages"}]
)
def test_stages_around_a_fit_change_nothing_of_it(aging, place, capsys):
    sink = Keeping()
    telemetry = TelemetryCallback(**{**QUIET, "sinks": [sink], "html_report": True, **place})
    model, job = Inferring(aging.sleep, step=0.1, validation=1.0), trainer(telemetry, max_epochs=1)
    job.validate(model, loader(30))
    aging.sleep(2)
    job.fit(model, loader(20))
    fit_dir, sent = telemetry.run_dir, len(sink.records)
    job.test(model, loader(3))
    job.predict(model, loader(4))
    assert (telemetry.run_dir, len(sink.records)) == (fit_dir, sent)
    figures = telemetry.report().to_dict()
    assert (figures["stage"], figures["steps"], figures["runs_in_folder"]) == ("fit", 20, 1)
    assert [(a["start_step"], a["end_step"]) for a in figures["attempts"]] == [(0, 20)]
    assert {name: time for name, time in figures["seconds"].items() if time} == exactly(
        startup=7, productive=2
    )
    assert listed(figures) == [("validate", 30, 60), ("test", 3, 6), ("predict", 4, 8)]
    assert figures["stages"][0]["samples_per_second"] == approx(2)
    assert load_report(f"{fit_dir}/stages/validate").to_dict()["steps"] == 30
    log_dir = place.get("log_dir", "telemetry")
    assert len(list_runs(log_dir)) == 1
    assert main(["report", log_dir]) == 0
    assert re.search(r"Stages +validate 30\.0 s.*test 3\.0 s.*predict 4\.0 s", capsys.readouterr().out, re.S)
    if "log_dir" not in place:
        assert list(Path("telemetry").iterdir()) == [Path("telemetry", Path(fit_dir).name)]
        assert "Predict" in Path(fit_dir, "report.html").read_text()


def test_a_stage_before_a_resume_is_no_downtime_and_loses_no_step(clock):
    class Dying(Inferring):
        def training_step(self, batch, batch_idx):
            if self.global_step == 14 and not self.trainer.ckpt_path:
                raise KeyError
            return super().training_step(batch, batch_idx)

    def job():
        saver = ModelCheckpoint("saved", "last", every_n_train_steps=10, enable_version_counter=False)
        return trainer(TelemetryCallback(**QUIET), saver, max_steps=20, enable_checkpointing=True)

    model = Dying(clock.sleep, step=1, validation=1)
    exit_code(fork(lambda: job().fit(model, loader(10))))
    clock.sleep(14 + 50)
    resumed = job()
    resumed.validate(model, loader(30))
    resumed.fit(model, loader(10), ckpt_path="saved/last.ckpt")
    (folder,) = Path("telemetry").iterdir()
    assert spent(folder.name) == exactly(productive=20, lost_progress=4, downtime=50)
    assert listed(report(folder.name)) == [("validate", 30, 60)]


def test_in_a_sweep_each_fit_gets_its_own_stages(clock):
    callbacks = [TelemetryCallback(**QUIET) for _ in range(2)]
    for size, telemetry in enumerate(callbacks, 1):
        model, job = Inferring(clock.sleep, validation=1), trainer(telemetry, max_epochs=1)
        job.validate(model, loader(size))
        job.fit(model, loader(5))
        # With a trainer and a callback of its own, as for a test on one device.
        trainer(TelemetryCallback(**QUIET)).test(model, loader(10 * size))
    assert [listed(telemetry.report().to_dict()) for telemetry in callbacks] == [
        [("validate", 1, 2), ("test", 10, 20)],
        [("validate", 2, 4), ("test", 20, 40)],
    ]


def test_a_stage_in_another_process_leaves_the_name_to_the_fit():
    assert (
        exit_code(
            fork(lambda: trainer(TelemetryCallback(**quiet()), max_epochs=1).fit(Inferring(), loader(5)))
        )
        == 0
    )
    telemetry = TelemetryCallback(**quiet())
    trainer(telemetry).predict(Inferring(), loader(3))
    assert (report()["stage"], report()["steps"], report()["stages"]) == ("fit", 5, [])
    assert (telemetry.run_dir, report("run/predict")["steps"]) == (
        str(Path("telemetry/run/predict").absolute()),
        3,
    )


def test_a_stage_inside_a_fit_or_a_search_is_no_run(clock):
    class Sampling(pl.Callback):
        def on_train_epoch_end(self, *_):
            trainer(TelemetryCallback(**QUIET)).predict(Inferring(), loader(2))

    class Sized(Inferring):
        batch_size = 2

        def val_dataloader(self):
            return loader(4, size=self.batch_size)

    job = trainer(TelemetryCallback(**quiet()), Sampling(), max_epochs=1, limit_val_batches=2)
    Tuner(job).scale_batch_size(Sized(), method="validate", max_trials=1)
    job.fit(Inferring(), loader(5))
    assert (report()["stages"], [path.name for path in Path("telemetry").iterdir()]) == ([], ["run"])


def test_fixed_amounts_of_a_fit_are_not_applied_to_its_stages():
    job = trainer(TelemetryCallback(**quiet(samples_per_batch=100, total_steps=5)), max_epochs=1)
    job.fit(Inferring(), loader(5))
    job.test(Inferring(), loader(3, size=7))
    assert (report()["throughput"]["samples"], report()["stages"][0]["samples"]) == (500, 21)


def test_there_is_no_report_before_anything_has_run():
    with pytest.raises(ValueError, match="no report yet"):
        TelemetryCallback().report()
