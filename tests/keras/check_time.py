"""Where the time lands."""

import time
from collections import Counter

import keras
import numpy as np
import pytest
from pytest import approx

from telemetry_callbacks import load_report
from tests.keras.jobs import (
    BACKEND,
    VERSION,
    Batches,
    Costly,
    InLockstep,
    SlowToStore,
    Watched,
    arrays,
    fit,
    loader,
    make_model,
    only_on,
)


def planted_model(clock, step, validation=0.0, save=0.0, **options):
    costly = Costly(lambda training: clock.sleep(step if training else validation))
    return make_model(costly, SlowToStore(lambda: clock.sleep(save), lambda: None), **options)


def test_planted_costs_land_in_their_categories(clock):
    telemetry = Watched(
        log_every_n_steps=5, tokens_per_batch=100, flops_per_batch=1e9, peak_flops_per_second=2e10
    )

    def export(epoch, logs):
        with telemetry.phase("export"), telemetry.timers("export"):
            clock.sleep(0.25)
        telemetry.record({"exported": 1})

    saver = keras.callbacks.ModelCheckpoint("m.weights.h5", save_weights_only=True)
    fit(
        planted_model(clock, step=0.1, validation=0.05, save=1.0),
        loader(10, lambda: clock.sleep(0.025)),
        validation_data=loader(4, lambda: clock.sleep(0.2)),
        epochs=3,
        callbacks=[
            keras.callbacks.LambdaCallback(on_epoch_end=export),
            saver,
            telemetry,
            InLockstep(telemetry),
        ],
    )
    report = telemetry.report()
    seconds = report["seconds"]
    planted = {
        "productive": 3,
        "data_loading": 0.75,
        "evaluation": 3,
        "checkpoint_save": 3,
        "custom/export": 0.75,
    }
    assert {name: seconds[name] for name in planted} == approx(planted, rel=1e-3)
    assert seconds["other"] == approx(0, abs=1e-3)
    assert sum(seconds.values()) == approx(report["wall_seconds"]) == approx(10.5, rel=1e-3)
    assert (report["status"], report["steps"]) == ("completed", 30)
    assert report["timers"]["export"]["max_seconds"] == approx(0.75)
    # Older versions on JAX fetch one batch ahead, so an epoch's first window waits for six of its ten.
    ahead = BACKEND == "jax" and VERSION < (3, 16)
    fetches = dict(zip(range(5, 31, 5), [5, 4, 6, 4, 6, 4] if ahead else [5] * 6, strict=True))
    for key, amount in {"samples_per_sec": 10, "tokens_per_sec": 500, "mfu": 0.25}.items():
        expected = {step: amount / (0.5 + 0.025 * count) for step, count in fetches.items()}
        assert telemetry.series(f"perf/{key}") == approx(expected)
    assert telemetry.series("perf/epoch_samples") == {10: 20, 20: 20, 30: 20}
    assert set(telemetry.series("exported").values()) == {1}
    for key, expected in {
        "train/blocked_avg": 0.025 * fetches[15] / 5,
        "train/first_batch_avg": 0.025 * (1 + ahead),
        "validation/blocked_avg": 0.2,
        "validation/first_batch_avg": 0.2 * (1 + ahead),
        "validation/compute_avg": 0.05,
    }.items():
        assert telemetry.series(f"data/{key}_seconds")[15] == approx(expected), key


def test_real_sleeps_land_in_their_categories():
    slept = Counter()

    def sleep(category, seconds):
        began = time.perf_counter()
        time.sleep(seconds)
        slept[category] += time.perf_counter() - began

    class Waits(keras.callbacks.Callback):
        """With a hook that reads the weights, JAX cannot hide a fetch behind the step."""

        def on_train_batch_end(self, batch, logs=None):
            self.model.get_weights()

    costly = Costly(lambda training: sleep("productive" if training else "evaluation", 0.05))
    model = make_model(costly, SlowToStore(lambda: sleep("checkpoint_save", 0.4), lambda: None))
    saver = keras.callbacks.ModelCheckpoint("m.weights.h5", save_weights_only=True)
    fit(model, loader(2, lambda: None), validation_data=loader(2, lambda: None), callbacks=[saver])
    data, validation = loader(10, lambda: sleep("data_loading", 0.04)), loader(8, lambda: None)
    telemetry = Watched()
    slept.clear()
    began = time.perf_counter()
    fit(model, data, validation_data=validation, epochs=2, callbacks=[telemetry, saver, Waits()])
    unplanted = time.perf_counter() - began - sum(slept.values())
    seconds = telemetry.report()["seconds"]
    for category, truth in slept.items():
        # Keras looks at some batches before the fit's first hook, and its own work adds to each category.
        assert 0.85 * truth <= seconds[category] <= truth + min(unplanted, 0.6 * truth), (category, seconds)
    assert seconds["productive"] >= 0.97 * slept["productive"]


@only_on("jax")
def test_every_fetch_of_an_execution_is_input_wait():
    telemetry = Watched()
    fit(make_model(steps_per_execution=4), Batches(48, lambda: time.sleep(0.02)), callbacks=telemetry)
    assert telemetry.report()["steps"] == 48 and not telemetry.noted("no logs")
    assert telemetry.report()["seconds"]["data_loading"] >= 0.85 * 48 * 0.02


