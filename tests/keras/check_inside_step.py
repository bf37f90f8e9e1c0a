"""An uncompiled Keras model is named, on the backends that would compile it."""

import keras
import numpy as np
import pytest

from telemetry_callbacks.keras import TelemetryCallback
from tests.support.accounting import quiet, report

BACKEND = keras.config.backend()


@pytest.mark.parametrize(
    ("options", "title", "backends"),
    [
        ({}, "", ()),
        ({"run_eagerly": True}, "The model runs eagerly", ("jax", "tensorflow")),
        ({"jit_compile": False}, "JAX's compiler is off", ("jax",)),
    ],
)
def test_an_uncompiled_step_is_a_slow_setting(options, title, backends):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    model.fit(
        np.ones((8, 4)), np.ones((8, 1)), batch_size=2, verbose=0, callbacks=[TelemetryCallback(**quiet())]
    )
    found = [each["title"] for each in report()["findings"] if each["category"] == "slow_setting"]
    assert found == [title] * (BACKEND in backends)
