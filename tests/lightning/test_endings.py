import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner

from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.accounting import Keeping, exactly, quiet, report, spent
from tests.support.lightning_jobs import Model, SlowDisk, loader, trainer
from tests.support.loops import Crash
from tests.support.processes import run_python


class Crashing(Model):
    at_batch = 13

    def training_step(self, batch, batch_idx):
        if batch_idx == self.at_batch:
            raise Crash
        return super().training_step(batch, batch_idx)


def unnamed(**options):
    return TelemetryCallback(**quiet(run_name=None, **options))


def only_run():
    (folder,) = Path("telemetry").iterdir()
    return folder.name


def attempts(name):
    return [(a["status"], a["start_step"], a["end_step"]) for a in report(name)["attempts"]]


def crash_with_a_checkpoint(clock):
    saver = ModelCheckpoint("saved", filename="{step}", every_n_train_steps=10)
    with pytest.raises(Crash):
        trainer(unnamed(), saver, max_epochs=1, enable_checkpointing=True).fit(
            Crashing(clock.sleep, 1), loader(20)
        )
    clock.sleep(6)
    return "saved/step=10.ckpt"


def test_a_resume_in_mid_epoch_continues_the_checkpoints_run(clock):
    path, sink = crash_with_a_checkpoint(clock), Keeping()
    assert torch.load(path, weights_only=True)["callbacks"]["TelemetryCallback"]["run_name"] == only_run()
    disk = SlowDisk(None, lambda: clock.sleep(2))
    trainer(unnamed(sinks=[sink]), max_epochs=1, plugins=[disk]).fit(
        Model(clock.sleep, 1), loader(20), ckpt_path=path
    )
    assert spent(only_run()) == exactly(productive=20, lost_progress=3, downtime=6, checkpoint_restore=2)
    assert attempts(only_run()) == [("failed", 0, 13), ("completed", 10, 20)]
    assert sink.series("perf/step_time_seconds") == [(20, 1)]


def test_the_checkpoint_carries_the_totals_to_a_new_machine(clock):
    path, name = crash_with_a_checkpoint(clock), only_run()
    shutil.rmtree("telemetry")
    trainer(unnamed(), max_epochs=1).fit(Model(clock.sleep, 1), loader(20), ckpt_path=path)
    assert spent(name) == exactly(productive=20, downtime=9)


def test_another_name_starts_another_run(clock):
    path = crash_with_a_checkpoint(clock)
    trainer(TelemetryCallback(**quiet()), max_epochs=1).fit(Model(clock.sleep, 1), loader(20), ckpt_path=path)
    assert attempts("run") == [("completed", 10, 20)]


def test_an_exception_at_the_seventh_micro_batch_of_eight(clock):
    model = Crashing(clock.sleep, 1)
    model.at_batch = 30
    with pytest.raises(Crash):
        trainer(unnamed(), max_epochs=1, accumulate_grad_batches=8).fit(model, loader(40))
    assert attempts(only_run()) == [("failed", 0, 3)]
    assert spent(only_run()) == exactly(productive=24, lost_progress=6)


def test_an_emergency_checkpoint_comes_before_our_close_and_is_counted(clock):
    fitter = trainer(
        unnamed(), OnExceptionCheckpoint("saved"), max_epochs=1, enable_checkpointing=True,
        plugins=[SlowDisk(lambda: clock.sleep(5))],
    )  # fmt: skip
    with pytest.raises(Crash):
        fitter.fit(Crashing(clock.sleep, 1), loader(20))
    assert spent(only_run()) == exactly(productive=13, checkpoint_save=5)
    assert "on_exception" not in vars(fitter.strategy)


def test_a_learning_rate_search_is_no_attempt(clock):
    class Tunable(Model):
        lr = 0.1

    fitter, model = trainer(unnamed(), max_epochs=1), Tunable(clock.sleep, 1)
    Tuner(fitter).lr_find(model, loader(10), num_training=5, update_attr=False)
    fitter.fit(model, loader(10))
    assert [status for status, _, _ in attempts(only_run())] == ["completed"]
    assert spent(only_run())["productive"] == report(only_run())["steps"] - attempts(only_run())[0][1]


