"""Steps, samples, losses, rates and norms."""

import math

import keras
import numpy as np
import pytest
from pytest import approx

from tests.keras.jobs import BACKEND, VERSION, Batches, Watched, arrays, fit, make_model, only_on

LOSS, RATE = "learning/loss", "learning/current_learning_rate"
GRAD_NORM, PARAM_NORM = "learning/raw_grad_norm", "learning/param_norm"


def settings_of(telemetry):
    return telemetry.report()["settings"]


def silent_model(kind=keras.Sequential, **options):
    """Predicts 0 and learns nothing, so that a batch's loss is its mean squared target."""
    model = kind([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(**{"optimizer": keras.optimizers.SGD(0.0), "loss": "mse", **options})
    return model


def targets(*values):
    return np.ones((len(values), 4), "float32"), np.array(values, "float32")[:, None]


with_executions = pytest.mark.skipif(
    BACKEND == "torch" and VERSION < (3, 16), reason="this Keras has no steps_per_execution on torch"
)


@with_executions
@pytest.mark.parametrize("known_length", [True, False])
def test_25_batches_in_executions_of_10_are_25_steps(known_length):
    telemetry = Watched(log_every_n_steps=10, tokens_per_batch=7)
    data = Batches(25) if known_length else (arrays(2) for _ in range(25))
    model = make_model(steps_per_execution=10)
    if BACKEND != "jax":
        model.test_on_batch(*arrays(2))  # or else the build would use up some of the generator
    fit(model, data, callbacks=telemetry)
    assert telemetry.report()["steps"] == int(model.optimizer.iterations.numpy()) == 25
    assert telemetry.series("perf/total_samples") == {10: 20, 20: 40, 25: 50}
    assert telemetry.series("perf/total_tokens") == {10: 70, 20: 140, 25: 175}
    assert telemetry.noted("input wait is unknown") == (BACKEND == "tensorflow")
    if BACKEND == "tensorflow":
        assert not telemetry.series("data/train/blocked_avg_seconds")


@with_executions
@only_on("jax", "torch")
def test_a_function_sees_each_batch_of_an_execution():
    telemetry = Watched(tokens_per_batch=lambda batch: keras.ops.sum(batch[1]))
    fit(silent_model(steps_per_execution=2), *targets(1, 2, 3, 4, 5), batch_size=1, callbacks=telemetry)
    assert telemetry.series("perf/total_tokens") == {5: 15}


def test_uneven_batches_of_unknown_number():
    telemetry = Watched(log_every_n_steps=1, tokens_per_batch=lambda batch: math.prod(batch[0].shape))
    fit(make_model(), (arrays(rows) for rows in (1, 2, 1)), callbacks=telemetry)
    assert telemetry.series("perf/total_samples") == {1: 1, 2: 3, 3: 4}
    assert telemetry.series("perf/total_tokens") == {1: 4, 2: 12, 3: 16}
    assert telemetry.report()["status"] == "completed"
    assert settings_of(telemetry)["input_kind"] == "generator"


def test_tf_data_of_unknown_length_with_dict_batches():
    import tensorflow as tf

    inputs = {"x": keras.Input((4,))}
    model = keras.Model(inputs, keras.layers.Dense(1)(inputs["x"]))
    model.compile("sgd", "mse")
    x, y = arrays(13)
    data = tf.data.Dataset.from_tensor_slices(({"x": x}, y)).filter(lambda *_: True).batch(2).prefetch(2)
    telemetry = Watched(log_every_n_steps=5)
    fit(model, data, epochs=2, callbacks=telemetry)
    assert telemetry.series("perf/total_samples") == {5: 10, 10: 19, 14: 26}
    assert settings_of(telemetry)["input_kind"] == "tf.data"


def test_the_loss_is_each_windows_own_across_epochs_and_validation():
    data = targets(1, 1, 2, 2, 3)
    each, pairs = Watched(log_every_n_steps=1), Watched(log_every_n_steps=2)
    for telemetry in (each, pairs):
        model = silent_model(metrics=["mae"])
        history = fit(model, *data, batch_size=2, epochs=2, validation_data=targets(10), callbacks=telemetry)
    assert each.series(LOSS) == approx({1: 1, 2: 4, 3: 9, 4: 1, 5: 4, 6: 9})
    assert pairs.series(LOSS) == approx({2: 2.5, 4: 11 / 3, 6: 17 / 3})
    assert pairs.series("mae") == approx({2: 1.5, 4: 1, 6: history.history["mae"][-1]})
    assert pairs.series("val_loss") == {3: 100, 6: 100}
    assert pairs.series("val_mae") == {3: 10, 6: 10}


def test_a_callback_that_evaluates_mid_epoch_leaves_the_loss_true():
    class Evaluates(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 0:
                self.model.evaluate(*targets(10), verbose=0)

    telemetry = Watched(log_every_n_steps=2)
    fit(silent_model(), *targets(1, 2, 3), batch_size=1, callbacks=[Evaluates(), telemetry])
    assert telemetry.series(LOSS) == approx({2: 2.5, 3: 9})


@pytest.mark.parametrize("keeps_a_mean", [False, True])
def test_a_custom_step_with_its_own_loss_and_no_use_for_the_optimizer(keeps_a_mean):
    class Custom(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.mean = keras.layers.Dense(1), keras.metrics.Mean(name="loss")

        def call(self, x):
            return self.dense(x)

        def logs(self, data):
            loss = keras.ops.mean(data[1])
            if keeps_a_mean:
                self.mean.update_state(loss)
            return {"loss": self.mean.result() if keeps_a_mean else loss}

        def train_step(self, *args):
            if BACKEND != "jax":
                return self.logs(*args)
            state, data = args
            with keras.StatelessScope(list(zip(self.metrics_variables, state[3], strict=True))) as scope:
                logs = self.logs(data)
            return logs, (*state[:3], [scope.get_current_value(v) for v in self.metrics_variables])

    model, telemetry = Custom(), Watched(log_every_n_steps=2)
    model.compile()
    fit(model, *targets(1, 3, 5, 9, 20), batch_size=1, callbacks=telemetry)
    assert telemetry.series(LOSS) == approx({2: 2, 4: 7, 5: 20})
    assert not telemetry.series(RATE) and telemetry.noted("made no update")


def test_a_loss_that_turns_nan_is_an_event_with_its_step():
    telemetry = Watched()
    fit(silent_model(), *targets(1, 1, math.nan, 1), batch_size=1, callbacks=telemetry)
    assert math.isnan(telemetry.series(LOSS)[4])
    assert [record.step for record in telemetry.sink.records if record.kind == "event"] == [3]


def test_accumulation_counts_updates_and_the_rate_that_each_used():
    schedule = keras.optimizers.schedules.PolynomialDecay(0.1, 100, 0.0)
    model = make_model(optimizer=keras.optimizers.SGD(schedule, gradient_accumulation_steps=4))
    telemetry = Watched(log_every_n_steps=1)
    fit(model, Batches(6), epochs=2, callbacks=telemetry)
    assert telemetry.report()["steps"] == int(model.optimizer.iterations) == 3
    assert telemetry.series("perf/total_samples") == {1: 8, 2: 16, 3: 24}
    assert telemetry.series(RATE) == approx({1: 0.097, 2: 0.093, 3: 0.089})


def test_a_rate_that_a_callback_sets_is_that_of_the_step_just_made():
    class Halves(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.optimizer.learning_rate = float(self.model.optimizer.learning_rate.numpy()) / 2

    telemetry = Watched(log_every_n_steps=2)
    fit(make_model(optimizer=keras.optimizers.SGD(0.08)), Batches(3), callbacks=[Halves(), telemetry])
    assert telemetry.series(RATE) == approx({2: 0.04, 3: 0.02})


@pytest.mark.parametrize("way", ["plain", "accumulated", "scaled"])
def test_the_gradient_norm_is_unscaled_and_before_clipping(way):
    options = {"gradient_accumulation_steps": 2} if way == "accumulated" else {}
    optimizer = keras.optimizers.SGD(0.0, global_clipnorm=0.01, **options)
    if way == "scaled":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=64.0)
    model, telemetry = (
        silent_model(optimizer=optimizer, jit_compile=BACKEND == "jax"),
        Watched(log_norms=True),
    )
    model.layers[0].bias.assign([1.0])
    fit(model, *targets(2, 4), batch_size=1, callbacks=telemetry)
    # Each of the five weights has the gradient 2 * (1 - target).
    last, expected = (1, 4 * 5**0.5) if way == "accumulated" else (2, 6 * 5**0.5)
    assert telemetry.series(PARAM_NORM) == {last: approx(1)}
    assert telemetry.series(RATE) == {last: 0}
    if (way, BACKEND) == ("scaled", "jax"):
        assert not telemetry.series(GRAD_NORM) and telemetry.noted("no gradient norm")
    else:
        assert telemetry.series(GRAD_NORM) == {last: approx(expected)}


def test_defaults_and_settings():
    telemetry = Watched(flops_per_batch="auto", log_every_n_steps=2)
    backup = keras.callbacks.BackupAndRestore("backup", save_freq=2)
    options = {"batch_size": 4, "validation_split": 0.5, "validation_freq": 2}
    fit(make_model(), *arrays(20), **options, callbacks=[telemetry, backup])
    assert bool(telemetry.series(GRAD_NORM)) == bool(telemetry.series(PARAM_NORM)) == (BACKEND == "torch")
    assert telemetry.noted("log_norms=True") == (BACKEND != "torch")
    # Forward, the weights' gradients, and the second layer's input gradient.
    per_row = 2 * (2 * (4 * 8 + 8) + 8) / 1e12
    flops = {} if BACKEND == "tensorflow" else {2: 4 * per_row, 3: 2 * per_row}
    assert telemetry.series("perf/per_device_tflops") == approx(flops, abs=1e-15)
    assert telemetry.noted("cannot count TensorFlow") == (BACKEND == "tensorflow")
    expected = {
        "backend": BACKEND,
        "parameter_count": 49,
        "data_parallel_size": 1,
        "devices": 1,
        "precision": "fp32",
        "batch_size": 4,
        "input_kind": "array",
        "steps_per_execution": 1,
        "accumulate_grad_batches": 1,
        "validation_freq": 2,
        "checkpoint_every_n_train_steps": 2,
    }
    assert expected.items() <= settings_of(telemetry).items()


@only_on("torch")
def test_a_torch_data_loader_and_mixed_precision():
    import torch

    data = torch.utils.data.TensorDataset(*map(torch.from_numpy, arrays(7)))
    telemetry, model = (
        Watched(),
        make_model(keras.layers.Dense(64, dtype="mixed_bfloat16"), keras.layers.Dense(1)),
    )
    fit(model, torch.utils.data.DataLoader(data, batch_size=2), callbacks=telemetry)
    expected = {"input_kind": "DataLoader", "num_workers": 0, "batch_size": 2, "precision": "bf16"}
    assert expected.items() <= settings_of(telemetry).items()
    assert telemetry.series("perf/total_samples") == {4: 7}


@only_on("torch")
@pytest.mark.skipif(VERSION < (3, 11), reason="this torch cannot compile such a Keras, with or without us")
def test_a_compiled_torch_step_is_left_whole(monkeypatch):
    import torch

    graphs, compile = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=count))
    counts, telemetry = [], Watched()
    for callbacks in ([], [telemetry]):
        torch._dynamo.reset()
        graphs.clear()
        fit(silent_model(jit_compile=True), *targets(1, 2, 3), batch_size=1, callbacks=callbacks)
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0
    assert telemetry.series(LOSS) == approx({3: 14 / 3})
    assert telemetry.report()["seconds"]["compilation"] > 0 and telemetry.noted("no gradient norm")


@only_on("tensorflow")
def test_the_replicas_of_a_mirrored_strategy_are_added_up():
    import tensorflow as tf

    with tf.distribute.MirroredStrategy(["cpu:0", "cpu:1"]).scope():
        model = silent_model()
    telemetry = Watched(log_every_n_steps=1)
    fit(model, *targets(1, 1, 1, 1, 3, 3), batch_size=4, callbacks=telemetry)
    assert telemetry.series("perf/total_samples") == {1: 4, 2: 6}
    assert telemetry.series(LOSS) == approx({1: 1, 2: 9})
    assert settings_of(telemetry)["devices"] == 2


@pytest.mark.parametrize(
    ("same_callback", "name", "attempts"), [(True, None, 3), (False, "staged", 3), (False, None, 2)]
)
def test_a_second_stage_with_a_new_optimizer_and_batch_size_goes_on_counting(same_callback, name, attempts):
    """A new callback with no name begins a run of its own."""
    model, telemetry = make_model(), Watched(run_name=name)
    fit(model, *arrays(80), batch_size=4, epochs=3, callbacks=telemetry)
    model.compile("adam", "mse")
    telemetry = telemetry if same_callback else Watched(run_name=name)
    fit(model, *arrays(80), batch_size=16, epochs=6, initial_epoch=3, callbacks=telemetry)
    assert (telemetry.report()["steps"], telemetry.report()["disruptions"]) == (75, [])
    fit(model, *arrays(80), batch_size=16, epochs=7, initial_epoch=6, callbacks=telemetry)
    assert (telemetry.report()["steps"], len(telemetry.report()["attempts"])) == (80, attempts)
