"""Costs that are planted in a real Trainer, and where they are booked."""

import shutil
import time
from collections import Counter

import pytest
import torch
import transformers
from pytest import approx

from telemetry_callbacks.transformers import TelemetryCallback
from tests.support.accounting import Keeping, assert_close, exactly, quiet, report, spent
from tests.support.loops import new_process
from tests.support.transformers_jobs import (
    ARGUMENTS,
    Calls,
    Rows,
    Stream,
    at_step,
    attempts,
    slow_to,
    tiny_model,
    trainer,
)

SAVING = {"save_strategy": "steps", "save_steps": 4}


def test_each_cost_under_accumulation_with_evaluation_and_rotated_saves(clock, monkeypatch):
    new_process(clock, 5)
    sink = Keeping()
    telemetry = TelemetryCallback(**quiet(sinks=[sink], log_every_n_steps=4))

    def export(state, control):
        with telemetry.phase("export"):
            clock.sleep(0.5)

    monkeypatch.setattr(*slow_to(transformers.Trainer, "save_model", lambda: clock.sleep(2)))
    monkeypatch.setattr(*slow_to(transformers.Trainer, "get_train_dataloader", lambda: clock.sleep(3)))
    monkeypatch.setattr(*slow_to(shutil, "rmtree", lambda: clock.sleep(0.25)))
    trainer(
        telemetry,
        Calls(on_step_end=lambda *_: clock.sleep(0.01), on_epoch_end=export),
        model=tiny_model(lambda: clock.sleep(0.1), lambda: clock.sleep(0.3)),
        data=Rows(36, lambda: clock.sleep(0.02)),
        evaluation=Rows(6, lambda: clock.sleep(0.05)),
        gradient_accumulation_steps=3,
        num_train_epochs=2,
        eval_strategy="steps",
        eval_steps=6,
        save_total_limit=1,
        **SAVING,
    ).train()
    assert spent() == exactly(
        startup=5,
        training_preparation=3,
        productive=36 * 0.1,
        data_loading=72 * 0.02,
        evaluation=2 * (3 * 0.3 + 6 * 0.05),
        checkpoint_save=3 * 2 + 2 * 0.25,
        custom_export=1,
        other=12 * 0.01,
    )
    figures = report()
    assert (attempts(figures), figures["checkpoints"]["saves"]) == ([("completed", 0, 12)], 3)
    assert sink.series("perf/total_samples") == [(4, 24), (8, 48), (12, 72)]
    validation = figures["input"]["validation"]
    assert (validation["blocked_total_seconds"], validation["compute_avg_seconds"]) == approx((0.6, 0.3))


def test_forward_backward_and_optimizer_are_timed_apart(clock, monkeypatch):
    model = tiny_model(lambda: clock.sleep(0.1))
    model.transformer.ln_f.weight.register_hook(lambda gradient: clock.sleep(0.2))
    monkeypatch.setattr(*slow_to(torch.nn.Module, "zero_grad", lambda: clock.sleep(0.05)))
    trainer(TelemetryCallback(**quiet()), model=model, max_steps=5, gradient_accumulation_steps=2).train()
    timers = {name: timer["max_seconds"] for name, timer in report()["timers"].items()}
    assert [timers[f"train/{part}"] for part in ("forward", "backward", "optimizer")] == approx([1, 2, 0.25])


