"""Small Keras jobs whose costs are planted, for whichever backend KERAS_BACKEND names."""

import keras
import numpy as np

from telemetry_callbacks import load_report
from telemetry_callbacks.keras import TelemetryCallback
from tests.support.sinks import Collecting

BACKEND = keras.config.backend()
VERSION = tuple(int(part) for part in keras.__version__.split(".")[:2])
if BACKEND == "tensorflow":
    import tensorflow as tf

    # Two devices, for MirroredStrategy. This has to come before any other use.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


class Costly(keras.layers.Layer):
    """Calls `spend(training)` whenever the step really runs, compiled or not."""

    def __init__(self, spend):
        super().__init__()
        self.spend = spend

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        def spend():
            self.spend(training)
            return np.float32(0)

        if BACKEND == "jax":
            import jax

            return x + jax.experimental.io_callback(spend, jax.ShapeDtypeStruct((), "float32"))
        if BACKEND == "tensorflow":
            return x + tf.reshape(tf.numpy_function(spend, [], tf.float32), ())
        if x.device.type != "meta":
            spend()
        return x


class SlowToStore(keras.layers.Identity):
    def __init__(self, on_save, on_load):
        super().__init__()
        self.on_save, self.on_load = on_save, on_load

    def save_own_variables(self, store):
        self.on_save()

    def load_own_variables(self, store):
        self.on_load()


def make_model(*first, optimizer="sgd", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), *first, keras.layers.Dense(8), keras.layers.Dense(1)])
    model.compile(optimizer, "mse", **{"jit_compile": BACKEND == "jax", **options})
    return model


def arrays(rows):
    values = np.random.default_rng(0).normal(size=(rows, 5)).astype("float32")
    return values[:, :4], values[:, 4:]


class Batches(keras.utils.PyDataset):
    def __init__(self, count, fetch=lambda: None):
        super().__init__()
        self.count, self.fetch, self.batch = count, fetch, arrays(2)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.fetch()
        return self.batch


def loader(count, fetch):
    """Calls `fetch` for each batch, while the step waits for it."""
    if BACKEND != "tensorflow":
        return Batches(count, fetch)

    def spend():
        fetch()
        return np.float32(0)

    x, y = arrays(2)
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
    dataset = tf.data.Dataset.range(count).with_options(options)
    return dataset.map(lambda _: (x + tf.reshape(tf.numpy_function(spend, [], tf.float32), ()), y))


class InLockstep(keras.callbacks.Callback):
    """A scripted clock has one hand, so the host must not move it before JAX's work has been stamped."""

    def __init__(self, telemetry):
        super().__init__()
        self.telemetry = telemetry

    def on_train_batch_end(self, batch, logs=None):
        if (device := self.telemetry._session.timeline.device) is not None:
            device.synchronize()

    on_test_batch_end = on_train_batch_end
    # A callback's own `test_on_batch` calls no hook, so its work is waited for before training goes on.
    on_epoch_begin = on_train_batch_end


class Watched(TelemetryCallback):
    def __init__(self, **options):
        self.sink = Collecting()
        quiet = {"print_summary": False, "html_report": False, "system_interval_seconds": None}
        super().__init__(**{"sinks": [self.sink], **quiet, **options})

    def report(self):
        return load_report(self.run_dir).to_dict()

    def series(self, key):
        return {record.step: record.values[key] for record in self.sink.records if key in record.values}

    def noted(self, words):
        return any(words in note for note in self.report()["notes"])


def fit(model, *data, callbacks, **options):
    if isinstance(callbacks, TelemetryCallback):
        callbacks = [callbacks]
    return model.fit(*data, callbacks=callbacks, **{"verbose": 0, "shuffle": False, **options})


def only_on(*backends):
    import pytest

    return pytest.mark.skipif(BACKEND not in backends, reason=f"for {' and '.join(backends)}")
