"""Every reach into Lightning's private parts, other than its profiler's action names. Tests pin each."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .._core.categories import CHECKPOINT_RESTORE, CHECKPOINT_SAVE, DATA_LOADING, EVALUATION
from .._core.guard import Guard
from .._training import (
    FETCH,
    PEERS,
    Frame,
    Instrumentation,
    Training,
    around,
    bracketed,
    detached,
    is_a,
    on_error,
)


def changed(consequence: str) -> str:
    return f"Lightning has changed, so {consequence}."


def time_checkpoints(tools: Instrumentation, trainer: Any) -> None:
    """Time restores, deletions and the wait for the last write, which no profiler action covers."""

    def is_resuming(checkpoint_path: Any = None, *_: Any, **__: Any) -> bool:
        return bool(checkpoint_path or trainer.ckpt_path)

    wrap, strategy = tools.patches.wrap, trainer.strategy
    connector = getattr(trainer, "_checkpoint_connector", None)
    restoring, saving = tools.timed(CHECKPOINT_RESTORE, is_resuming), tools.timed(CHECKPOINT_SAVE)
    wrap(connector, "_restore_modules_and_callbacks", restoring, changed("loading the model is not timed"))
    wrap(connector, "restore_training_state", restoring, changed("restoring the optimizers is not timed"))
    wrap(strategy, "remove_checkpoint", saving, changed("deleting old checkpoints counts as `other`"))
    for saver in trainer.checkpoint_callbacks:
        if getattr(saver, "save_last", None) == "link":  # a copy, where there are no links
            wrap(saver, "_link_checkpoint", saving, changed("linking the last checkpoint counts as `other`"))
    for logger in trainer.loggers:
        wrap(logger, "after_save_checkpoint", saving, changed("a logger's upload counts as `other`"))
    if saves_asynchronously(trainer):
        wrap(
            strategy.checkpoint_io,
            "teardown",
            saving,
            changed("waiting for the last save counts as `other`"),
        )


def skips_backward(trainer: Any) -> bool:
    """Whether this epoch only runs forward, as `StochasticWeightAveraging` does to update batch norm."""
    return bool(getattr(trainer.fit_loop, "_skip_backward", False))


def is_tuning(trainer: Any) -> bool:
    """Whether the Tuner has made this call for a search, after which it leaves."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def saves_asynchronously(trainer: Any) -> bool:
    return any("Async" in kind.__name__ for kind in type(trainer.strategy.checkpoint_io).__mro__)


def time_loader_set_up(training: Training, tools: Instrumentation, trainer: Any) -> None:
    """Time `setup_data` as a wait for input: all of it when loaders are made anew during training.

    Before training, only its `iter(loader)` is, which comes just after the loaders' states are restored.
    """
    frames: list[Frame | None] = []

    def start_waiting() -> None:
        if not frames:
            training.start_pass()
            frames.append(training.enter(FETCH))

    def wait_if_reloading() -> None:
        if training.progress.begun and getattr(trainer.fit_loop, "_should_reload_train_dl", False):
            start_waiting()

    def stop_waiting() -> None:
        while frames:
            training.leave(frames.pop())

    loop, wrap = trainer.fit_loop, tools.patches.wrap
    otherwise = changed("starting the loader counts as `training_preparation`")
    if wrap(loop, "setup_data", bracketed(wait_if_reloading, stop_waiting), otherwise):
        wrap(loop, "_load_combined_loader_states", around(after=start_waiting), otherwise)
    module = sys.modules[type(loop).__module__]
    wrap(module, "_set_sampler_epoch", tools.timed(DATA_LOADING), changed("`set_epoch` counts as `other`"))


def time_validation(tools: Instrumentation, trainer: Any) -> None:
    """Time the validation loop's whole `run` as evaluation.

    The validation loader's `__iter__` and first prefetch precede every validation hook.
    """
    loop = getattr(trainer.fit_loop.epoch_loop, "val_loop", None)
    otherwise = changed("starting the validation loader counts as `other`")
    tools.patches.wrap(loop, "run", tools.timed(EVALUATION), otherwise)


