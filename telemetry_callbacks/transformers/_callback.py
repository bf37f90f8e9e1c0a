"""The Trainer's hooks, passed on to the fit or stage in progress."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from .._core.categories import CHECKPOINT_RESTORE
from .._core.guard import guarded
from .._training import FitCall, FitStart, World, find_frame, find_owner, wrap_for_good
from .._training.telemetry import Telemetry, open_training
from ._fit import TrainerFit
from ._preemption import pass_over_unfinished
from ._stage import TrainerStage

if TYPE_CHECKING:

    class _Callback: ...

else:
    try:
        from transformers import TrainerCallback as _Callback
    except ModuleNotFoundError as error:
        raise ImportError(
            f'This callback needs Transformers: pip install "telemetry-callbacks[transformers]" ({error})'
        ) from error

# Not the class's name, under which `restore_callback_states_from_checkpoint` would replace this object.
_STATE_KEY = "telemetry_callbacks"


class TelemetryCallback(Telemetry, _Callback):
    """The callback for Hugging Face: add it to `Trainer(callbacks=[...])`.

    It takes the options of `Telemetry`.
    """

    _starts_itself = False
    _fit: TrainerFit | None = None
    _stage: TrainerStage | None = None
    _is_attached = False

    # `Trainer.add_callback` calls no hook, and the next one comes after the restore. But it makes the
    # callback if it is given the class, and otherwise asks for the callback's class. Neither needs a patch.

    def __new__(cls, *_: Any, **__: Any) -> Any:
        callback = super().__new__(cls)
        if (trainer := _trainer_that_adds(sys._getframe().f_back)) is not None:
            callback._wrap_for_good(trainer)
        return callback

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if (trainer := _trainer_that_adds(sys._getframe().f_back)) is not None:
            self._join(trainer)
        return type(self)

    @guarded
    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (trainer := self._attach("__init__", state)) is not None:
            self._join(trainer)

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A callback that was put straight into the handler's list first sees its trainer here.
        trainer = None if self._fit_of(state) else self._attach("train", state)
        if trainer is not None and (fit := self._open(trainer)) is not None:
            fit.note_late_start()
            self._begin()

    @guarded
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (fit := self._fit_of(state)) is not None:
            fit.start_epoch()

    @guarded
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (fit := self._fit_of(state)) is not None:
            fit.end_epoch()

    @guarded
    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (fit := self._fit_of(state)) is not None:
            fit.end_evaluation_batch()
        elif self._fit is None and self._stage is None and self._options.enabled and not self._is_attached:
            self._attach("evaluation_loop", state)
            self._guard.warn(
                "added late",
                "This evaluation or prediction is not recorded, since the Trainer was not told of the "
                "callback. Use Trainer(callbacks=[...]) or trainer.add_callback.",
            )

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if (fit := self._fit_of(state)) is not None:
            fit.send_logged(logs or {})

    def _fit_of(self, state: Any) -> TrainerFit | None:
        """Give the open fit if `state` is its trainer's.

        Another trainer may share this callback, and evaluate in the midst of the fit.
        """
        fit = self._fit
        return fit if fit is not None and fit.trainer.state is state else None

    def _attach(self, method: str, state: Any) -> Any:
        """Find the trainer on the stack, wrap it and give it.

        Hooks are not given their trainer, and none comes before a restore or after an exception.
        """
        self._is_attached = True
        if not self._options.enabled:
            return None
        if (trainer := find_owner(method, lambda owner: getattr(owner, "state", None) is state)) is None:
            self._guard.warn("no trainer", "The Trainer could not be found, so it may go unrecorded.")
            return None
        self._wrap_for_good(trainer)
        return trainer

    @guarded
    def _join(self, trainer: Any) -> None:
        """Get ready for the calls of a trainer that has just been given this callback."""
        if self._options.enabled:
            self._wrap_for_good(trainer)
            if (folder := self._options.save_on_preemption) is not None and "train" not in vars(trainer):
                pass_over_unfinished(trainer, folder)

    def _wrap_for_good(self, trainer: Any) -> None:
        self._is_attached = True
        wrap_for_good(trainer, "_load_from_checkpoint", self._restoring)
        wrap_for_good(trainer, "_inner_training_loop", self._running)
        # Not `evaluate` or `predict`: in `Trainer(...).predict(data)`, only a method keeps the trainer.
        wrap_for_good(trainer, "evaluation_loop", self._evaluating)

    def _restoring(self, trainer: Any, load: Callable[..., Any]) -> Callable[..., Any]:
        fit = self._open(trainer)
        return load if fit is None else fit.ending_on_error(fit.tools.timed(CHECKPOINT_RESTORE)(load))

    def _running(self, trainer: Any, loop: Callable[..., Any]) -> Callable[..., Any]:
        return loop if (fit := self._open(trainer)) is None else fit.ending_on_error(loop)

    def _evaluating(self, trainer: Any, loop: Callable[..., Any]) -> Callable[..., Any]:
        def evaluation_loop(*args: Any, **kwargs: Any) -> Any:
            is_prediction = kwargs.get("description") == "Prediction"
            stage = self._open_stage(trainer, "predict" if is_prediction else "validate")
            return loop(*args, **kwargs) if stage is None else stage.run(loop, *args, **kwargs)

        return evaluation_loop

    @guarded
    def _open_stage(self, trainer: Any, stage: str) -> TrainerStage | None:
        """Open a stage for an evaluation or prediction.

        Give None inside a fit, of which an evaluation is a part.
        """
        args, callbacks = trainer.args, trainer.callback_handler.callbacks
        if self not in callbacks:
            return None
        world = World(args.process_index, args.world_size, args.local_process_index)
        if opened := open_training(self, FitStart("transformers", world, stage=stage), callbacks):
            self._stage = TrainerStage(*opened, trainer)
            return self._stage
        return None

    @guarded
    def _open(self, trainer: Any) -> TrainerFit | None:
        """The fit of this trainer's present call of `train`, if this callback is to record it."""
        if self._fit is not None and (error := self._find_abandonment()) is not None:
            self._fit.training.close(error)
        if self._fit is not None:
            return self._fit_of(trainer.state)
        args, callbacks = trainer.args, trainer.callback_handler.callbacks
        frame = find_frame("train", lambda owner: owner is trainer)
        if frame is None or self not in callbacks:
            return None
        world = World(args.process_index, args.world_size, args.local_process_index)
        start = FitStart(
            "transformers", world, checkpoint_folder=args.output_dir, find_abandonment=self._find_abandonment
        )
        if opened := open_training(self, start, callbacks):
            self._fit = TrainerFit(
                *opened, trainer, FitCall(frame), self._begin, self._end_fit, self._store_state
            )
        return self._fit

    @guarded
    def _begin(self) -> None:
        if (fit := self._fit) is not None:
            state = fit.trainer.state
            if isinstance(saved := state.stateful_callbacks.get(_STATE_KEY), dict):
                self.load_state_dict(saved)
            fit.begin()

    def _end_fit(self, error: BaseException | None, starts_over: bool = False) -> None:
        if self._fit is not None:
            self._fit.training.close(error)
        if starts_over:
            self.load_state_dict({"run_name": self.state_dict().get("run_name")})

    def _find_abandonment(self) -> BaseException | None:
        return None if (fit := self._fit) is None else fit.call.find_abandonment()

    @guarded
    def _store_state(self, state: Any) -> None:
        state.stateful_callbacks[_STATE_KEY] = self.state_dict()


def _trainer_that_adds(caller: FrameType | None) -> Any:
    """Give the trainer whose `add_callback` has led to a call from this frame, or None."""
    if caller is None or caller.f_code.co_name != "add_callback":
        return None
    return find_owner("add_callback", lambda owner: hasattr(owner, "callback_handler"))
