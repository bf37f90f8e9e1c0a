"""Translates one `Trainer.validate`, `test` or `predict` for `Training`. Each batch is a step."""

from __future__ import annotations

import functools
from typing import Any

from .._core.categories import DATA_LOADING, WRITING_RESULTS
from .._core.guard import guarded
from .._training import (
    FETCH,
    TRANSFER,
    BatchCounts,
    BatchResult,
    Frame,
    FrameworkLoggers,
    Instrumentation,
    Job,
    TorchNorms,
    Training,
    is_a,
)
from . import _internals
from ._profiler import Calls, nothing, tap_profiler
from ._settings import describe_stage, precision_of

# For each stage, the words by which the Trainer's attributes and the module's step are named.
_WORDS = {"validate": ("val", "validation"), "test": ("test", "test"), "predict": ("predict", "predict")}


class LightningStage:
    """Translates one call of Lightning's `validate`, `test` or `predict` for `Training`.

    Times each batch by the profiler's actions, and counts it in the callback's hooks.
    """

    def __init__(self, training: Training, tools: Instrumentation, trainer: Any, stage: str) -> None:
        self.training, self.tools = training, tools
        self._trainer, self._guard = trainer, tools.guard
        self._short_name, step_name = _WORDS[stage]
        self._logged = _internals.LoggedScalars(trainer, tools.guard)
        self._fetch: Frame | None = None
        self._work: Frame | None = None
        self._counts: BatchCounts | None = None
        self._loaders: list[Any] = []
        self._loader_index = 0
        self._step_fetches = False  # as one does that takes `dataloader_iter`
        with tools.guard("Tapping Lightning"):
            by_ending: dict[str, Calls] = {
                f"].{self._short_name}_next": (self._start_fetch, self._end_fetch),
                ".batch_to_device": (nothing, functools.partial(training.enter, TRANSFER)),
                f".{step_name}_step": (self._start_work, self._end_work),
            }
            tap_profiler(tools, trainer, by_ending, {})
            _internals.time_checkpoints(tools, trainer)
            self._time_loader_set_up(getattr(trainer, f"{stage}_loop", None))
            self._time_prediction_writers()

    def begin(self) -> None:
        """Begin the stage, once the loaders are set up and before the first batch."""
        trainer, settings, precision = self._trainer, {}, None
        with self._guard("Describing the job"):
            self._loaders = _flattened(getattr(trainer, f"{self._short_name}_dataloaders"))
            batches = getattr(trainer, f"num_{self._short_name}_batches")
            settings = describe_stage(trainer, self._loaders, batches)
            precision = precision_of(trainer, self._guard)
        self.training.begin(
            Job(
                0,
                settings,
                precision,
                device=trainer.strategy.root_device,
                count_parameters=lambda: TorchNorms.count_parameters(trainer.lightning_module.parameters()),
                framework_loggers=FrameworkLoggers(
                    list(trainer.loggers), lambda: _internals.logger_step(trainer)
                ),
            )
        )
        self._start_pass()

    @guarded
    def announce(self, batch: Any, loader_index: int, /) -> None:
        if loader_index != self._loader_index:
            self._loader_index = loader_index
            self._start_pass()
        self._counts = None if self._step_fetches else self.tools.count(batch)

    @guarded
    def end_batch(self, batch: Any, /) -> None:
        counts = self.tools.count(batch) if self._step_fetches else self._counts
        self.training.end_batch(BatchResult([counts], self.training.progress.step + 1))

    def send_logged(self) -> None:
        self.training.record(self._logged.new_epoch_values(), averaged=False)

    def _start_pass(self) -> None:
        index = self._loader_index
        self.training.start_pass(self._loaders[index] if index < len(self._loaders) else None)

    def _start_fetch(self) -> None:
        self._step_fetches |= self.training.progress.in_batch
        self._fetch = self.training.enter(FETCH)

    def _end_fetch(self) -> None:
        fetch, self._fetch = self._fetch, None
        self.training.leave(fetch)

    def _start_work(self) -> None:
        self._work = self.training.start_batch()

    def _end_work(self) -> None:
        work, self._work = self._work, None
        self.training.leave(work)

    def _time_loader_set_up(self, loop: Any) -> None:
        """Time the making of the loaders and the start of their workers, which precede every hook of the
        loop.
        """
        otherwise = _internals.changed("starting the loader counts as preparation")
        for name in ("setup_data", "reset"):
            self.tools.patches.wrap(loop, name, self.tools.timed(DATA_LOADING), otherwise)

    def _time_prediction_writers(self) -> None:
        writing = self.tools.timed(WRITING_RESULTS)
        for callback in self._trainer.callbacks:
            if is_a(callback, "BasePredictionWriter"):
                for name in ("write_on_batch_end", "write_on_epoch_end"):
                    self.tools.patches.wrap(
                        callback, name, writing, _internals.changed("writing is not timed")
                    )


def _flattened(loaders: Any) -> list[Any]:
    if type(loaders) in (list, tuple, dict):
        parts = list(loaders.values()) if type(loaders) is dict else loaders
        return [loader for part in parts for loader in _flattened(part)]
    return [loaders]
