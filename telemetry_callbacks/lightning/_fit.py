"""One `Trainer.fit`, translated for `Training`."""

from __future__ import annotations

import functools
import os
from typing import Any

from .._core.categories import EVALUATION
from .._training import (
    DEFAULT_LOG_DIR,
    TRANSFER,
    Frame,
    FrameworkLoggers,
    Instrumentation,
    Job,
    TorchNorms,
    Training,
)
from . import _internals
from ._batches import Batches
from ._learning import LightningLearning
from ._preemption import LightningStops
from ._profiler import Calls, nothing, tap_profiler
from ._settings import describe_job, planned_steps, precision_of
from ._tuning import time_searches


class LightningFit:
    """Translates one call of Lightning's `fit` for `Training`."""

    def __init__(self, training: Training, tools: Instrumentation, trainer: Any, module: Any) -> None:
        self.training, self.tools = training, tools
        self.started = False
        self.error: BaseException | None = None
        self._trainer, self._module = trainer, module
        self._logged = _internals.LoggedScalars(trainer, tools.guard)
        self.learning = LightningLearning(training.progress, tools, trainer, module)
        self.batches = Batches(training, tools, trainer, module, self._logged)
        self._evaluation: Frame | None = None
        self._batches_in_epoch = 0
        self.stops: LightningStops | None = None
        with tools.guard("Tapping Lightning"):
            if tools.options.save_on_preemption is not None:
                self.stops = LightningStops(training, tools, trainer)
            self._tap_profiler()
            _internals.time_checkpoints(tools, trainer)
            _internals.time_loader_set_up(training, tools, trainer)
            _internals.time_validation(tools, trainer)
            time_searches(tools, trainer)

    def start(self) -> None:
        self.started = True
        self.tools.follow_device(self._trainer.strategy.root_device)

    def begin(self) -> None:
        training, tools, trainer = self.training, self.tools, self._trainer
        if training.progress.begun:
            return
        settings, precision = {}, None
        with tools.guard("Describing the job"):
            settings, precision = describe_job(trainer), precision_of(trainer, tools.guard)
        training.begin(
            Job(
                trainer.global_step,
                settings,
                precision,
                device=trainer.strategy.root_device,
                model=trainer.strategy.model,
                last_save=self.stops.last_save if self.stops else None,
                may_know_pad_id=[trainer.datamodule],
                before_close=self._before_close,
                window_values=self._window_values,
                count_parameters=lambda: TorchNorms.count_parameters(self._module.parameters()),
                framework_loggers=FrameworkLoggers(
                    list(trainer.loggers), lambda: _internals.logger_step(trainer), self._logged.has
                ),
            )
        )
        self.batches.activate()
        self._batches_in_epoch = trainer.num_training_batches
        is_elsewhere = os.path.abspath(trainer.default_root_dir) != os.getcwd()
        if is_elsewhere and tools.options.log_dir == DEFAULT_LOG_DIR:
            tools.guard.note(
                "This run's folder is under ./telemetry, and not in the Trainer's default_root_dir. "
                "Set log_dir to move it."
            )
        if self.stops is not None:
            self.stops.begin()
        if training.progress.ranks > 1:
            _internals.time_signal_broadcast(tools, trainer)

    def start_epoch(self) -> None:
        """Send the last epoch's values, and plan anew if a reloaded loader has another length."""
        self.send_logged()
        trainer = self._trainer
        if self.training.progress.begun and trainer.num_training_batches != self._batches_in_epoch:
            self._batches_in_epoch = trainer.num_training_batches
            total = planned_steps(trainer, trainer.current_epoch, trainer.global_step)
            self.training.begin(Job(0, {"total_steps": total}))

    def start_validation(self) -> None:
        """Enter evaluation, where the validation loop's own `run` could not be timed."""
        if not self.training.progress.evaluating:
            self._evaluation = self.training.enter(EVALUATION)

    def end_validation(self) -> None:
        evaluation, self._evaluation = self._evaluation, None
        self.training.leave(evaluation)
        if self.training.progress.begun:
            self.send_logged()

    def send_logged(self) -> None:
        self.training.record(self._logged.new_epoch_values(), averaged=False)

    def _tap_profiler(self) -> None:
        batches = self.batches
        by_ending: dict[str, Calls] = {
            "].train_dataloader_next": (batches.start_fetch, batches.end_fetch),
            ".val_next": (batches.start_fetch, batches.stop_waiting),
            # From the fetch on, as the module's transfer hooks run on both sides of the action.
            ".batch_to_device": (nothing, functools.partial(self.training.enter, TRANSFER)),
            ".training_step": (batches.start_forward, nothing),
        }
        by_name = {
            "run_training_epoch": (batches.start_pass, batches.end_pass),
            "run_training_batch": (batches.start_work, batches.end_work),
            "optimizer_step": (nothing, batches.end_manual_step),
            "save_checkpoint": (batches.start_save, batches.end_save),
        }
        tap_profiler(self.tools, self._trainer, by_ending, by_name)

    def _window_values(self, is_last: bool) -> dict[str, Any]:
        logged = self._logged.last_step_values() if is_last else self._logged.step_values()
        return logged | self.learning.take(with_parameters=not is_last)

    def _before_close(self, status: str) -> None:
        if status == "completed" and self.batches.has_ended_one and not self._trainer.global_step:
            self.tools.guard.note(
                "Batches ran, but `global_step` never moved, so there are no steps, rates or windows. "
                "Lightning counts only the optimizers that `self.optimizers()` wraps."
            )
