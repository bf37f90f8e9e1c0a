"""Training is the same with the callback, and however a fit ends, the attempt does too."""

import gc
import itertools
import pickle
import signal
import threading
import weakref

import keras
import numpy as np
import pytest

from telemetry_callbacks._training.amounts import AmountCounter
from telemetry_callbacks._training.inputs import InputTimes
from telemetry_callbacks.keras import TelemetryCallback, _internals
from telemetry_callbacks.keras._steps import TrainingSteps
from tests.keras.jobs import BACKEND, Batches, Watched, arrays, fit, loader, make_model, only_on
from tests.support.sinks import wait_until


def leftovers(model):
    shadows = [
        name
        for owner in (model, model.optimizer)
        for name in vars(owner)
        if name not in ("build", "loss", "quantize") and callable(getattr(type(owner), name, None))
    ]
    functions = [
        f for f in (model.train_function, model.test_function) if "telemetry" in getattr(f, "__module__", "")
    ]
    return shadows + functions + [t.name for t in threading.enumerate() if t.name == "telemetry-worker"]


def test_weights_and_history_are_bit_identical():
    results = []
    for callbacks in ([], [Watched(log_every_n_steps=2, log_norms=True, flops_per_batch="auto")]):
        optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 20), clipnorm=1.0)
        model = make_model(
            keras.layers.Dropout(0.3, seed=1), keras.layers.BatchNormalization(), optimizer=optimizer
        )
        options = {"batch_size": 4, "epochs": 2, "shuffle": True, "validation_split": 0.2}
        history = fit(model, *arrays(20), **options, callbacks=callbacks).history
        results.append((history, [v.numpy().tobytes() for v in model.variables + optimizer.variables]))
        assert not leftovers(model)
    assert results[0] == results[1]


@only_on("tensorflow")
def test_a_step_is_traced_as_often_and_for_the_same_shapes():
    import tensorflow as tf

    class Tells(keras.layers.Identity):
        def call(self, x):
            shapes.append(tuple(x.shape))
            return x + tf.random.normal(())

    results = []
    for callbacks in ([], [Watched()]):
        shapes, data = [], tf.data.Dataset.from_tensor_slices(arrays(9)).batch(2)
        model = make_model(Tells())
        fit(model, data, validation_data=data, epochs=2, callbacks=callbacks)
        results.append((shapes, [weight.tobytes() for weight in model.get_weights()]))
    assert results[0] == results[1]


