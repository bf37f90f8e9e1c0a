"""One `Trainer.fit`, translated for `Training`."""

from __future__ import annotations

import os
from typing import Any

from .._core.categories import EVALUATION
from .._training import Frame, FrameworkLoggers, Job, TorchNorms, Training
from . import _internals
from ._batches import Batches
from ._learning import Learning
from ._profiler import tap_profiler
from ._settings import batch_splitter, describe_job, precision_of


class Fit:
    def __init__(self, training: Training, trainer: Any, module: Any) -> None:
        self.training = training
        self.started = False
        self.error: BaseException | None = None
        self._trainer, self._module = trainer, module
        self._logged = _internals.LoggedScalars(trainer, training.guard)
        self.learning = Learning(training, trainer, module)
        self.batches = Batches(training, trainer, module, self._logged)
        self._evaluation: Frame | None = None
        training.before_close.append(self._before_close)
        with training.guard("Tapping Lightning"):
            tap_profiler(training, trainer, self.batches)
            _internals.time_checkpoints(training, trainer)
            _internals.time_loader_set_up(training, trainer)
            _internals.time_validation(training, trainer)

    def start(self) -> None:
        self.started = True
        self.training.devices.follow(self._trainer.strategy.root_device)

    def begin(self) -> None:
        training, trainer = self.training, self._trainer
        if training.begun:
            return
        settings, precision = {}, None
        with training.guard("Describing the job"):
            settings, precision = describe_job(trainer), precision_of(trainer, training.guard)
        training.begin(
            Job(
                trainer.global_step,
                settings,
                precision,
                device=trainer.strategy.root_device,
                model=trainer.strategy.model,
                last_save=_internals.last_save(trainer),
                split_batch=batch_splitter(trainer.train_dataloader),
                window_values=self._window_values,
                count_parameters=lambda: TorchNorms.count_parameters(self._module.parameters()),
                surroundings=FrameworkLoggers(
                    list(trainer.loggers), lambda: _internals.logger_step(trainer), self._logged.has
                ),
            )
        )
        self.batches.activate()
        is_elsewhere = os.path.abspath(trainer.default_root_dir) != os.getcwd()
        if is_elsewhere and training.options.log_dir == "telemetry":
            training.guard.note(
                "This run's folder is under ./telemetry, and not in the Trainer's default_root_dir. "
                "Set log_dir to move it."
            )
        if training.options.save_on_preemption is not None:
            _internals.stop_after_batches(training, trainer)
        if training.ranks > 1:
            _internals.time_signal_broadcast(training, trainer)

    def start_validation(self) -> None:
        """Only needed where the validation loop's own `run` could not be timed."""
        if not self.training.evaluating:
            self._evaluation = self.training.enter(EVALUATION)

    def end_validation(self) -> None:
        evaluation, self._evaluation = self._evaluation, None
        self.training.leave(evaluation)
        if self.training.begun:
            self.send_logged()

    def send_logged(self) -> None:
        self.training.log(self._logged.new_epoch_values())

    def _window_values(self, is_last: bool) -> dict[str, Any]:
        logged = self._logged.last_step_values() if is_last else self._logged.step_values()
        return logged | self.learning.take(with_parameters=not is_last)

    def _before_close(self, status: str) -> None:
        if status == "completed" and self.batches.has_ended_one and not self._trainer.global_step:
            self.training.guard.note(
                "Batches ran, but `global_step` never moved, so there are no steps, rates or windows. "
                "Lightning counts only the optimizers that `self.optimizers()` wraps."
            )
