"""Training is the same with the callback, and however it ends, the attempt does too."""

import copy
import gc
import json
import pickle
import weakref
from pathlib import Path

import accelerate
import pytest
import torch
import transformers

from telemetry_callbacks._training.amounts import AmountCounter
from telemetry_callbacks._training.inputs import InputTimes
from telemetry_callbacks.transformers import TelemetryCallback, _fit, _steps
from tests.support.accounting import quiet, report
from tests.support.readback import wandb_history, wandb_records
from tests.support.transformers_jobs import Calls, Rows, at_step, attempts, tiny_model, trainer

SAVING = {"save_strategy": "steps", "save_steps": 4, "max_steps": 10}
EVALUATING = {"evaluation": Rows(4), "eval_strategy": "steps", "eval_steps": 3}


def unnamed(**options):
    return TelemetryCallback(**quiet(run_name=None, **options))


def only_report():
    (folder,) = Path("telemetry").iterdir()
    return report(folder.name)


def weights(job):
    return [parameter.detach().numpy().tobytes() for parameter in job.model.parameters()]


def methods(kind):
    return {name: value for name, value in vars(kind).items() if hasattr(value, "__get__")}


def patched(job):
    return {
        name
        for owner in (job, job.callback_handler, job.accelerator)
        for name in vars(owner)
        if callable(getattr(type(owner), name, None)) and name != "__getstate__"
    }


def fail(error=ValueError):
    raise error("planted")


def test_weights_are_bit_identical_and_no_class_is_patched():
    kinds = (transformers.Trainer, transformers.trainer_callback.CallbackHandler, accelerate.Accelerator)
    kinds += (torch.utils.data.DataLoader, torch.nn.Module, torch.Tensor, transformers.GPT2LMHeadModel)
    results, classes = [], []
    spy = at_step(2, lambda: classes.append([methods(kind) for kind in kinds]))
    for callbacks in ([], [unnamed(log_every_n_steps=2)], [unnamed(flops_per_batch="auto")]):
        job = trainer(*callbacks, spy, gradient_accumulation_steps=2, **SAVING, **EVALUATING)
        results.append((job.train().training_loss, weights(job)))
        assert patched(job) == (
            {"_load_from_checkpoint", "_inner_training_loop", "evaluation_loop"} if callbacks else set()
        )
    assert results[0] == results[1] == results[2]
    assert classes[0] == classes[1] == classes[2]


@pytest.mark.parametrize("restores_callbacks", [False, True])
@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_checkpoints_pass_between_jobs_with_and_without_us(first, second, restores_callbacks):
    whole = trainer(max_steps=10)
    whole.train()
    options = {**SAVING, "restore_callback_states_from_checkpoint": restores_callbacks}
    with pytest.raises(ValueError, match="planted"):
        trainer(*[unnamed()] * first, at_step(6, fail), **options).train()
    job = trainer(*[unnamed()] * second, **options)
    job.train(resume_from_checkpoint=True)
    assert weights(job) == weights(whole)
    assert attempts(only_report()) == [("failed", 0, 6)] * first + [("completed", 4, 10)] * second
    state = json.loads(Path("out/checkpoint-8/trainer_state.json").read_text())
    assert state["stateful_callbacks"]["telemetry_callbacks"]["run_name"] == only_report()["run_name"]


@pytest.mark.parametrize("added_later", [False, True])
@pytest.mark.parametrize(
    ("place", "error"),
    [("forward", ValueError), ("loader", KeyboardInterrupt), ("evaluation", ValueError), ("save", OSError)],
)
def test_an_error_anywhere_ends_the_attempt_and_the_trainer_can_go_again(place, error, added_later):
    if added_later and not hasattr(transformers.Trainer, "_run_epoch"):
        pytest.skip("this version has nothing to wrap, so the error is noticed a moment later")
    armed, once = [], [True]

    def at(name):
        return lambda *_: name == place and armed and armed.pop() and fail(error)

    telemetry = TelemetryCallback(**quiet())
    job = trainer(
        *[telemetry] * (not added_later),
        Calls(
            on_save=at("save"),
            on_step_end=lambda state, _: state.global_step == 2 and once and armed.append(once.pop()),
        ),
        model=tiny_model(at("forward"), at("evaluation")),
        data=Rows(40, at("loader")),
        **SAVING,
        **EVALUATING,
    )
    if added_later:
        job.add_callback(telemetry)

    with pytest.raises(error, match="planted"):
        job.train()
    attempt = report()["attempts"][0]
    expected = ("interrupted", None) if error is KeyboardInterrupt else ("failed", error.__name__)
    assert (attempt["status"], attempt["error"]) == expected
    job.train()
    assert attempts(report())[-1] == ("completed", 0, 10)


