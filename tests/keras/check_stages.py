"""`evaluate` and `predict` outside a fit."""

import keras
import numpy as np
import pytest
from pytest import approx

from telemetry_callbacks import load_report
from tests.keras.jobs import BACKEND, Costly, InLockstep, Watched, arrays, fit, loader, make_model

METHODS = [("evaluate", "test"), ("predict", "predict")]


class InLockstepAlways(InLockstep):
    on_predict_batch_end = InLockstep.on_train_batch_end


def figures_of(telemetry):
    return load_report(telemetry.run_dir).to_dict()


@pytest.mark.parametrize(("method", "stage"), METHODS)
def test_alone_a_stage_is_a_run(clock, method, stage):
    telemetry = Watched()
    model = make_model(Costly(lambda training: clock.sleep(0.1)))
    data = loader(20, lambda: clock.sleep(0.025))
    writer = keras.callbacks.Callback()
    setattr(writer, f"on_{stage}_end", lambda logs=None: clock.sleep(1))
    getattr(model, method)(data, callbacks=[telemetry, InLockstepAlways(telemetry), writer], verbose=0)
    figures = figures_of(telemetry)
    assert (figures["stage"], figures["status"], figures["steps"]) == (stage, "completed", 20)
    assert (figures["throughput"]["samples"], figures["progress"]["total_steps"]) == (40, 20)
    seconds = figures["seconds"]
    assert [seconds[name] for name in ("productive", "data_loading", "other")] == approx(
        [2, 0.5, 1], abs=0.03
    )


@pytest.mark.parametrize("per_execution", [1, 4])
def test_outputs_are_identical_and_every_batch_is_counted(per_execution):
    model, (x, y) = make_model(steps_per_execution=per_execution), arrays(21)
    telemetry = Watched()
    assert np.array_equal(
        model.predict(x, 2, verbose=0), model.predict(x, 2, verbose=0, callbacks=[telemetry])
    )
    assert (figures_of(telemetry)["steps"], figures_of(telemetry)["throughput"]["samples"]) == (11, 21)
    assert model.evaluate(x, y, 2, verbose=0) == model.evaluate(x, y, 2, verbose=0, callbacks=[telemetry])
    is_hidden = BACKEND == "tensorflow" and per_execution > 1
    assert figures_of(telemetry)["steps"] == 11
    assert figures_of(telemetry)["throughput"]["samples"] == (None if is_hidden else 21)


def test_stages_beside_a_fit_are_listed_and_its_validation_is_not():
    model, telemetry, (x, y) = make_model(), Watched(), arrays(8)
    model.evaluate(x, y, 4, verbose=0, callbacks=[telemetry])
    fit(model, x, y, batch_size=2, validation_data=(x, y), callbacks=telemetry)
    model.predict(x[:5], verbose=0, callbacks=[telemetry])
    figures = figures_of(telemetry)
    assert (figures["stage"], figures["steps"], len(figures["attempts"])) == ("fit", 4, 1)
    assert [(each["stage"], each["samples"]) for each in figures["stages"]] == [("test", 8), ("predict", 5)]


def test_an_error_ends_a_prediction_of_unknown_length_with_a_model_that_was_never_compiled():
    class Failing(keras.callbacks.Callback):
        def on_predict_batch_begin(self, batch, logs=None):
            if batch == 5:
                raise KeyError

    model, telemetry = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), Watched()
    model.predict((arrays(2)[:1] for _ in range(4)), verbose=0, callbacks=[telemetry])
    assert (figures_of(telemetry)["steps"], figures_of(telemetry)["status"]) == (4, "completed")
    with pytest.raises(KeyError):
        model.predict(arrays(20)[0], 2, verbose=0, callbacks=[telemetry, Failing()])
    assert (figures_of(telemetry)["steps"], figures_of(telemetry)["status"]) == (5, "failed")