def test_the_model_and_the_callback_save_and_pickle_mid_fit():
    model, telemetry, copies = make_model(), Watched(sinks=[]), []

    class Copies(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.save("mid.keras")
            copies.extend([pickle.loads(pickle.dumps(self.model)), keras.saving.load_model("mid.keras")])
            copies.append(pickle.loads(pickle.dumps(telemetry)))

    fit(model, Batches(1), callbacks=[telemetry, Copies()])
    for copy in copies[:2]:
        np.testing.assert_array_equal(copy.get_weights()[0], model.get_weights()[0])
        assert not leftovers(copy)
    fit(copies[0], Batches(2), callbacks=copies[2])
    assert copies[2].report()["attempts"][-1]["end_step"] == 3


@pytest.fixture(scope="session")
def shared_model():
    return make_model()


@pytest.mark.parametrize(
    ("place", "error"),
    [
        ("on_train_begin", ValueError),
        ("on_train_batch_begin", KeyboardInterrupt),
        ("on_train_batch_end", ValueError),
        ("on_test_batch_end", KeyboardInterrupt),
        ("on_epoch_end", ValueError),
        ("on_train_end", ValueError),
        ("loader", ValueError),
        ("validation loader", ValueError),
    ],
)
def test_an_error_anywhere_ends_the_attempt_at_once(shared_model, place, error):
    armed, fetches = [], itertools.count()

    def fail(*_, **__):
        # Not in the first fetch, where Keras on JAX loses the model's weights.
        if armed and (place.startswith("on_") or next(fetches)):
            raise error("planted")

    def arm(*_):
        armed.append(True)

    other, telemetry = keras.callbacks.Callback(), Watched()
    data, validation = (
        loader(3, fail if place == name else lambda: None) for name in ("loader", "validation loader")
    )
    if place.startswith("on_"):
        setattr(other, place, fail)
    callbacks = [keras.callbacks.LambdaCallback(on_train_begin=arm), telemetry, other]
    with pytest.raises(BaseException, match="planted"):
        fit(shared_model, data, validation_data=validation, callbacks=callbacks)
    assert telemetry.report()["status"] == ("failed" if error is ValueError else "interrupted")
    assert not leftovers(shared_model)
    fit(shared_model, Batches(2), callbacks=telemetry)
    attempt = telemetry.report()["attempts"][-1]
    assert (attempt["status"], attempt["end_step"] - attempt["start_step"]) == ("completed", 2)


def test_an_error_that_no_wrapper_sees_ends_it_a_moment_later(shared_model):
    class Breaks(keras.callbacks.Callback):
        def set_params(self, params):
            raise KeyboardInterrupt

    telemetry, handler = Watched(), signal.getsignal(signal.SIGTERM)
    try:
        fit(shared_model, Batches(1), callbacks=[telemetry, Breaks()])
    except KeyboardInterrupt:
        wait_until(lambda: not leftovers(shared_model))
    assert telemetry.report()["status"] == "interrupted"

    with pytest.raises(KeyboardInterrupt):
        fit(shared_model, Batches(1), callbacks=[telemetry, Breaks()])
    later = Watched()
    fit(shared_model, Batches(1), callbacks=later)
    assert telemetry.report()["status"] == "failed" and telemetry.noted("could not be seen")
    assert later.report()["status"] == "completed"
    assert not leftovers(shared_model) and signal.getsignal(signal.SIGTERM) == handler

    with pytest.raises(KeyboardInterrupt), telemetry:
        fit(shared_model, Batches(1), callbacks=[telemetry, Breaks()])
    assert telemetry.report()["status"] == "interrupted"


def test_an_error_that_a_callback_catches_ends_nothing(shared_model):
    def try_evaluate(*_):
        with pytest.raises(ValueError):
            shared_model.evaluate("no data")

    telemetry = Watched()
    other = keras.callbacks.LambdaCallback(on_epoch_end=try_evaluate)
    fit(shared_model, Batches(1), epochs=2, callbacks=[other, telemetry])
    assert telemetry.report()["status"] == "completed"


def test_a_disabled_callback_makes_no_attempt(shared_model, tmp_path):
    telemetry = TelemetryCallback(enabled=False)
    shared_model.evaluate(Batches(1), callbacks=[telemetry], verbose=0)
    shared_model.predict(arrays(2)[0], callbacks=[telemetry], verbose=0)
    fit(shared_model, Batches(1), callbacks=telemetry)
    assert telemetry.run_dir is None and not list(tmp_path.iterdir())


def test_a_second_fit_continues_the_run_and_early_stopping_completes_it():
    model, telemetry = make_model(), Watched()
    fit(model, Batches(3), callbacks=telemetry)
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: setattr(model, "stop_training", True)
    )
    fit(model, Batches(3), epochs=5, callbacks=keras.callbacks.CallbackList([stop, telemetry], model=model))
    attempts = [(a["status"], a["start_step"], a["end_step"]) for a in telemetry.report()["attempts"]]
    assert attempts == [("completed", 0, 3), ("completed", 3, 4)]


def test_compiling_anew_mid_fit_keeps_the_count():
    model, telemetry = make_model(optimizer=keras.optimizers.SGD(0.25)), Watched(log_every_n_steps=2)

    def remake(epoch, logs):
        model.optimizer.learning_rate = 0.125
        model.make_train_function(force=True)

    fit(
        model,
        Batches(2),
        epochs=2,
        callbacks=[telemetry, keras.callbacks.LambdaCallback(on_epoch_end=remake)],
    )
    assert telemetry.series("learning/current_learning_rate") == {2: 0.25, 4: 0.125}
    assert not leftovers(model)


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (TrainingSteps, "end"),
        (TrainingSteps, "start_pass"),
        (TrainingSteps, "is_reported"),
        (InputTimes, "start_fetch"),
        (InputTimes, "has_first_batch"),
        (AmountCounter, "of"),
        (AmountCounter, "total"),
    ],
)
def test_a_fault_of_ours_does_not_reach_training(shared_model, monkeypatch, owner, method):
    monkeypatch.delenv("TELEMETRY_CALLBACKS_STRICT")
    monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)
    before, telemetry = int(shared_model.optimizer.iterations.numpy()), Watched()
    fit(shared_model, Batches(3), callbacks=telemetry)
    assert int(shared_model.optimizer.iterations.numpy()) == before + 3
    assert telemetry.report()["status"] == "completed" and telemetry.noted("ZeroDivisionError")


