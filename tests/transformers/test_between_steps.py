"""What the Trainer's own loop does between and beside steps, on the scripted clock."""

import shutil

import pytest
import torch
import transformers

from telemetry_callbacks.transformers import TelemetryCallback
from tests.support.accounting import exactly, quiet, report, spent
from tests.support.transformers_jobs import Calls, Rows, at_step, slow_to, tiny_model, trainer

SAVING = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}


@pytest.fixture
def model(clock):
    return tiny_model(lambda: clock.sleep(0.1))


def test_what_callbacks_do_with_a_checkpoint_is_part_of_the_save(clock, model):
    uploading = Calls(on_save=lambda state, control: clock.sleep(1))
    trainer(TelemetryCallback(**quiet()), uploading, model=model, **SAVING).train()
    assert spent() == exactly(productive=0.4, checkpoint_save=2)
    assert (report()["checkpoints"]["saves"], report()["checkpoints"]["save_seconds"]) == (2, 1)


def test_a_callbacks_own_save_is_a_save(clock, model, monkeypatch):
    monkeypatch.setattr(*slow_to(transformers.Trainer, "_save", lambda: clock.sleep(3)))
    job = trainer(
        TelemetryCallback(**quiet()), at_step(2, lambda: job.save_model()), model=model, max_steps=4
    )
    job.train()
    assert spent() == exactly(productive=0.4, checkpoint_save=3)
    assert report()["checkpoints"]["last_step"] == 2


def test_a_dataset_that_prepares_each_epoch_is_input_wait(clock, model):
    class Curriculum(Rows):
        def set_epoch(self, epoch):
            calls.append(clock.sleep(2))

    calls = []
    trainer(TelemetryCallback(**quiet()), model=model, data=Curriculum(8), num_train_epochs=3).train()
    assert spent() == exactly(productive=1.2, data_loading=2 * len(calls))


def test_the_wait_for_the_last_push_to_the_hub(clock, model):
    class Push:
        def is_done(self):
            return False

        def wait_until_done(self):
            clock.sleep(7)

    job = trainer(TelemetryCallback(**quiet()), model=model, **SAVING)
    job.push_in_progress = Push()
    job.train()
    assert (spent(), report()["status"]) == (exactly(productive=0.4, checkpoint_save=7), "completed")


def test_deleting_checkpoints_and_loading_the_best_one(clock, model, monkeypatch):
    deleted = []
    monkeypatch.setattr(*slow_to(transformers.Trainer, "save_model", lambda: clock.sleep(2)))
    monkeypatch.setattr(*slow_to(shutil, "rmtree", lambda: (deleted.append(1), clock.sleep(1))))
    monkeypatch.setattr(*slow_to(transformers.Trainer, "_load_best_model", lambda: clock.sleep(3)))
    best = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}
    job = trainer(
        TelemetryCallback(**quiet()), model=model, evaluation=Rows(2), eval_strategy="steps", eval_steps=2,
        save_total_limit=1, **best, **SAVING,
    )  # fmt: skip
    job.compute_metrics = lambda _: {"step": job.state.global_step}  # the first is best, so the last goes
    job.train()
    assert deleted
    assert spent() == exactly(productive=0.4, checkpoint_save=4 + len(deleted), checkpoint_restore=3)
    assert report()["checkpoints"]["saves"] == 2


def test_a_restore_by_deepspeed(clock, model, monkeypatch):
    """DeepSpeed is not installed, so its function is called where the Trainer would call it."""

    class Restoring(transformers.Trainer):
        def create_scheduler(self, *args, **kwargs):
            transformers.trainer.deepspeed_load_checkpoint(self.model, "out")
            return super().create_scheduler(*args, **kwargs)

    assert "deepspeed_load_checkpoint" in vars(transformers.trainer)
    monkeypatch.setattr(transformers.trainer, "deepspeed_load_checkpoint", load := lambda *_: clock.sleep(5))
    trainer(TelemetryCallback(**quiet()), model=model, kind=Restoring, max_steps=4).train()
    assert spent() == exactly(productive=0.4, checkpoint_restore=5)
    assert transformers.trainer.deepspeed_load_checkpoint is load


@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_search_for_a_batch_size_is_tuning(clock, monkeypatch, accumulation):
    def step():
        if job._train_batch_size > 6:
            clock.sleep(3)
            tried.append(1)
            if len(tried) % accumulation == 0:  # so the batches before it have gone through
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        else:
            clock.sleep(0.1)

    made, tried = [], []
    monkeypatch.setattr(
        *slow_to(transformers.Trainer, "get_train_dataloader", lambda: (made.append(1), clock.sleep(2)))
    )
    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 8, "max_steps": 4}
    options |= {"gradient_accumulation_steps": accumulation, "data": Rows(200)}
    job = trainer(TelemetryCallback(**quiet()), model=tiny_model(step), **options)
    job.train()
    assert len(made) > 1
    assert spent() == exactly(
        productive=0.4 * accumulation, training_preparation=2 * len(made) + 3 * len(tried)
    )
    tuning = 2 * (len(made) - 1) + 3 * len(tried)
    assert any(f"{tuning:.1f} s was tuning, by auto_find_batch_size" in note for note in report()["notes"])
    assert report()["throughput"]["samples"] == 4 * accumulation * job._train_batch_size


@pytest.mark.parametrize("as_class", [False, True])
def test_a_callback_that_is_added_later_misses_nothing(clock, monkeypatch, as_class):
    def added(name):
        monkeypatch.setenv("TELEMETRY_RUN_NAME", name)
        model = tiny_model(lambda: clock.sleep(0.1), lambda: clock.sleep(2))
        job = trainer(model=model, evaluation=Rows(4), max_steps=6)
        job.add_callback(TelemetryCallback if as_class else TelemetryCallback(**quiet(run_name=name)))
        return job

    added("judged").evaluate()
    assert (report("judged")["stage"], spent("judged")) == ("validate", exactly(productive=4))
    trainer(max_steps=2, save_strategy="steps", save_steps=2).train()
    monkeypatch.setattr(*slow_to(torch.nn.Module, "load_state_dict", lambda: clock.sleep(3)))
    added("resumed").train(resume_from_checkpoint=True)
    assert spent("resumed") == exactly(productive=0.4, checkpoint_restore=3)
