"""Keras's hooks, passed on to the fit or stage in progress.

There is no batch-end hook on purpose: overriding one makes Keras wait for the device after every step.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._core.guard import guarded
from .._training import FitCall, FitStart
from .._training.telemetry import Telemetry, open_training
from . import _internals
from ._fit import KerasFit
from ._settings import backup_folder, checkpoint_folder
from ._stage import KerasStage

if TYPE_CHECKING:

    class _Callback:
        def set_model(self, model: Any) -> None: ...

else:
    try:
        from keras.callbacks import Callback as _Callback
    except ModuleNotFoundError as error:
        raise ImportError(
            'This callback needs Keras 3 and the backend that KERAS_BACKEND names: pip install "telemetry-'
            f'callbacks[keras]" and one of jax, torch and tensorflow ({error})'
        ) from error


class TelemetryCallback(Telemetry, _Callback):
    """The callback for Keras 3: add it to `model.fit(callbacks=[...])`.

    It takes the options of `Telemetry`.
    """

    params: dict[str, Any] | None
    _starts_itself = False
    _fit: KerasFit | None = None
    _stage: KerasStage | None = None
    # Keras's `self.model` writes all of JAX's state back to the variables whenever it is read.
    _model: Any

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_model": None}

    def _implements_train_batch_hooks(self) -> bool:
        """Say that this callback has no batch hooks.

        Keras 2 asks every callback these, and would fail before `set_model` could say what is wrong.
        """
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks

    @guarded
    def set_model(self, model: Any) -> None:
        super().set_model(model)
        if problem := _internals.why_unsupported(_internals.unwrapped(model)):
            self._guard.warn("unsupported", problem)
            return
        # This comes before any callback's `on_train_begin`, where BackupAndRestore loads its weights.
        if self._options.enabled and (call := _internals.find_call()).frame is not None:
            self._open(call)

    @guarded
    def on_train_begin(self, logs: Any = None) -> None:
        if self._options.enabled and not _internals.why_unsupported(_internals.unwrapped(self._model)):
            self._open(_internals.find_call())

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.begin(epoch, self.params or {})
            self._fit.start_epoch(epoch, self.params or {})

    @guarded
    def on_test_begin(self, logs: Any = None) -> None:
        if self._fit is not None and (self._fit.call.is_running or not self._fit.follows_callbacks):
            self._fit.start_validation()
        else:
            self._open_stage("evaluate", "test")

    @guarded
    def on_test_end(self, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.end_validation()
        elif self._stage is not None:
            self._stage.end({f"test_{name}": value for name, value in (logs or {}).items()})

    @guarded
    def on_predict_begin(self, logs: Any = None) -> None:
        self._open_stage("predict", "predict")

    @guarded
    def on_predict_end(self, logs: Any = None) -> None:
        if self._stage is not None:
            self._stage.end({})

    @guarded
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.end_epoch(epoch, logs or {})

    @guarded
    def on_train_end(self, logs: Any = None) -> None:
        fit = self._fit
        if fit is not None:
            with self._guard("Starting the count"):
                fit.begin(0, self.params or {})
            if not fit.follows_callbacks:
                fit.training.close(None)

    def _open_stage(self, method: str, stage: str) -> None:
        model = _internals.unwrapped(self._model)
        if not self._options.enabled or _internals.why_unsupported(model):
            return
        if (call := _internals.find_call(method)).frame is None:
            return
        stage_call = FitCall(call.frame)
        start = FitStart("keras", stage=stage, find_abandonment=stage_call.find_abandonment)
        if opened := open_training(self, start, call.callbacks):
            self._stage = KerasStage(*opened, model, call, stage_call, stage)
            self._stage.begin(call, self.params or {})

    def _open(self, call: _internals.KerasCall) -> None:
        if self._fit is not None:
            if self._fit.call.is_running:
                return
            self._fit.training.close(
                self._fit.call.find_abandonment() or RuntimeError("the last fit never ended")
            )
        model, fit_call = _internals.unwrapped(self._model), FitCall(call.frame)
        fit_start = FitStart(
            "keras",
            job_folder=backup_folder(call.callbacks),
            checkpoint_folder=checkpoint_folder(call.callbacks),
            find_abandonment=fit_call.find_abandonment,
        )
        if model is not None and (opened := open_training(self, fit_start, call.callbacks)):
            self._fit = KerasFit(*opened, model, call, fit_call)
