"""Listens to the actions that Lightning reports to its profiler. The user's own profiler keeps working."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from .._core.guard import guarded
from .._training import TRANSFER, Instrumentation, Training
from ._batches import Batches

_MAX_REMEMBERED_ACTIONS = 4096
_Calls = tuple[Callable[[], object], Callable[[], object]]  # at an action's start and stop


_nothing: Callable[[], Any] = tuple


class _Ignored(str):
    """An action's name, as a `with` block that runs no Python code."""

    __enter__ = str.__str__
    __exit__: Any = "".format


class _Action:
    __slots__ = ("name", "start", "stop")

    def __init__(self, name: str, start: Callable[[], object], stop: Callable[[], object]) -> None:
        self.name, self.start, self.stop = name, start, stop

    def __enter__(self) -> str:
        self.start()
        return self.name

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.stop()


class _Actions:
    """What we do at each action, by its name."""

    def __init__(self, training: Training, tools: Instrumentation, trainer: Any, batches: Batches) -> None:
        self._tools, self._trainer, self._guard = tools, trainer, tools.guard
        # The names open with private class names, so only their ends are matched.
        self._by_ending: dict[str, _Calls] = {
            "].train_dataloader_next": (batches.start_fetch, batches.end_fetch),
            ".val_next": (batches.start_fetch, batches.stop_waiting),
            # From the fetch on, as the module's transfer hooks run on both sides of the action.
            ".batch_to_device": (_nothing, functools.partial(training.enter, TRANSFER)),
            ".training_step": (batches.start_forward, _nothing),
        }
        self._by_name: dict[str, _Calls] = {
            "run_training_epoch": (batches.start_pass, batches.stop_waiting),
            "run_training_batch": (batches.start_work, batches.end_work),
            "optimizer_step": (_nothing, batches.end_manual_step),
            "save_checkpoint": (batches.start_save, batches.end_save),
        }

    def find(self, name: str) -> _Calls | None:
        calls = self._by_name.get(name)
        if calls is None and isinstance(name, str) and name.startswith("["):
            calls = next((calls for ending, calls in self._by_ending.items() if name.endswith(ending)), None)
            calls = calls or self._of_callback(name)
        return calls

    @guarded
    def _of_callback(self, name: str) -> _Calls | None:
        key, _, hook_name = name.removeprefix("[Callback]").rpartition(".")
        for callback in self._trainer.callbacks if name.startswith("[Callback]") else ():
            if callback.state_key == key and (
                hook := self._tools.hooks.find(callback, hook_name, "Callback")
            ):
                return hook.start, hook.stop
        return None


def tap_profiler(training: Training, tools: Instrumentation, trainer: Any, batches: Batches) -> None:
    for logger in trainer.loggers:
        tools.hooks.wrap(logger, ("log_metrics", "save"), "Logger", "logger")
    # There are two dozen actions a batch, so each name is matched once and then looked up.
    remembered = functools.lru_cache(maxsize=_MAX_REMEMBERED_ACTIONS)
    profiler, ours = trainer.profiler, remembered(_Actions(training, tools, trainer, batches).find)
    own_start, own_stop = profiler.start, profiler.stop
    is_untouched = not vars(profiler).keys() & {"start", "stop", "profile"}
    is_idle = is_untouched and type(profiler).__name__ == "PassThroughProfiler"

    def start(action_name: str) -> None:
        own_start(action_name)
        if calls := ours(action_name):
            calls[0]()

    def stop(action_name: str) -> None:
        if calls := ours(action_name):
            calls[1]()
        own_stop(action_name)

    @remembered
    def profile(action_name: str) -> AbstractContextManager[str]:
        """What `Profiler.profile` does, without the generator that it makes for each call."""
        calls = ours(action_name)
        if is_idle:
            return _Ignored(action_name) if calls is None else _Action(action_name, *calls)
        first, last = (own_start, own_stop) if calls is None else (start, stop)
        return _Action(
            action_name, functools.partial(first, action_name), functools.partial(last, action_name)
        )

    tools.patches.shadow(profiler, "start", start)
    tools.patches.shadow(profiler, "stop", stop)
    if is_untouched and type(profiler).profile.__qualname__ == "Profiler.profile":
        tools.patches.shadow(profiler, "profile", profile)