@pytest.mark.parametrize("from_pass", [0, 3])
def test_auto_find_batch_size(from_pass):
    model, sizes = tiny_model(), []

    def allocate(module, args, kwargs):
        sizes.append(len(kwargs["input_ids"]))
        if sizes[-1] > 2 and len(sizes) > from_pass:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.register_forward_pre_hook(allocate, with_kwargs=True)
    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 4, "num_train_epochs": 1}
    trainer(unnamed(), model=model, **options).train()
    figures = only_report()
    assert attempts(figures) == [("failed", 0, 3)] * bool(from_pass) + [("completed", 0, 20)]
    assert (figures["settings"]["batch_size"], figures["progress"]["total_steps"]) == (2, 20)
    if from_pass:
        assert figures["attempts"][0]["cause"]["kind"] == "out_of_memory"
    else:
        assert figures["throughput"]["samples"] == 40


def test_a_batch_that_never_fits_fails_the_attempt():
    def allocate():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(RuntimeError, match="No executable batch size"):
        trainer(unnamed(), model=tiny_model(allocate), auto_find_batch_size=True).train()
    assert [attempt["cause"]["kind"] for attempt in only_report()["attempts"]] == ["out_of_memory"]


def test_early_stopping_completes_and_evaluation_alone_is_no_attempt():
    job = trainer(
        unnamed(),
        Calls(on_evaluate=lambda state, control: setattr(control, "should_training_stop", True)),
        **EVALUATING,
    )
    job.evaluate()
    assert only_report()["stage"] == "validate"
    job.train()
    job.predict(Rows(2))
    assert attempts(only_report()) == [("completed", 0, 3)]


def test_a_disabled_a_removed_and_a_second_callback_do_nothing():
    job = trainer(unnamed(enabled=False), max_steps=1)
    job.train()
    assert not patched(job)
    job = trainer(unnamed(), max_steps=1)
    job.remove_callback(TelemetryCallback)
    job.train()
    assert not Path("telemetry").exists()
    trainer(unnamed(), unnamed(), max_steps=2).train()
    assert attempts(only_report()) == [("completed", 0, 2)]


def test_a_dropped_trainer_is_freed_as_soon_as_without_us():
    def is_freed(*callbacks):
        gc.collect()
        gc.disable()
        try:
            job = trainer(*callbacks, max_steps=2)
            job.train()
            dropped = weakref.ref(job)
            del job
            return dropped() is None
        finally:
            gc.enable()

    telemetry = unnamed()
    assert is_freed(telemetry) == is_freed()


def test_the_model_and_the_callback_can_be_copied_mid_fit():
    telemetry, copies = TelemetryCallback(**quiet()), []
    model = transformers.GPT2LMHeadModel(tiny_model().config)
    spy = at_step(1, lambda: copies.extend([copy.deepcopy(model), pickle.loads(pickle.dumps(telemetry))]))
    trainer(telemetry, spy, model=model, max_steps=2).train()
    trainer(copies[1], model=copies[0], max_steps=3).train()
    assert attempts(report())[-1] == ("completed", 0, 3)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (AmountCounter, "of"),
        (InputTimes, "start_fetch"),
        (InputTimes, "end_evaluation_batch"),
        (_fit, "describe_job"),
        (_steps, "formula_for"),
        (_steps.TrainerSteps, "_measure_parameters"),
        (TelemetryCallback, "state_dict"),
    ],
)
def test_a_fault_of_ours_does_not_reach_training(monkeypatch, owner, name):
    monkeypatch.delenv("TELEMETRY_CALLBACKS_STRICT")
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    assert trainer(unnamed(), **SAVING, **EVALUATING).train().global_step == 10
    assert only_report()["status"] == "completed" and "ZeroDivisionError" in str(only_report()["notes"])


def test_every_method_that_we_wrap_is_there():
    trainer(unnamed(), max_steps=1).train()
    assert "differs" not in str(only_report()["notes"])


@pytest.mark.parametrize("comes_after_us", [False, True])
def test_wandb_shares_the_trainers_run_and_leaves_its_rows_alone(tmp_path, monkeypatch, comes_after_us):
    import wandb

    def rows_of(folder, *callbacks):
        (tmp_path / folder).mkdir()
        for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
            monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / folder))
        wandb.teardown()
        theirs = [transformers.integrations.WandbCallback()] * comes_after_us
        options = {"logging_strategy": "steps", "logging_steps": 3, "max_steps": 12}
        trainer(*callbacks, *theirs, report_to="none" if theirs else "wandb", **options).train()
        wandb.finish()
        wandb.teardown()
        assert sum(record.HasField("exit") for record in wandb_records(folder)) == 1
        return wandb_history(folder)

    def trainers(rows):
        return [(r["_step"], r["train/global_step"], r.get("train/loss")) for r in rows if "train/epoch" in r]

    with_us = rows_of("with", unnamed(sinks=None, log_every_n_steps=12))
    if not comes_after_us:
        assert trainers(with_us) == trainers(rows_of("without"))
    assert [step for _, step, _ in trainers(with_us)] == [3, 6, 9, 12, 12]
    assert [row["perf/total_samples"] for row in with_us if "perf/total_samples" in row] == [24]
