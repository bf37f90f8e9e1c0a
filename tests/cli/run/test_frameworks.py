"""Lightning and Hugging Face get their callback. Keras is in `test_real_jobs.py`."""

import json
import pickletools
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
import transformers.trainer  # noqa: F401  # the package loads it lazily, which would be after `under_run`
from lightning.pytorch.callbacks import ModelCheckpoint

from telemetry_callbacks import Telemetry
from telemetry_callbacks import lightning as for_lightning
from telemetry_callbacks import transformers as for_transformers
from tests.support import lightning_jobs, transformers_jobs
from tests.support.accounting import exactly, report, spent
from tests.support.lightning_jobs import Model, loader
from tests.support.transformers_jobs import attempts


def runs():
    return sorted(path.name for path in Path("telemetry").iterdir())


def saving_trainer(*, steps, **options):
    saver = ModelCheckpoint("saved", "last", every_n_train_steps=4, enable_version_counter=False)
    return lightning_jobs.trainer(saver, max_steps=steps, enable_checkpointing=True, **options)


def test_lightning_is_measured_and_a_resume_joins_its_run(under_run, clock, monkeypatch):
    monkeypatch.delenv("TELEMETRY_SET_RUN_NAME")
    trainer = saving_trainer(steps=6, plugins=[lightning_jobs.SlowDisk(lambda: clock.sleep(5))])
    trainer.fit(Model(clock.sleep, step=2), loader(20, clock.sleep, 1))
    (name,) = runs()
    assert spent(name) == exactly(productive=12, data_loading=6, checkpoint_save=5)
    assert report(name)["checkpoints"]["last_step"] == 4
    assert not any(isinstance(callback, Telemetry) for callback in trainer.callbacks)
    saving_trainer(steps=8).fit(Model(), loader(20), ckpt_path="saved/last.ckpt")
    assert runs() == [name] and attempts(report(name)) == [("completed", 0, 6), ("completed", 4, 8)]


def test_a_lightning_checkpoint_needs_neither_run_nor_the_package(under_run):
    saving_trainer(steps=4).fit(Model(), loader(20))
    under_run.patches.undo()
    with zipfile.ZipFile("saved/last.ckpt") as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    classes = [name for operation, name, _ in pickletools.genops(pickled) if operation.name == "GLOBAL"]
    assert classes and not any("telemetry" in name for name in classes)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*add the following callbacks")
        (trainer := saving_trainer(steps=6)).fit(Model(), loader(20), ckpt_path="saved/last.ckpt")
    assert trainer.global_step == 6 and len(report()["attempts"]) == 1


@pytest.mark.parametrize("from_the_module", [False, True])
def test_the_scripts_lightning_callback_is_the_only_one(under_run, caplog, from_the_module):
    ours, model = for_lightning.TelemetryCallback(run_name="mine"), Model()
    if from_the_module:
        model.configure_callbacks = lambda: [ours]
    lightning_jobs.trainer(*[ours] * (not from_the_module), max_steps=3).fit(model, loader(5))
    assert runs() == ["mine"] and attempts(report("mine")) == [("completed", 0, 3)]
    assert "already has" not in caplog.text


def test_a_script_that_has_switched_its_callback_off_is_not_measured(under_run):
    lightning_jobs.trainer(for_lightning.TelemetryCallback(enabled=False), max_steps=3).fit(
        Model(), loader(5)
    )
    assert not Path("telemetry").exists()


def test_a_plain_loop_before_a_fit_is_a_run_of_its_own(under_run, monkeypatch):
    monkeypatch.delenv("TELEMETRY_SET_RUN_NAME")
    model = Model()
    optimizer = model.configure_optimizers()
    for batch in loader(2):
        model.loss(batch).backward()
        optimizer.step()
    lightning_jobs.trainer(max_steps=3).fit(model, loader(5))
    with torch.no_grad():
        list(loader(2))
    assert sorted(attempts(report(name)) for name in runs()) == [[("completed", 0, 2)], [("completed", 0, 3)]]


def test_hugging_face_is_measured_and_its_checkpoint_loads_without_run(under_run, monkeypatch):
    monkeypatch.delenv("TELEMETRY_SET_RUN_NAME")
    saving = {"save_strategy": "steps", "save_steps": 4}
    (trainer := transformers_jobs.trainer(max_steps=6, **saving)).train()
    assert not any(isinstance(callback, Telemetry) for callback in trainer.callback_handler.callbacks)
    transformers_jobs.trainer(max_steps=8, **saving).train(resume_from_checkpoint="out/checkpoint-4")
    (name,) = runs()
    assert attempts(report(name)) == [("completed", 0, 6), ("completed", 4, 8)]
    assert report(name)["seconds"]["checkpoint_restore"] > 0
    assert name in json.dumps(json.loads(Path("out/checkpoint-8/trainer_state.json").read_text()))
    under_run.patches.undo()
    bare = transformers_jobs.trainer(max_steps=9, restore_callback_states_from_checkpoint=True)
    assert bare.train(resume_from_checkpoint="out/checkpoint-8").global_step == 9
    assert len(report(name)["attempts"]) == 2


def test_stages_are_measured_beside_a_fit_and_start_no_run_in_hugging_face(under_run):
    trainer = transformers_jobs.trainer(max_steps=2, evaluation=transformers_jobs.Rows(6))
    trainer.predict(transformers_jobs.Rows(4))
    assert not Path("telemetry").exists()
    trainer.train()
    trainer.evaluate()
    assert [(stage["stage"], stage["samples"]) for stage in report()["stages"]] == [("validate", 6)]


def test_lightnings_stages_are_measured(under_run):
    trainer, model = lightning_jobs.trainer(max_steps=2), Model()
    trainer.fit(model, loader(5))
    trainer.validate(model, loader(3), verbose=False)
    assert [(stage["stage"], stage["samples"]) for stage in report()["stages"]] == [("validate", 6)]


def test_the_scripts_hugging_face_callback_is_the_only_one(under_run):
    transformers_jobs.trainer(for_transformers.TelemetryCallback(run_name="mine"), max_steps=2).train()
    assert runs() == ["mine"]
