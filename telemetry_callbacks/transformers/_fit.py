"""One `Trainer.train`, translated for `Training`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .._core.categories import DATA_LOADING, EVALUATION, TRAINING_PREPARATION
from .._core.guard import guarded
from .._training import (
    FETCH,
    PEERS,
    FitCall,
    Frame,
    FrameworkLoggers,
    Instrumentation,
    Job,
    TorchNorms,
    Training,
    around,
    is_a,
    on_error,
)
from .._training.held_time import HeldTime
from ._preemption import TrainerStops
from ._saves import TrainerSaves
from ._settings import describe_job, precision_of, sequence_shards
from ._steps import TrainerSteps

# Each of these has a metric of ours already, or sums up the whole fit.
_NOT_FORWARDED = frozenset(
    {"loss", "grad_norm", "learning_rate", "epoch", "total_flos", "train_loss", "train_runtime"}
    | {"train_samples_per_second", "train_steps_per_second", "train_tokens_per_second"}
)


def callback_kind(callback: object) -> str | None:
    if type(callback).__name__ == "DefaultFlowCallback":  # it only sets flags, in every step
        return None
    return "logger" if type(callback).__module__.startswith("transformers.integrations") else "callback"


class TrainerFit:
    """Translates one call of `Trainer.train` for `Training`."""

    def __init__(
        self,
        training: Training,
        tools: Instrumentation,
        trainer: Any,
        call: FitCall,
        begin: Callable[[], None],
        end: Callable[..., None],
        store_state: Callable[[Any], None],
    ) -> None:
        self.training, self.tools, self.trainer, self.call = training, tools, trainer, call
        tools.patches.on_undo(call.release)
        self._begin, self._end, self._guard = begin, end, tools.guard
        self._steps = TrainerSteps(training, tools, trainer)
        self._wrap, handler = self._steps.wrap, trainer.callback_handler
        self._evaluation_fetch: Frame | None = None
        self._epoch = self._first_step = 0
        self._stops: TrainerStops | None = None
        self._trial: HeldTime | None = None  # a first step, whose batch size may yet prove too large
        with tools.guard("Tapping the Trainer"):
            saves = TrainerSaves(training, tools, trainer, self._wrap, lambda: store_state(trainer.state))
            self._tap_evaluation()
            tools.hooks.wrap_dispatch(handler, "call_event", "TrainerCallback", callback_kind)
            # After every callback's hook: one may start a W&B run, and one may still be saving at the end.
            self._wrap(
                handler, "on_train_begin", around(after=self._begin_and_catch_up), "no step is recorded"
            )
            ending = around(saves.book_last_deletion, lambda: saves.after_last_push(end))
            self._wrap(handler, "on_train_end", ending, "the end is unseen")
            if tools.options.save_on_preemption is not None:
                self._stops = TrainerStops(training, tools, trainer, saves)

    def begin(self) -> None:
        """Describe the job and tap its steps. `auto_find_batch_size` calls it again for a smaller batch."""
        training, tools, trainer = self.training, self.tools, self.trainer
        settings, precision = {}, None
        with tools.guard("Describing the job"):
            settings, precision = describe_job(trainer), precision_of(trainer)
        if training.progress.begun:
            tools.tuning.stop("auto_find_batch_size")
            training.begin(Job(self._first_step, settings, precision))
            return
        self._first_step = trainer.state.global_step
        training.begin(
            Job(
                self._first_step,
                settings,
                precision,
                device=trainer.args.device,
                model=getattr(trainer, "model_wrapped", trainer.model),
                first_axis_is_samples=True,
                may_know_pad_id=[trainer.data_collator, trainer.processing_class],
                sequence_shards=sequence_shards(trainer),
                why_no_flop_count=self._steps.why_no_flop_count,
                window_values=self._steps.window_values,
                framework_loggers=FrameworkLoggers(wandb_step_key=_wandb_step_key(trainer)),
                last_save=self._stops.last_save if self._stops else None,
                count_parameters=lambda: TorchNorms.count_parameters(trainer.model.parameters()),
                before_close=lambda status: self._end_trial(),
            )
        )
        self._steps.tap()
        if trainer.args.auto_find_batch_size:
            self._wrap(
                trainer.callback_handler, "on_step_end", around(self._end_trial), "no step is recorded"
            )
        if self._stops is not None:
            self._stops.begin()
        if hasattr(loader := trainer.callback_handler.train_dataloader, "set_epoch"):
            self._wrap(loader, "set_epoch", tools.timed(DATA_LOADING), "`set_epoch` counts as `other`")
        if training.progress.ranks > 1:
            otherwise = "the ranks' wait to add up their labels counts as `data_loading`"
            self._wrap(trainer.accelerator, "gather", tools.timed(PEERS, self._is_between_batches), otherwise)

    def start_epoch(self) -> None:
        self._epoch = int(self.trainer.state.epoch or 0)
        self._steps.start_epoch()
        if self.trainer.args.auto_find_batch_size and self.training.progress.step == self._first_step:
            self._trial = self._trial or self.tools.hold_time()

    def end_epoch(self) -> None:
        if self._stops is not None:
            self._stops.end_epoch()
        self.training.end_epoch(self._epoch)

    def end_evaluation_batch(self) -> None:
        if self.training.progress.evaluating:
            self.training.end_batch()
            self._await_evaluation_batch()

    def send_logged(self, logs: Mapping[str, Any]) -> None:
        if values := {
            k: v for k, v in logs.items() if k not in _NOT_FORWARDED and isinstance(v, int | float)
        }:
            self.training.record(values, averaged=False)

    def note_late_start(self) -> None:
        if self.trainer.state.global_step:
            self.tools.guard.note(
                "Restoring counts as `startup`, since the Trainer was not told of the callback. Use "
                "Trainer(callbacks=[...]) or trainer.add_callback to have that timed."
            )

    def ending_on_error(self, original: Callable[..., Any]) -> Callable[..., Any]:
        return on_error(self._end_unless_retried)(original)

    def _begin_and_catch_up(self) -> None:
        self._begin()
        if self._stops is not None:
            self._stops.catch_up()

    def _end_unless_retried(self, error: BaseException) -> None:
        # A batch that was too large from the start is part of the set-up, and no failed attempt.
        starts_over = self._will_retry(error)
        if not starts_over or self.training.progress.step > self._first_step:
            self._end(error, starts_over)
        elif self.training.progress.begun:
            self._end_trial(has_failed=True)
            self.tools.tuning.start()

    @guarded
    def _end_trial(self, *, has_failed: bool = False) -> None:
        """Book the first step as it was, or as tuning if `auto_find_batch_size` is to try a smaller one."""
        trial, self._trial = self._trial, None
        if trial is not None:
            trial.release(TRAINING_PREPARATION if has_failed else None)
            if has_failed:
                self.tools.tuning.report("auto_find_batch_size", self.tools.now_ns() - trial.since_ns)

    def _is_between_batches(self, *_: Any, **__: Any) -> bool:
        progress = self.training.progress
        return not (progress.in_batch or progress.evaluating or progress.in_custom_phase)

    @guarded
    def _will_retry(self, error: BaseException) -> bool:
        from accelerate.utils.memory import should_reduce_batch_size

        self._steps.abandon_batch()
        can_retry = self.trainer.args.auto_find_batch_size and self.trainer._train_batch_size > 1
        return bool(can_retry and should_reduce_batch_size(error))

    def _tap_evaluation(self) -> None:
        trainer = self.trainer
        for name in ("evaluate", "predict"):
            self._wrap(trainer, name, self.tools.timed(EVALUATION), "evaluation counts as `other`")
        unseen = "evaluation has no input figures"
        self._wrap(trainer, "evaluation_loop", around(self._await_evaluation_batch), unseen)
        self._wrap(trainer, "prediction_step", around(self._start_evaluation_batch), unseen)

    def _await_evaluation_batch(self) -> None:
        # With `batch_eval_metrics`, the user's metrics run in the same gap as the fetch.
        if self.training.progress.evaluating and not self.trainer.args.batch_eval_metrics:
            self._evaluation_fetch = self.training.enter(FETCH)

    def _start_evaluation_batch(self) -> None:
        fetch, self._evaluation_fetch = self._evaluation_fetch, None
        if self.training.progress.evaluating:
            self.training.leave(fetch)
            self.training.start_batch()


def _wandb_step_key(trainer: Any) -> str | None:
    """Give the axis of Transformers' own W&B callback, which never passes `step=`, if it is in use."""
    callbacks = trainer.callback_handler.callbacks
    return "train/global_step" if any(is_a(callback, "WandbCallback") for callback in callbacks) else None