def time_signal_broadcast(tools: Instrumentation, trainer: Any) -> None:
    """Time Lightning's broadcast between batches as a wait for other ranks.

    Before each fetch the ranks share a SIGTERM flag, and so wait there for rank zero.
    """
    otherwise = (
        "This Lightning shows no wait for rank zero between batches, so any such wait counts as `other`."
    )
    tools.patches.wrap(
        trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", tools.timed(PEERS), otherwise
    )


def after_exception_hooks(tools: Instrumentation, trainer: Any, action: Callable[[], None]) -> None:
    """Call `action` after all hooks for an exception, by way of the strategy, which hears of it last."""
    otherwise = changed("a checkpoint that is saved after an exception is not timed")
    if not tools.patches.wrap(trainer.strategy, "on_exception", bracketed(None, action), otherwise):
        action()


def on_error_in_child(tools: Instrumentation, trainer: Any, action: Callable[[BaseException], None]) -> None:
    """Pass the error of a spawned rank to `action`.

    Under `ddp_spawn` and `ddp_fork`, only the parent's callbacks hear of an exception.
    """
    if is_a(trainer.strategy.launcher, "_MultiProcessingLauncher"):
        otherwise = changed("a spawned rank's error is not named")
        tools.patches.wrap(trainer, "_run_stage", on_error(action), otherwise)


def latest_batch(trainer: Any, guard: Guard) -> Any:
    fetcher = getattr(trainer.fit_loop, "_data_fetcher", None)
    if not hasattr(fetcher, "_batch"):
        guard.note(changed("only the last batch that a step takes from `dataloader_iter` is counted"))
    return getattr(fetcher, "_batch", None)


def gradient_scale(trainer: Any, optimizer: Any) -> Any:
    """The loss scale, if the gradients still carry it: a fused optimizer unscales for itself, later."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    return scaler._scale if scaler is not None and is_fused else None


def logger_step(trainer: Any) -> int:
    """The step that Lightning gives its loggers. Unlike `global_step`, it counts two optimizers once."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def _nan_if_diverged(result: Any) -> Any:
    """Give zero while an epoch's running sum of a loss is finite, and NaN after."""
    return result.value * 0 if result.is_tensor and "loss" in result.meta.name.lower() else None


class LoggedScalars:
    """Reads what the user passed to `self.log`.

    It reads private parts, as the public properties can start a collective.
    """

    def __init__(self, trainer: Any, guard: Guard) -> None:
        self._trainer, self._guard = trainer, guard
        self._step_names: set[str] = set()
        self._sent: dict[str, Any] = dict(self._all())

    def has(self, name: str) -> bool:
        """Whether the user logs a value of this name. Any thread may ask."""
        return name in self._step_names or name in self._sent

    def step_values(self) -> dict[str, Any]:
        """The latest of each value logged with `on_step`."""
        values = {}
        try:
            results = self._trainer.fit_loop.epoch_loop._results
            for result in results.values():
                if result.meta.on_step and result.meta.logger:
                    name = result.meta.forked_name(True)
                    self._step_names.add(name)
                    if not result.has_reset and result._forward_cache is not None:
                        values[name] = detached(result._forward_cache)
        except AttributeError:
            self._guard.note(changed("values from self.log are not forwarded"))
        return values

    def latest(self) -> dict[str, Any]:
        """All that training steps log: the last value, or the epoch's sum where only that is kept."""
        results = getattr(self._trainer.fit_loop.epoch_loop, "_results", {})
        return {
            result.meta.name: result._forward_cache if result.meta.on_step else _nan_if_diverged(result)
            for result in results.values()
            if not result.has_reset
        }

    def last_step_values(self) -> dict[str, Any]:
        """Give what `step_values` does, once the epoch's results have been reset."""
        self.step_values()
        return {name: detached(value) for name, value in self._all().items() if name in self._step_names}

    def new_epoch_values(self) -> dict[str, Any]:
        self.step_values()
        new = {
            name: value
            for name, value in self._all().items()
            if name not in self._step_names
            and name not in ("epoch", "step")
            and self._sent.get(name) is not value
        }
        self._sent.update(new)
        return {name: detached(value) for name, value in new.items()}

    def _all(self) -> dict[str, Any]:
        logged = getattr(getattr(self._trainer, "_logger_connector", None), "_logged_metrics", None)
        if logged is None:
            self._guard.note(changed("values from self.log are not forwarded"))
        return logged or {}