def test_fitting_on_is_one_run_with_no_disruption(clock):
    fitter, model = trainer(unnamed(), max_epochs=1), Model(clock.sleep, 1)
    fitter.fit(model, loader(5))
    clock.sleep(100)
    fitter.fit(model, loader(5))
    fitter.fit_loop.max_epochs = 2
    fitter.fit(model, loader(5))
    assert attempts(only_run()) == [("completed", 0, 5), ("completed", 5, 5), ("completed", 5, 10)]
    assert spent(only_run()) == exactly(productive=10)
    assert report(only_run())["disruption_cost_seconds"] == 0


def test_one_callback_for_two_trainers_makes_two_runs(clock):
    ours = unnamed()
    for _ in range(2):
        trainer(ours, max_epochs=1).fit(Model(clock.sleep, 1), loader(2))
    assert len(list(Path("telemetry").iterdir())) == 2


def test_calls_outside_a_fit_or_stage_start_no_run(clock):
    ours = unnamed()
    trainer(ours)
    with ours.phase("before"), ours.timers("t"):
        ours.record({"x": 1})
    assert not Path("telemetry").exists()


def test_early_stopping_is_completed(clock):
    class Flat(Model):
        def validation_step(self, batch, batch_idx):
            self.log("score", 1.0)

    trainer(unnamed(), EarlyStopping("score", patience=1), max_epochs=9).fit(
        Flat(clock.sleep, 1), loader(2), loader(1)
    )
    assert attempts(only_run()) == [("completed", 0, 4)]


def test_the_users_phases_and_timers_inside_a_fit(clock):
    ours = TelemetryCallback(**quiet())

    class Exporting(Model):
        def training_step(self, batch, batch_idx):
            with ours.timers("mine"):
                loss = super().training_step(batch, batch_idx)
            with ours.phase("export"):
                clock.sleep(2)
            return loss

    trainer(ours, max_epochs=1).fit(Exporting(clock.sleep, 1), loader(3))
    assert spent() == exactly(productive=3, custom_export=6)
    assert report()["timers"]["mine"]["max_seconds"] == 3


def test_the_callback_derives_from_the_package_in_use_and_imports_no_other():
    script = """
import sys, pytorch_lightning
from telemetry_callbacks.lightning import TelemetryCallback
assert issubclass(TelemetryCallback, pytorch_lightning.Callback) and "lightning" not in sys.modules
"""
    run_python("-c", script)


def test_the_older_package_name(clock):
    import pytorch_lightning

    from tests.support.lightning_jobs import TRAINER

    class Older(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch, batch_idx):
            clock.sleep(1)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    ours = TelemetryCallback(**quiet())
    pytorch_lightning.Trainer(callbacks=[ours], max_epochs=1, **TRAINER).fit(
        Older(), loader(3, clock.sleep, 0.5)
    )
    assert spent() == exactly(productive=3, data_loading=1.5)


def test_fabric_saves_and_resumes_one_run(clock):
    from lightning.fabric import Fabric

    from telemetry_callbacks import Telemetry

    for start, end in ((0, 4), (2, 5)):
        fabric, model = Fabric(accelerator="cpu"), torch.nn.Linear(4, 1)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
        with Telemetry(**quiet(run_name=None)) as telemetry:
            if start:
                fabric.load("saved.ckpt", {"telemetry": telemetry})
            batches = fabric.setup_dataloaders(loader(end - start, clock.sleep, 0.5))
            for step, (inputs, _) in enumerate(telemetry.track(batches), start):
                with telemetry.step(step):
                    clock.sleep(1)
                    fabric.backward(model(inputs).sum())
                    optimizer.step()
                if step == 1:
                    fabric.save("saved.ckpt", {"telemetry": telemetry})
    assert spent(os.path.basename(telemetry.run_dir)) == exactly(
        productive=5, lost_progress=2, data_loading=3.5
    )
