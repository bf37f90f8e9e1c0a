"""Adds the callback to a call of Keras's `fit` or `evaluate`."""

from __future__ import annotations

import contextlib
import inspect
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ... import keras
from ..._training.telemetry import Telemetry
from .options import Automatic


class TelemetryCallback(keras.TelemetryCallback, Automatic):
    """The callback that `run` adds."""


# One for each model's life, so that a second fit goes on with the first one's run.
_by_model: weakref.WeakKeyDictionary[Any, TelemetryCallback] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def with_callback(method: Any, args: Any, kwargs: Any, may_start: bool) -> Iterator[tuple[Any, Any]]:
    """Give the call's arguments with the callback among them. The script's own list stays as it is."""
    try:
        call = inspect.signature(method).bind(*args, **kwargs)
    except TypeError:  # the call itself will say what is wrong
        yield args, kwargs
        return
    library, model = sys.modules["keras"], args[0]
    given: Any = call.arguments.get("callbacks")
    is_container = isinstance(given, library.callbacks.CallbackList)
    theirs = given.callbacks if is_container else library.tree.flatten(given or [])
    known = _by_model.get(model)
    is_wanted = may_start if known is None else known._model is None  # or another call has it
    if not is_wanted or any(isinstance(callback, Telemetry) for callback in theirs):
        yield args, kwargs
        return
    ours = _by_model[model] = known or TelemetryCallback()
    if is_container:  # Keras takes one of these as it is
        given.callbacks = [*theirs, ours]
        ours.set_model(model)
        ours.params = getattr(given, "params", None)
    else:
        call.arguments["callbacks"] = [*theirs, ours]
    try:
        yield call.args, call.kwargs
    finally:
        ours._model = None  # or the model would never be freed
        if is_container:
            given.callbacks = theirs
