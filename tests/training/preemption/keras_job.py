"""A Keras job. After a stop inside an epoch, it begins that epoch again with the batches that come next."""

import keras

from telemetry_callbacks.keras import TelemetryCallback
from tests.training.preemption import jobs


class Batches(keras.utils.PyDataset):
    """With workers, Keras changes the order of the batches by itself, so all are the same."""

    def __init__(self, at, workers):
        super().__init__(**({"workers": 2, "use_multiprocessing": True} if workers else {}))
        self.at, self.first = at, 0

    def __len__(self):
        return jobs.EPOCH_STEPS

    def __getitem__(self, index):
        if self.use_multiprocessing:
            return tuple(part.numpy() for part in jobs.batch_at(0))
        self.at("input", self.first + index)
        return tuple(part.numpy() for part in jobs.batch_at(self.first + index))


class Stepping(keras.callbacks.Callback):
    def __init__(self, at, data, first, steps):
        super().__init__()
        self.at, self.data, self.step, self.steps = at, data, first, steps

    def on_train_begin(self, logs=None):
        self.data.at = self.at
        self.at("setup", self.step)

    def on_epoch_begin(self, epoch, logs=None):
        self.data.first = self.step

    def on_train_batch_begin(self, batch, logs=None):
        self.at("step", self.step)
        self.step += 1
        self._model.stop_training = self.step >= self.steps

    def on_test_batch_begin(self, batch, logs=None):
        self.at("validation", self.step)

    def on_epoch_end(self, epoch, logs=None):
        assert {"loss", "val_loss"} <= set(logs)
        jobs.note("validation", self.step)


def fit(
    steps, options=jobs.OPTIONS, at=jobs.stepping, on_start=jobs.nothing, *, workers=None, averages=False
):
    keras.utils.set_random_seed(0)
    if path := jobs.latest("*.keras"):
        model = keras.saving.load_model(path)
    else:
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.01, use_ema=averages), "mse")
    first = int(model.optimizer.iterations.numpy())
    data, telemetry = Batches(jobs.nothing, workers), TelemetryCallback(**options)
    data.first = first
    on_start(telemetry)
    epoch = first // jobs.EPOCH_STEPS
    model.fit(
        data,
        validation_data=tuple(part.numpy().repeat(jobs.VALIDATION_BATCHES, 0) for part in jobs.batch_at(0)),
        validation_batch_size=2,
        initial_epoch=epoch,
        epochs=epoch - (first - steps) // jobs.EPOCH_STEPS,
        shuffle=False,
        verbose=0,
        callbacks=[Stepping(at, data, first, steps), telemetry]
        + [keras.callbacks.SwapEMAWeights()] * averages,
    )
    jobs.keep_weights(model.get_weights())
