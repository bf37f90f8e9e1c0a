"""Adds the callback to the calls of Hugging Face's Trainer, or of a subclass such as TRL's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ... import transformers
from ..._training.telemetry import Telemetry
from ...transformers._preemption import with_whole_checkpoint
from .options import Automatic

_TRAINER_ATTRIBUTE = "_automatic_telemetry"


class TelemetryCallback(transformers.TelemetryCallback, Automatic):
    """The callback that `run` adds."""


@contextlib.contextmanager
def with_callback(method: Any, args: Any, kwargs: Any, may_start: bool) -> Iterator[tuple[Any, Any]]:
    """Keep the callback in the trainer's list for this call alone, so that the script never finds it."""
    trainer = args[0]
    has_one = any(isinstance(callback, Telemetry) for callback in trainer.callback_handler.callbacks)
    if has_one or not (may_start or _TRAINER_ATTRIBUTE in vars(trainer)):
        yield args, kwargs
        return
    # One for the trainer's life, so that a second call goes on with the first one's run.
    ours = vars(trainer).get(_TRAINER_ATTRIBUTE) or TelemetryCallback()
    setattr(trainer, _TRAINER_ATTRIBUTE, ours)
    trainer.add_callback(ours)
    if ours._options.save_on_preemption is not None:
        given, kwargs = with_whole_checkpoint(trainer, args[1:], kwargs)
        args = (trainer, *given)
    try:
        yield args, kwargs
    finally:
        trainer.pop_callback(ours)
