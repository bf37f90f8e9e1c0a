"""What must hold around a notice in Hugging Face's Trainer."""

import json
import os
import signal
from pathlib import Path

import torch._dynamo  # noqa: F401
import transformers
import transformers.models.gpt2.modeling_gpt2
import transformers.trainer

from tests.support.accounting import report
from tests.training.preemption import jobs, soak
from tests.training.preemption.jobs import FOLDER, notice_at
from tests.training.preemption.running import ends, logs, outcome, saved, start, unbroken
from tests.training.preemption.transformers_job import fit

FOR_EVER = 600


def stops_and_resumes(at, step, steps=12, **arguments):
    """With dropout, so that the random numbers count too."""
    ends(start(fit, 1, steps, at=at, dropout=0.1, **arguments), 143)
    assert jobs.latest("checkpoint-*").name == f"checkpoint-{step}" and report()["status"] == "preempted"
    ends(start(fit, 1, steps, at=jobs.nothing, dropout=0.1, **arguments), 0)
    assert outcome() == (expected := unbroken(fit, 1, steps, dropout=0.1, **arguments)), (outcome(), expected)
    assert "has changed" not in str(report()["notes"])  # every private name was found
    assert all(name.startswith("checkpoint-") for name in saved()), saved()


def best_step():
    state = json.loads((jobs.latest("checkpoint-*") / "trainer_state.json").read_text())
    assert Path(state["best_model_checkpoint"]).is_dir() and "telemetry_callbacks_owed" not in str(state)
    return int(state["best_model_checkpoint"].rpartition("-")[2])


def case_the_evaluation_that_was_due_can_give_the_best_model():
    # Only the evaluation of step 8 is better than that of step 4.
    def judge(self, args, state, control, metrics, **_):
        metrics["eval_loss"] = {4: 2.0, 8: 1.0}.get(state.global_step, 3.0)

    judging = type("Judging", (transformers.TrainerCallback,), {"on_evaluate": judge})
    stops_and_resumes(notice_at(7), 8, eval_steps=4, save_steps=4, callbacks=[judging])
    assert best_step() == 8


def case_one_endless_evaluation_batch_is_left():
    stops_and_resumes(notice_at(5, "validation", then_sleep=FOR_EVER), 5)


def case_an_epochs_evaluation_and_save_follow_the_resume():
    stops_and_resumes(notice_at(20, "validation"), 20, 24, eval_strategy="epoch", save_strategy="epoch")


def case_an_epoch_ends_after_the_evaluation_of_its_last_step():
    ends(start(fit, 1, 24, at=notice_at(19), dropout=0.1), 143)
    stops_and_resumes(notice_at(20, "save"), 20, 24)


def case_an_evaluation_is_not_repeated_once_the_resume_has_made_it():
    ends(start(fit, 1, 12, at=notice_at(4), dropout=0.1), 143)
    stops_and_resumes(notice_at(5, "input", then_sleep=FOR_EVER), 5)


def case_a_resume_at_the_last_step_takes_no_more():
    stops_and_resumes(notice_at(10, "validation"), 10, 10)


def case_an_endless_wait_for_input_is_left():
    stops_and_resumes(notice_at(7, "input", then_sleep=FOR_EVER), 7)


def case_a_notice_before_the_first_step_is_heard():
    stops_and_resumes(notice_at(0, "setup"), 0)


def case_a_notice_in_the_trainers_own_save_needs_no_other():
    ends(start(fit, 1, 500, at=notice_at(10, "save")), 143)
    assert saved() == ["checkpoint-10"] and report()["checkpoints"]["saves"] == 1 and best_step() == 10


def case_the_trainers_own_jit_checkpoint_yields():
    ends(start(fit, 1, 500, at=notice_at(3), enable_jit_checkpoint=True, output_dir="out"), 143)
    assert [path.name for path in Path().glob("*/checkpoint-*")] == ["checkpoint-4"]
    assert (FOLDER / "checkpoint-4" / "optimizer.pt").exists() and report()["status"] == "preempted"


def case_a_resume_passes_over_a_save_that_could_not_rename_and_was_killed():
    def job(at, dies=False):
        def refuse(*_):
            raise PermissionError(1, "Operation not permitted")

        os.rename = Path.rename = refuse
        if dies:
            transformers.Trainer._save_rng_state = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        fit(12, at=at)

    ends(start(job, 1, notice_at(2)), 143)
    ends(start(job, 1, notice_at(6), dies=True), -9)
    assert saved() == ["checkpoint-3", "checkpoint-7", "checkpoint-7.started"]
    ends(start(job, 1, jobs.nothing), 0)
    assert "resumes from checkpoint-3" in logs() and outcome()[0] == unbroken(fit, 1, 12)[0]


def case_the_soak_in_short():
    soak.sample(soak.Run("transformers", "accelerate", None))
