"""Adds the callback to a call of Lightning's `fit`, `validate`, `test` or `predict`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ... import lightning
from ..._core.guard import guarded
from ..._training.telemetry import Telemetry
from .options import Automatic

# Not among the callbacks' states, where Lightning would warn of it in a resume without `run`.
_CHECKPOINT_KEY = "telemetry_callbacks"
_TRAINER_ATTRIBUTE = "_automatic_telemetry"


class TelemetryCallback(lightning.TelemetryCallback, Automatic):
    """The callback that `run` adds. It yields to one that the module's `configure_callbacks` brings."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        others = [callback for callback in trainer.callbacks if callback is not self]
        if any(isinstance(callback, Telemetry) for callback in others):
            trainer.callbacks = others
        else:
            super().setup(trainer, pl_module, stage)

    def state_dict(self) -> dict[str, Any]:
        return {}

    @guarded
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        if state := super().state_dict():
            checkpoint[_CHECKPOINT_KEY] = state

    @guarded
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if isinstance(state := checkpoint.get(_CHECKPOINT_KEY), dict):
            self.load_state_dict(state)


@contextlib.contextmanager
def with_callback(method: Any, args: Any, kwargs: Any, may_start: bool) -> Iterator[tuple[Any, Any]]:
    """Keep the callback in the trainer's list for this call alone, so that the script never finds it."""
    trainer = args[0]
    if any(isinstance(callback, Telemetry) for callback in trainer.callbacks):
        yield args, kwargs
        return
    # One for the trainer's life, so that a second fit goes on with the first one's run.
    ours = vars(trainer).get(_TRAINER_ATTRIBUTE) or TelemetryCallback()
    setattr(trainer, _TRAINER_ATTRIBUTE, ours)
    # Lightning keeps those that save at the end, after every other.
    place = len(trainer.callbacks) - len(trainer.checkpoint_callbacks)
    trainer.callbacks = [*trainer.callbacks[:place], ours, *trainer.callbacks[place:]]
    try:
        yield args, kwargs
    finally:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not ours]
