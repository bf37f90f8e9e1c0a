"""The learning rate and the norms, each read where Lightning has its true value."""

from __future__ import annotations

from typing import Any

from .._core import metrics
from .._core.guard import guarded
from .._training import Instrumentation, Progress, TorchNorms, is_a, snapshot
from . import _internals

# These hold only their shard of each gradient, as a plain tensor that would give a wrong norm.
_HIDING_STRATEGIES = ("FSDPStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy")


class LightningLearning:
    """Collects a window's learning rate and norms.

    With several optimizers, the figures are the first one's.
    """

    def __init__(self, progress: Progress, tools: Instrumentation, trainer: Any, module: Any) -> None:
        self._progress, self._trainer, self._module = progress, trainer, module
        self._strategy, self._guard = trainer.strategy, tools.guard
        log_norms = tools.options.log_norms
        self._norms = norms = TorchNorms(log_norms, tools.guard)
        self._rate: Any = None
        self._last_step = trainer.max_steps if trainer.max_steps > 0 else None
        self.is_last_step = False
        if norms.wanted and is_a(trainer.strategy, *_HIDING_STRATEGIES):
            norms.wanted = False
            tools.guard.note("This strategy hides the full gradients and parameters, so there are no norms.")
        elif log_norms is None and trainer.strategy.root_device.type == "xla":
            norms.wanted = False
            tools.guard.note("On XLA the norms would recompile the step: set log_norms=True for them.")

    @guarded
    def before_step(self, optimizer: Any, /) -> None:
        optimizers = self._strategy.optimizers
        if (len(optimizers) > 1 and optimizer is not optimizers[0]) or not optimizer.param_groups:
            return
        # After the step, the scheduler has moved on to the next step's rate.
        rate = optimizer.param_groups[0].get("lr")
        self._rate = rate if type(rate) is float else snapshot(rate)
        reaches = self._progress.step + len(optimizers)
        if reaches >= self._progress.window_end or reaches == self._last_step or self._trainer.is_last_batch:
            self._measure_gradients(optimizer, reaches)

    def _measure_gradients(self, optimizer: Any, reaches: int) -> None:
        """Measure the gradients' norm, if the step that `reaches` this count ends a window or the fit."""
        trainer, progress = self._trainer, self._progress
        if not (self._norms.wanted and progress.begun):
            return
        self.is_last_step = reaches == self._last_step or (
            trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        )
        if (self.is_last_step or reaches >= progress.window_end) and not self._norms.has_gradients:
            self._norms.measure_gradients(optimizer, _internals.gradient_scale(trainer, optimizer))

    def take(self, *, with_parameters: bool) -> dict[str, Any]:
        if with_parameters and self._norms.wanted:
            self.measure_parameters()
        return {**self._norms.take(), metrics.LEARNING_RATE: self._rate}

    @guarded
    def measure_parameters(self) -> None:
        """Measure the parameters' norm.

        It is also called after the last step: by the fit's end, the model may have left its device.
        """
        self.is_last_step = False
        self._norms.measure_parameters(self._module.parameters())