@only_on("tensorflow")
def test_fetches_inside_the_graph_make_goodput_an_upper_bound():
    telemetry = Watched()
    fit(make_model(steps_per_execution=4), loader(16, lambda: time.sleep(0.01)), callbacks=telemetry)
    text = " ".join(str(load_report(telemetry.run_dir)).split())
    assert "Goodput at most" in text and "a wait for input counts as productive" in text
    assert "Examined: input" not in text


def test_a_loader_that_is_slow_between_epochs_is_input_wait(clock):
    data, telemetry = Batches(3), Watched()
    data.on_epoch_begin = lambda: clock.sleep(1)
    fit(planted_model(clock, step=0.1), data, epochs=2, callbacks=[telemetry, InLockstep(telemetry)])
    assert telemetry.report()["seconds"]["data_loading"] == approx(2)


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_a_hang_is_a_stall_and_a_callbacks_own_evaluation_is_evaluation(clock, method):
    costs = iter([1] * 12 + [900] + [1] * 7)
    model = make_model(Costly(lambda training: clock.sleep(next(costs) if training else 2)))
    telemetry = Watched()
    evaluate = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: getattr(model, method)(Batches(3), verbose=0)
    )
    fit(model, Batches(20), callbacks=[telemetry, InLockstep(telemetry), evaluate])
    seconds = telemetry.report()["seconds"]
    assert (seconds["productive"], seconds["stall"], seconds["evaluation"]) == approx((20, 899, 6), rel=0.01)


@pytest.mark.parametrize(("method", "fields"), [("test_on_batch", 2), ("predict_on_batch", 1)])
def test_a_callbacks_own_batch_is_evaluation(clock, method, fields):
    model = make_model(Costly(lambda training: clock.sleep(1 if training else 2)))
    telemetry, batch = Watched(), Batches(1)[0][:fields]
    judge = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: getattr(model, method)(*batch))
    fit(model, Batches(10), epochs=3, callbacks=[telemetry, InLockstep(telemetry), judge])
    seconds = telemetry.report()["seconds"]
    assert (seconds["productive"], seconds["evaluation"]) == approx((30, 6), rel=0.01)


@only_on("jax", "tensorflow")
def test_compiling_again_for_a_short_last_batch_is_compilation(clock):
    class SlowToTrace(keras.layers.Identity):
        def call(self, x):
            clock.sleep(3)
            return x

    model = make_model(SlowToTrace(), Costly(lambda training: clock.sleep(0.1)))
    telemetry = Watched()

    def ragged():
        yield from [arrays(2)] * 20 + [arrays(1)]

    if BACKEND == "jax":
        fit(model, ragged(), callbacks=[telemetry, InLockstep(telemetry)])
    else:
        import tensorflow as tf

        data = tf.data.Dataset.from_tensor_slices(arrays(41)).batch(2)
        fit(model, data, callbacks=telemetry)
    seconds = telemetry.report()["seconds"]
    assert seconds["productive"] == approx(2.1)
    # Before 3.16, TensorFlow traces once, for batches of any size.
    traces = 1 if BACKEND == "tensorflow" and VERSION < (3, 16) else 2
    assert seconds["compilation"] >= 3 * traces and not seconds.get("stall")


@only_on("jax")
@pytest.mark.parametrize("per_execution", [1, 2] if VERSION < (3, 16) else [1])
def test_dispatch_stays_asynchronous_and_a_hidden_fetch_is_no_badput(monkeypatch, per_execution):
    from telemetry_callbacks._platform.probes import device_clocks

    def no_waiting(*_):
        pytest.fail("the training thread waited for the device")

    monkeypatch.setattr(device_clocks._JaxMarker, "wait", no_waiting)
    model = keras.Sequential([keras.Input((700,)), *(keras.layers.Dense(700) for _ in range(4))])
    model.compile(keras.optimizers.SGD(1e-4), "mse", steps_per_execution=per_execution)
    x, fetches, telemetry = np.ones((512, 700), "float32"), [], Watched()

    def batches():
        for _ in range(22):
            began = time.perf_counter()
            time.sleep(0.008)
            fetches.append(time.perf_counter() - began)
            yield x, x

    callbacks = keras.callbacks.CallbackList([telemetry], model=model)
    assert callbacks._async_train and callbacks._async_test
    with monkeypatch.context() as patch:
        patch.setattr(Watched, "model", property(no_waiting))
        fit(model, batches(), callbacks=telemetry)
    report = telemetry.report()
    assert report["step_time"]["median_seconds"] > 0.012
    assert report["seconds"]["data_loading"] < 0.4 * sum(fetches)
    assert telemetry.series("data/train/blocked_total_seconds")[22] >= 20 * 0.008
    assert report["seconds"]["other"] < 0.2 * report["wall_seconds"]


@pytest.mark.skipif(not hasattr(keras.callbacks, "OrbaxCheckpoint"), reason="this Keras has none")
def test_orbax_saves_are_timed(clock):
    class OrbaxCheckpoint(keras.callbacks.Callback):
        save_freq = "epoch"

        def _save_checkpoint(self):
            clock.sleep(1)

        def wait_until_finished(self):
            clock.sleep(2)

        def on_train_end(self, logs=None):
            self._save_checkpoint()
            self.wait_until_finished()

    real = keras.callbacks.OrbaxCheckpoint
    assert callable(real._save_checkpoint) and callable(real.wait_until_finished)
    telemetry = Watched()
    fit(make_model(), Batches(2), callbacks=[telemetry, OrbaxCheckpoint(), InLockstep(telemetry)])
    assert telemetry.report()["seconds"]["checkpoint_save"] == approx(3)
