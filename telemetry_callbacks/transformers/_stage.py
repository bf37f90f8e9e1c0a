"""Translates one dataset's `evaluate` or `predict` outside a fit for `Training`. Each batch is a step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec import structs

from .._core.guard import guarded
from .._training import (
    FETCH,
    BatchCounts,
    BatchResult,
    Frame,
    Instrumentation,
    Job,
    TorchNorms,
    Training,
    UserPhase,
    around,
)
from ._fit import callback_kind
from ._settings import data_parallel_size, describe_stage, precision_of


class TrainerStage:
    """Translates one call of the Trainer's `evaluation_loop` outside a fit for `Training`.

    The Trainer has no hook around a fetch, so that is the time between two batches.
    """

    def __init__(self, training: Training, tools: Instrumentation, trainer: Any) -> None:
        self.training, self.trainer = training, trainer
        self._tools, self._guard = tools, tools.guard
        self._fetch: Frame | None = None
        self._counts: BatchCounts | None = None
        with tools.guard("Tapping the Trainer"):
            handler = trainer.callback_handler
            tools.hooks.wrap_dispatch(handler, "call_event", "TrainerCallback", callback_kind)
            self._wrap(trainer, "prediction_step", self._predicting)
            self._wrap(handler, "on_prediction_step", around(self._end_batch, self._await_batch))
            if trainer.compute_metrics is not None:
                self._wrap(trainer, "compute_metrics", tools.timed(UserPhase("compute_metrics")))

    def run(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the Trainer's `evaluation_loop`. The stage ends with it, however that is."""
        self._begin(args[0] if args else kwargs.get("dataloader"))
        try:
            output = loop(*args, **kwargs)
        except BaseException as error:
            self.training.close(error)
            raise
        self._stop_waiting()
        self._keep_results(output)
        self.training.close(None)
        return output

    @guarded
    def _keep_results(self, output: Any) -> None:
        if not self.training.progress.step:
            self._guard.note("No batch was seen: this Trainer has a loop of its own, or had no data.")
        results = getattr(output, "metrics", None) or {}
        self.training.record({k: v for k, v in results.items() if isinstance(v, int | float)}, averaged=False)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._tools.patches.wrap(owner, name, wrapper, f"The Trainer has no `{name}`, so it is not timed.")

    def _predicting(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def prediction_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            self._stop_waiting()
            if not self.training.progress.in_batch:
                self._counts = self._tools.count(inputs)
                self.training.start_batch()
            return step(model, inputs, *args, **kwargs)

        return prediction_step

    @guarded
    def _begin(self, loader: Any) -> None:
        trainer, settings, precision = self.trainer, {}, None
        with self._guard("Describing the job"):
            settings = describe_stage(trainer, loader)
            precision = precision_of(trainer)
        self.training.begin(
            Job(
                0,
                settings,
                precision,
                device=trainer.args.device,
                count_parameters=lambda: TorchNorms.count_parameters(trainer.model.parameters()),
            )
        )
        self.training.start_pass(loader)
        self._fetch = self.training.enter(FETCH)

    @guarded
    def _end_batch(self) -> None:
        """End a batch, after the ranks have gathered its outputs."""
        counts, state = self._counts, self.trainer.accelerator.gradient_state
        if counts is not None and counts.samples and state.end_of_dataloader and state.remainder > 0:
            # Accelerate fills the ranks' last batches with repeats, whose outputs it then drops.
            counts = structs.replace(counts, samples=state.remainder / data_parallel_size(self.trainer))
        self.training.end_batch(BatchResult([counts], self.training.progress.step + 1))

    @guarded
    def _await_batch(self) -> None:
        if not self.trainer.accelerator.gradient_state.end_of_dataloader:
            self._fetch = self.training.enter(FETCH)

    def _stop_waiting(self) -> None:
        fetch, self._fetch = self._fetch, None
        self.training.leave(fetch)
