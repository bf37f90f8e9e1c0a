"""Times and counts the Trainer's batches.

This is the hot path. Hooks see no batch, and run in the callbacks' order, so the work itself is wrapped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from .._core import metrics
from .._core.guard import guarded
from .._training import (
    BACKWARD,
    COMPUTE,
    FETCH,
    FORWARD,
    OPTIMIZER,
    BatchCounts,
    BatchResult,
    Frame,
    Instrumentation,
    Job,
    TorchNorms,
    Training,
    around,
    detached,
    find_frame,
    snapshot,
)
from ._recipes import recipe_for
from ._settings import formula_for

_Call = Callable[..., Any]
_DIFFERS = "This Transformers differs, so {}."


class TrainerSteps:
    """Wraps the Trainer's fetches, batches and steps for `Training`.

    A batch lasts from `training_step` until the callbacks are told of its end.
    """

    def __init__(self, training: Training, tools: Instrumentation, trainer: Any) -> None:
        self._training, self._trainer, self._guard = training, trainer, tools.guard
        self._tools = tools
        self._recipe = recipe_for(training, tools, trainer)
        self.why_no_flop_count = self._recipe.why_no_flop_count
        self._batch: Frame | None = None
        self._tapped_ns = 0
        self._has_own_loop = False  # the trainer makes its steps without `training_step`
        self._norms = TorchNorms(tools.options.log_norms, tools.guard)
        self._flops: _Call | None = None
        self._measured: BatchCounts | None = None
        self._rate: Any = None
        self._loss = self._gradient_norm = None

    def wrap(self, target: Any, name: str, wrapper: Callable[[_Call], _Call], otherwise: str) -> None:
        self._tools.patches.wrap(target, name, wrapper, _DIFFERS.format(otherwise))

    def tap(self) -> None:
        trainer, handler, wrap = self._trainer, self._trainer.callback_handler, self._wrap_directly
        wrap(trainer, "get_batch_samples", self._fetching, "input wait is inside `other`")
        wrap(trainer, "training_step", self._stepping, "steps are not timed")
        wrap(trainer.accelerator, "backward", self._going_backward, "backward counts as forward")
        wrap(handler, "on_substep_end", around(self._end_batch), "steps are not timed")
        wrap(handler, "on_step_end", self._ending_step, "steps are not counted")
        self._tapped_ns = self._tools.now_ns()
        self._has_own_loop = find_frame("_inner_training_loop", lambda owner: owner is trainer) is None
        with self._guard("Timing the parts of the step"):
            self._recipe.tap()
        self._go_on()
        if self._norms.wanted:
            wrap(trainer.accelerator, "clip_grad_norm_", self._keeping_norm, "there is no gradient norm")
            if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.args.device.type == "xla":
                self._norms.wanted = False
                self._guard.note("With DeepSpeed, FSDP or XLA, there is no norm of the parameters.")

    def start_epoch(self) -> None:
        self._training.start_pass(self._trainer.callback_handler.train_dataloader)
        if self._tools.options.flops_per_batch is None and not self.why_no_flop_count:
            # Anew, since fine-tuning unfreezes layers between epochs.
            self._flops = formula_for(self._trainer, self._guard.note)

    def abandon_batch(self) -> None:
        self._training.leave(self._batch)

    def window_values(self, is_last: bool) -> dict[str, Any]:
        """Give a window's learning rate and norms, without the parameters' for the last.

        By the fit's end, the best checkpoint may have replaced the parameters.
        """
        if not is_last:
            self._measure_parameters()
        values = {metrics.LEARNING_RATE: self._rate, metrics.GRAD_NORM: detached(self._gradient_norm)}
        return self._norms.take() | values

    def _wrap_directly(
        self, target: Any, name: str, wrapper: Callable[[_Call], _Call], otherwise: str
    ) -> None:
        self._tools.patches.wrap(target, name, wrapper, _DIFFERS.format(otherwise), direct=True)

    def _fetching(self, get_batch_samples: _Call) -> _Call:
        def fetch(*args: Any, **kwargs: Any) -> Any:
            token = self._training.enter(FETCH)
            try:
                return get_batch_samples(*args, **kwargs)
            finally:
                self._training.leave(token)

        return fetch

    def _ending_step(self, tell_callbacks: _Call) -> _Call:
        def on_step_end(*args: Any, **kwargs: Any) -> Any:
            self._end_step()
            control = tell_callbacks(*args, **kwargs)
            if self._has_own_loop:
                self._go_on()
            return control

        return on_step_end

    def _stepping(self, training_step: _Call) -> _Call:
        def step(*args: Any, **kwargs: Any) -> Any:
            self._start_batch(args[1] if len(args) > 1 else kwargs.get("inputs"))
            loss = training_step(*args, **kwargs)
            self._end_passes(loss)
            return loss

        return step

    def _going_backward(self, backward: _Call) -> _Call:
        def marked_backward(loss: Any, *args: Any, **kwargs: Any) -> Any:
            self._training.mark(COMPUTE if self._has_own_loop else BACKWARD, loss)
            return backward(loss, *args, **kwargs)

        return marked_backward

    def _keeping_norm(self, clip: _Call) -> _Call:
        """Wrap `clip_grad_norm_` to keep its result.

        The Trainer has the norm worked out anyway, unscaled and across shards.
        """

        def clip_and_keep(*args: Any, **kwargs: Any) -> Any:
            norm = self._gradient_norm = clip(*args, **kwargs)
            return norm

        return clip_and_keep

    @guarded
    def _start_batch(self, batch: Any, /) -> None:
        if self._has_own_loop:
            self._has_own_loop = False
            self.abandon_batch()
        measured = self._measured = self._recipe.count(batch)
        self._batch = self._training.start_batch(FORWARD)
        if self._flops is not None and measured is not None:
            self._measured = replace(measured, flops=self._flops(batch))

    @guarded
    def _end_passes(self, loss: Any, /) -> None:
        trainer = self._trainer
        self._loss, self._measured = loss, self._recipe.recount(self._measured)
        if trainer.accelerator.sync_gradients:
            self._training.mark(OPTIMIZER)
            # After the step, the scheduler has moved on to the next step's rate.
            rate = trainer.optimizer.param_groups[0].get("lr")
            self._rate = rate if type(rate) is float else snapshot(rate)

    @guarded
    def _end_batch(self, step: int | None = None, /) -> None:
        trainer, loss, self._loss = self._trainer, self._loss, None
        # The losses of a step's batches add up to the step's.
        batches = getattr(trainer, "current_gradient_accumulation_steps", None)
        factor = batches or trainer.args.gradient_accumulation_steps
        self._training.end_batch(BatchResult((self._measured,), step, loss, factor))

    @guarded
    def _end_step(self) -> None:
        state = self._trainer.state
        if self._has_own_loop or self._batch is None:
            self._end_own_step()
        self._end_batch(state.global_step)
        if state.global_step == state.max_steps:
            self._measure_parameters()

    def _end_own_step(self) -> None:
        """Prepare to end a step of a trainer such as TRL's PPO, which tells only of each step's end."""
        if self._batch is None:
            self._training.enter(COMPUTE, self._tapped_ns)
            self._batch = self._training.start_batch()
        self._has_own_loop, self._measured = True, self._tools.count(None)
        self._training.begin(Job(0, {"hidden_input": True}))
        self._guard.note(
            f"{type(self._trainer).__name__} does not call training_step, so all time from one step's end "
            "to the next counts as the step, with its waits for input. Samples and tokens are unknown, "
            "unless samples_per_batch and tokens_per_batch give them."
        )

    @guarded
    def _go_on(self) -> None:
        """Start the next step of a trainer's own loop, once the callbacks have heard of the last."""
        state = self._trainer.state
        if self._has_own_loop and state.global_step != state.max_steps:
            self._batch = self._training.start_batch()

    def _measure_parameters(self) -> None:
        if self._norms.wanted:
            self._norms.measure_parameters(self._trainer.model.parameters())