def test_evaluation_with_generation_and_its_metrics(clock):
    config = transformers.T5Config(
        vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model, passes, sink = transformers.T5ForConditionalGeneration(config), Counter(), Keeping()

    def forward(module, _):
        passes[module.training] += 1
        clock.sleep(0.1 if module.training else 1)

    model.register_forward_pre_hook(forward)
    more = {"predict_with_generate": True, "generation_max_length": 4, "eval_on_start": True}
    transformers.Seq2SeqTrainer(
        model=model,
        args=transformers.Seq2SeqTrainingArguments(**ARGUMENTS, **more, eval_strategy="epoch", max_steps=5),
        train_dataset=Rows(10),
        eval_dataset=Rows(4),
        compute_metrics=lambda _: clock.sleep(7) or {"bleu": 0.5},
        callbacks=[TelemetryCallback(**quiet(sinks=[sink]))],
    ).train()
    assert passes[False] > 4  # more than one for each batch, so it did generate
    assert spent() == exactly(productive=0.5, evaluation=passes[False] + 2 * 7)
    assert sink.series("eval_bleu") == [(0, 0.5), (5, 0.5)]


def test_loading_the_best_model_is_a_restore(clock, monkeypatch):
    monkeypatch.setattr(*slow_to(torch.nn.Module, "load_state_dict", lambda: clock.sleep(4)))
    best = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    trainer(TelemetryCallback(**quiet()), evaluation=Rows(2), max_steps=4, **best, **SAVING).train()
    assert spent() == exactly(checkpoint_restore=4)


@pytest.mark.parametrize("skips", [True, False])
def test_a_resume_books_its_restore_its_lost_steps_and_its_replay_of_a_stream(clock, monkeypatch, skips):
    def job(*callbacks):
        new_process(clock)
        return trainer(
            TelemetryCallback(**quiet()),
            *callbacks,
            model=tiny_model(lambda: clock.sleep(5)),
            data=Stream(lambda: clock.sleep(1) if callbacks == () else None),
            max_steps=12,
            gradient_accumulation_steps=2,
            ignore_data_skip=not skips,
            **SAVING,
        )

    with pytest.raises(ZeroDivisionError):
        job(at_step(10, lambda: 1 / 0)).train()
    clock.sleep(60)
    monkeypatch.setattr(*slow_to(torch.nn.Module, "load_state_dict", lambda: clock.sleep(3)))
    monkeypatch.setattr(*slow_to(torch.optim.Optimizer, "load_state_dict", lambda: clock.sleep(0.5)))
    job().train(resume_from_checkpoint=True)
    seconds, figures = spent(), report()
    assert attempts(figures) == [("failed", 0, 10), ("completed", 8, 12)]
    # Accelerate reads one batch ahead, and loads the optimizer's state once more as it wraps it.
    assert seconds.pop("data_loading") == approx(32 * skips + 16 + 2)
    assert seconds.pop("training_preparation", 0) in (0, 0.5)
    assert seconds == exactly(productive=120, lost_progress=20, downtime=60, checkpoint_restore=3.5)
    about_input = [finding for finding in figures["findings"] if finding["category"] == "data_loading"]
    assert (
        any("16 batches" in f["evidence"] and "ignore_data_skip" in f["advice"] for f in about_input) == skips
    )


def test_real_sleeps(monkeypatch):
    slept = Counter()

    def sleeping(category, seconds):
        def sleep():
            began = time.perf_counter()
            time.sleep(seconds)
            slept[category] += time.perf_counter() - began

        return sleep

    # The real work is measured too: the same job with no sleeps, once warm.
    def job(name, scale):
        with monkeypatch.context() as patch:
            patch.setattr(
                *slow_to(transformers.Trainer, "save_model", sleeping("checkpoint_save", 0.3 * scale))
            )
            trainer(
                TelemetryCallback(**quiet(run_name=name)),
                model=tiny_model(sleeping("productive", 0.04 * scale), sleeping("evaluation", 0.15 * scale)),
                data=Rows(48, sleeping("data_loading", 0.015 * scale)),
                evaluation=Rows(4),
                gradient_accumulation_steps=2,
                num_train_epochs=1,
                eval_strategy="steps",
                eval_steps=6,
                **SAVING,
            ).train()
        return report(name)

    job("warm", 0)
    work = job("bare", 0)["seconds"]
    slept.clear()
    figures = job("run", 1)
    figures["seconds"]["productive"] += figures["seconds"].get("compilation", 0)
    for category, truth in slept.items():
        assert figures["seconds"][category] >= truth
        assert_close(figures, {category: truth + work[category]}, slack=0.1 + work[category])
    assert "dataloader_num_workers" in str(figures["findings"])
