"""Lightning's hooks, passed on to the fit or stage in progress."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._core import clock
from .._core.guard import guarded
from .._training import BACKWARD, OPTIMIZER, TRANSFER, FitStart, World
from .._training.telemetry import Telemetry, open_training
from . import _internals
from ._fit import LightningFit
from ._spawning import teach_spawning_parents
from ._stage import LightningStage


def _callback_classes() -> tuple[type, ...]:
    """Give the `Callback` classes of the Lightning packages in use, or of both if neither is yet.

    LightningCLI accepts only its own.

    Importing the other package would take seconds, and send Lightning's messages to that one's logger.
    """
    packages, classes = ("pytorch_lightning", "lightning.pytorch"), []
    for package in [name for name in packages if name in sys.modules] or packages:
        with contextlib.suppress(ImportError):
            classes.append(importlib.import_module(package).Callback)
    if not classes:
        raise ImportError('This callback needs Lightning: pip install "telemetry-callbacks[lightning]"')
    return tuple(classes)


if TYPE_CHECKING:

    class _Callback: ...

else:
    _Callback = type("_Callback", _callback_classes(), {"__module__": __name__})


class TelemetryCallback(Telemetry, _Callback):
    """The callback for Lightning: add it to `Trainer(callbacks=[...])`.

    It takes the options of `Telemetry`.
    """

    _starts_itself = False
    _fit: LightningFit | None = None
    _stage: LightningStage | None = None
    _called_ns: int | None = None
    _tuned_ns = 0  # by the Tuner's calls since the last fit

    @functools.cached_property  # Lightning reads it for every hook
    def state_key(self) -> str:
        return "TelemetryCallback" if self._options.enabled else "TelemetryCallback (disabled)"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_called_ns": None, "_tuned_ns": 0}

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning gives its callbacks `log` at the start of each call, well before `setup`.
        if name == "log":
            self._called_ns = clock.current.now_ns()
        elif name == "_options" and value.save_on_preemption is not None:
            teach_spawning_parents()
        super().__setattr__(name, value)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # Validation and testing load checkpoints too, and say nothing about a later fit.
        if self._fit is not None:
            super().load_state_dict(state_dict)

    @guarded
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None and self._fit.stops is not None:
            self._fit.stops.describe_stop(checkpoint)

    @guarded
    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None and self._fit.stops is not None:
            self._fit.stops.resuming.read_what_is_owed(checkpoint)

    @guarded
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._stage is not None:
            self._stage.training.close(RuntimeError("the last stage never ended"))
        if stage != "fit":
            self._open_stage(trainer, str(getattr(stage, "value", stage)))
            return
        if self._fit is not None:
            self._fit.training.close(self._fit.error or RuntimeError("the last fit never ended"))
        fit_start = FitStart(
            "lightning",
            World(trainer.global_rank, trainer.world_size, trainer.local_rank),
            checkpoint_folder=str(
                getattr(trainer.checkpoint_callback, "dirpath", None)
                or f"{trainer.default_root_dir}/checkpoints"
            ),
            handles_sigterm=True,
            began_ns=self._called_ns,
            tuned_ns=0 if _internals.is_tuning(trainer) else vars(self).pop("_tuned_ns", 0),
            error_at_exit=lambda: self._fit.error if self._fit else None,
        )
        if opened := open_training(self, fit_start, trainer.callbacks):
            training, tools = opened
            self._fit = LightningFit(training, tools, trainer, pl_module)
            _internals.on_error_in_child(tools, trainer, training.close)

    def _open_stage(self, trainer: Any, stage: str) -> None:
        if _internals.is_tuning(trainer):
            return
        world = World(trainer.global_rank, trainer.world_size, trainer.local_rank)
        start = FitStart("lightning", world, stage=stage, handles_sigterm=True, began_ns=self._called_ns)
        if opened := open_training(self, start, trainer.callbacks):
            training, tools = opened
            self._stage = LightningStage(training, tools, trainer, stage)
            _internals.on_error_in_child(tools, trainer, training.close)

    @guarded
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.start()

    @guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.begin()

    @guarded
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.start_epoch()

    # The hooks of each batch call only what is guarded.

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.batches.announce(batch)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._fit is not None:
            self._fit.training.mark(BACKWARD, loss)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.training.mark(self._fit.batches.after_backward)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._fit is not None:
            self._fit.training.mark(OPTIMIZER)
            self._fit.learning.before_step(optimizer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is not None:
            self._fit.batches.end(outputs, batch)
            if self._fit.learning.is_last_step:
                self._fit.learning.measure_parameters()

    @guarded
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.start_validation()
        elif self._stage is not None:
            self._stage.begin()

    @guarded
    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._stage is not None:
            self._stage.announce(batch, dataloader_idx)
        elif self._fit is not None and self._fit.training.progress.evaluating:
            self._fit.training.enter(TRANSFER)
            self._fit.training.start_batch()

    @guarded
    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._stage is not None:
            self._stage.end_batch(batch)
        elif self._fit is not None and self._fit.training.progress.evaluating:
            self._fit.training.end_batch()

    @guarded
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.end_validation()
        elif self._stage is not None:
            self._stage.send_logged()

    @guarded
    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stage is not None:
            self._stage.begin()

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._stage is not None:
            self._stage.announce(batch, dataloader_idx)

    def on_test_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._stage is not None:
            self._stage.end_batch(batch)

    @guarded
    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        if self._stage is not None:
            self._stage.send_logged()

    on_predict_start = on_test_start
    on_predict_batch_start = on_test_batch_start
    on_predict_batch_end = on_test_batch_end

    @guarded
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.training.end_epoch(trainer.current_epoch)

    @guarded
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.send_logged()

    @guarded
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._stage is not None:
            self._stage.training.close(exception)
        fit = self._fit
        if fit is None or trainer.state.fn != "fit":
            return
        fit.error = exception
        # Later callbacks may still save an emergency checkpoint, which must not wait for our sinks.
        _internals.after_exception_hooks(fit.tools, trainer, lambda: fit.training.close(exception))

    @guarded
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._stage is not None:
            self._stage.training.close(None)
        fit = self._fit
        if fit is None or stage != "fit":
            return
        if not fit.started:
            # The Tuner's searches set up and tear down, but never start a fit.
            self._tuned_ns += fit.tools.tuning.total_ns
            fit.training.close(None, discard=True)
            return
        if not fit.training.progress.begun:
            self.on_train_start(trainer, pl_module)
        fit.training.close(None)
