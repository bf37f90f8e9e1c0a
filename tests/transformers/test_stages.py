"""`evaluate` and `predict` outside a fit."""

import copy

import numpy as np
import pytest

from telemetry_callbacks.transformers import TelemetryCallback
from tests.support.accounting import exactly, quiet, report, spent
from tests.support.transformers_jobs import Rows, nothing, tiny_model, trainer


def planted(clock, *callbacks, **arguments):
    model = tiny_model(lambda: clock.sleep(0.5), lambda: clock.sleep(0.1))
    return trainer(*callbacks, model=model, evaluation=Rows(21, lambda: clock.sleep(0.01)), **arguments)


@pytest.mark.parametrize(("method", "stage"), [("evaluate", "validate"), ("predict", "predict")])
@pytest.mark.parametrize("each_batch", [False, True])
def test_alone_a_stage_is_a_run(clock, method, stage, each_batch):
    job = planted(clock, TelemetryCallback(**quiet()))
    job.args.batch_eval_metrics = each_batch
    job.compute_metrics = lambda *_, **__: clock.sleep(0.25) or {"score": 1.0}
    getattr(job, method)(job.eval_dataset)
    figures = report()
    assert (figures["stage"], figures["steps"], figures["progress"]["total_steps"]) == (stage, 11, 11)
    metrics = 0.25 * (11 if each_batch else 1)
    assert spent() == exactly(productive=1.1, data_loading=0.21, custom_compute_metrics=metrics)
    tokens = sum(8 - index % 4 for index in range(21))
    assert (figures["throughput"]["samples"], figures["throughput"]["tokens"]) == (21, tokens)


def test_stages_beside_a_fit_are_listed_and_those_inside_it_are_not(clock):
    job = planted(clock, TelemetryCallback(**quiet()), max_steps=4, eval_strategy="steps", eval_steps=2)
    job.evaluate({"a": Rows(4), "b": Rows(6)})
    job.train()
    job.predict(Rows(3))
    figures = report()
    assert spent() == exactly(productive=2, evaluation=2 * 1.31)
    assert (figures["steps"], len(figures["attempts"])) == (4, 1)
    assert [(s["stage"], s["seconds"]["productive"], s["samples"]) for s in figures["stages"]] == [
        ("validate", 0.2, 4),
        ("validate", 0.3, 6),
        ("predict", 0.2, 3),
    ]


def test_predictions_errors_and_copies_are_those_without_the_callback():
    job = trainer(TelemetryCallback(**quiet()))
    assert np.array_equal(job.predict(Rows(5)).predictions, trainer().predict(Rows(5)).predictions)
    assert copy.copy(job).evaluate(Rows(2)).keys() == trainer().evaluate(Rows(2)).keys()
    output = trainer(TelemetryCallback(**quiet())).predict(Rows(3))  # nothing else holds this trainer
    assert len(output.predictions) == 3
    failing = trainer(TelemetryCallback(**quiet(run_name="failed")), model=tiny_model(nothing, lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        failing.predict(Rows(5))
    assert report("failed")["attempts"][0]["error"] == "ZeroDivisionError"