def test_steps_are_still_counted_where_keras_has_changed(shared_model, monkeypatch):
    from telemetry_callbacks.keras._fit import _BACKENDS

    monkeypatch.setattr(_internals, "find_call", _internals.KerasCall)
    monkeypatch.setattr(_BACKENDS[BACKEND], "_knows", lambda *_: False)
    telemetry = Watched()
    fit(shared_model, Batches(3), callbacks=telemetry)
    attempt = telemetry.report()["attempts"][-1]
    assert (attempt["status"], attempt["end_step"] - attempt["start_step"]) == ("completed", 3)
    assert telemetry.noted("unknown form") and telemetry.noted("loop over the data")
    assert not leftovers(shared_model)


def test_the_private_parts_that_we_use_are_there(shared_model):
    calls = []
    spy = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: calls.append(_internals.find_call()))
    fit(shared_model, Batches(1), callbacks=[spy])
    assert calls[0].frame.f_code.co_name == "fit" and spy in calls[0].callbacks
    assert type(_internals.data_adapter(calls[0])).__name__ == "PyDatasetAdapter"
    assert all(callable(getattr(calls[0].callback_list, name)) for name in _internals.HOOKS)
    assert isinstance(_internals.batch_counter(shared_model.optimizer), keras.Variable)
    assert isinstance(_internals.rate_source(shared_model.optimizer), keras.Variable)
    assert callable(shared_model.optimizer._clip_gradients)
    assert callable(keras.callbacks.BackupAndRestore._save_model)
    if BACKEND == "tensorflow":
        assert callable(_internals.graph_function(shared_model.train_function, 1)._initialize)


def test_resuming_by_hand_loses_nothing():
    model = make_model(optimizer="adam")
    fit(model, Batches(5), epochs=2, callbacks=Watched(run_name="run"))
    model.save_weights("saved.weights.h5")
    model, telemetry = make_model(optimizer="adam"), Watched(run_name="run")
    model.load_weights("saved.weights.h5")
    fit(model, Batches(5), epochs=3, initial_epoch=2, callbacks=telemetry)
    assert [(a["start_step"], a["end_step"]) for a in telemetry.report()["attempts"]] == [(0, 10), (10, 15)]


def test_updates_that_loss_scaling_skips_are_not_lost_later():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**19)
    model, telemetry = (
        make_model(keras.layers.Dense(4, dtype="mixed_float16"), optimizer=optimizer),
        Watched(),
    )
    for _ in range(2):
        fit(model, Batches(10), callbacks=telemetry)
    assert 10 < int(optimizer.inner_optimizer.iterations.numpy()) < 20
    assert [(a["start_step"], a["end_step"]) for a in telemetry.report()["attempts"]] == [(0, 10), (10, 20)]


def test_another_model_is_another_run_and_a_second_callback_stands_down():
    first, second, telemetry, idle = make_model(), make_model(), Watched(), Watched()
    fit(second, Batches(2), callbacks=[])
    fit(first, Batches(5), callbacks=telemetry)
    fit(second, Batches(2), callbacks=[telemetry, idle])
    assert [(a["start_step"], a["end_step"]) for a in telemetry.report()["attempts"]] == [(2, 4)]
    assert idle.run_dir is None and not leftovers(second)


def test_a_model_of_keras_2_gets_one_clear_message(caplog):
    """These are the calls that `tf_keras` makes in `fit`, in its order."""
    telemetry = TelemetryCallback()
    for mode in ("train", "test", "predict"):
        assert not getattr(telemetry, f"_implements_{mode}_batch_hooks")()
    telemetry.set_model(type("Sequential", (), {"__module__": "tf_keras.src.engine.sequential"})())
    telemetry.set_params({"epochs": 2, "steps": 3})
    telemetry.on_train_begin({})
    for epoch in range(2):
        telemetry.on_epoch_begin(epoch, {})
        telemetry.on_test_begin({})
        telemetry.on_test_end({})
        telemetry.on_epoch_end(epoch, {"loss": 1.0})
    telemetry.on_train_end({})
    (message,) = caplog.messages
    assert "needs Keras 3" in message and telemetry.run_dir is None


def test_an_older_keras_gets_a_warning(shared_model, monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.7.0")
    fit(shared_model, Batches(2), callbacks=(telemetry := Watched()))
    assert telemetry.noted("Keras 3.7.0 is older")


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_the_data_is_freed_as_soon_as_without_the_callback(method):
    def alive_afterwards(callbacks):
        model, data, validation = make_model(), Batches(3), Batches(2)
        options = {"validation_data": validation} if method == "fit" else {}
        watched = weakref.ref(data), weakref.ref(validation)
        gc.disable()
        try:
            getattr(model, method)(data, verbose=0, callbacks=callbacks, **options)
            del data, validation, options
            return [each() is not None for each in watched]
        finally:
            gc.enable()

    assert alive_afterwards([Watched()]) == alive_afterwards([])
