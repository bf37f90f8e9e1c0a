"""Runs the doctor's job with Keras's `fit`, on the backend that `KERAS_BACKEND` names."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from ....keras import TelemetryCallback
from ..bench import BATCH_SIZE, FEATURES, PlantedJob
from ..results import CheckedDevice

_BACKEND = keras.config.backend()
_backend = importlib.import_module(_BACKEND)


def find_device() -> CheckedDevice:
    if _BACKEND == "jax":
        device = _backend.local_devices()[0]
        return (
            CheckedDevice()
            if device.platform == "cpu"
            else CheckedDevice(device.platform, device.device_kind)
        )
    if _BACKEND == "tensorflow":
        gpus = _backend.config.list_physical_devices("GPU")
        details = _backend.config.experimental.get_device_details(gpus[0]) if gpus else {}
        return CheckedDevice("gpu", details.get("device_name", "")) if gpus else CheckedDevice()
    from .torch import find_device as find_torch_device

    return find_torch_device()


def _zero_after(action: Callable[[], None]) -> Any:
    """Give a zero that calls `action` whenever the step really runs.

    In a compiled step, the device waits for it.
    """

    def call() -> Any:
        action()
        return np.float32(0)

    if _BACKEND == "jax":
        from jax.experimental import io_callback

        return io_callback(call, _backend.ShapeDtypeStruct((), "float32"))
    if _BACKEND == "tensorflow":
        return _backend.reshape(_backend.numpy_function(call, [], "float32"), ())
    return float(call())


class _Planted(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, job: PlantedJob) -> None:
        super().__init__()
        self._compute, self._save = job.compute, job.save

    def compute_output_shape(self, shape: Any) -> Any:
        return shape

    def call(self, x: Any, training: bool = False) -> Any:
        is_real = training and not getattr(x, "is_meta", False)
        return x + _zero_after(self._compute) if is_real else x

    def save_own_variables(self, store: Any) -> None:
        self._save()


class _PlantedBatches(keras.utils.PyDataset):  # type: ignore[misc]
    def __init__(self, job: PlantedJob, batch: Any) -> None:
        super().__init__()
        self._job, self._batch = job, batch

    def __len__(self) -> int:
        return self._job.steps

    def __getitem__(self, index: int) -> Any:
        self._job.fetch()
        return self._batch


def _data(job: PlantedJob) -> Any:
    rows = np.random.default_rng(0).normal(size=(BATCH_SIZE, FEATURES + 1)).astype("float32")
    x, y = rows[:, 1:], rows[:, :1]
    if _BACKEND == "jax":
        return _PlantedBatches(job, (x, y))
    if _BACKEND == "torch":
        from .torch import make_loader

        return make_loader(job, (keras.ops.convert_to_tensor(x), keras.ops.convert_to_tensor(y)))
    # Left to itself, tf.data fetches ahead on threads of its own.
    options = _backend.data.Options()
    options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
    batches = _backend.data.Dataset.range(job.steps).with_options(options)
    return batches.map(lambda _: (x + _zero_after(job.fetch), y))


def train(job: PlantedJob) -> bytes:
    keras.utils.set_random_seed(0)
    layers = [_Planted(job), keras.layers.Dense(FEATURES), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((FEATURES,)), *layers])
    model.compile("sgd", "mse", jit_compile=_BACKEND == "jax")
    callbacks = [TelemetryCallback(**job.options)] if job.is_watched else []
    if job.save_seconds:
        callbacks.append(keras.callbacks.ModelCheckpoint("doctor.weights.h5", save_weights_only=True))
    model.fit(_data(job), callbacks=callbacks, shuffle=False, verbose=0)
    return b"".join(weight.tobytes() for weight in model.get_weights())
