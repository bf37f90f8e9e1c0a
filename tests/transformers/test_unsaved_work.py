"""The last whole save is the step of the Trainer's own last checkpoint."""

import pytest
import transformers

from telemetry_callbacks.transformers import TelemetryCallback
from tests.support.accounting import quiet, report
from tests.support.loops import Crash
from tests.support.transformers_jobs import at_step, slow_to, tiny_model, trainer


@pytest.mark.parametrize(
    ("saving", "saved"), [({"save_strategy": "steps", "save_steps": 7}, 7), ({"save_strategy": "epoch"}, 10)]
)
def test_a_fit_that_fails_at_step_13(clock, monkeypatch, saving, saved):
    def crash():
        raise Crash

    monkeypatch.setattr(*slow_to(transformers.Trainer, "save_model", lambda: clock.sleep(0.5)))
    callbacks = TelemetryCallback(**quiet()), at_step(13, crash, "on_step_begin")
    model = tiny_model(lambda: clock.sleep(0.5))
    with pytest.raises(Crash):
        trainer(*callbacks, model=model, max_steps=30, gradient_accumulation_steps=2, **saving).train()
    figures = report()
    assert transformers.trainer_utils.get_last_checkpoint("out").endswith(f"checkpoint-{saved}")
    assert (figures["checkpoints"]["last_step"], figures["progress"]["remaining_steps"]) == (
        saved,
        30 - saved,
    )
    worth = {finding["category"]: finding["seconds"] for finding in figures["findings"]}
    assert worth["unsaved_work"] == pytest.approx(13 - saved)


@pytest.mark.parametrize("exports", [False, True])
def test_the_advice_to_resume_owns_up_to_a_save_of_weights_alone(clock, monkeypatch, exports):
    def crash():
        raise Crash

    monkeypatch.setattr(*slow_to(transformers.Trainer, "save_model", lambda: clock.sleep(0.5)))
    exporting = at_step(9, lambda: exports and job.save_model("export"))
    callbacks = TelemetryCallback(**quiet()), exporting, at_step(13, crash, "on_step_begin")
    model = tiny_model(lambda: clock.sleep(0.5))
    job = trainer(*callbacks, model=model, max_steps=30, save_strategy="steps", save_steps=7)
    with pytest.raises(Crash):
        job.train()
    [finding] = [each for each in report()["findings"] if each["category"] == "unsaved_work"]
    assert ("only the weights" in finding["evidence"]) is exports
