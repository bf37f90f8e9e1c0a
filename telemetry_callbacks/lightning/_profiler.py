"""Listens to the actions that Lightning reports to its profiler. The user's own profiler keeps working."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from .._core.guard import guarded
from .._training import Instrumentation

_MAX_REMEMBERED_ACTIONS = 4096
Calls = tuple[Callable[[], object], Callable[[], object]]  # at an action's start and stop


nothing: Callable[[], Any] = tuple


class _Ignored(str):
    """An action's name, as a `with` block that runs no Python code."""

    __enter__ = str.__str__
    __exit__: Any = "".format


class _Action:
    """A `with` block that calls `start` and `stop`. What `start` gives is the block's value."""

    # Python calls what is in these slots, with no frame of this class between.
    __slots__ = ("__enter__", "__exit__")

    def __init__(self, start: Callable[[], Any], stop: Callable[[], object]) -> None:
        def leave(kind: object, error: object, trace: object) -> None:
            stop()

        self.__enter__ = start
        self.__exit__: Callable[..., Any] = _Ignored.__exit__ if stop is nothing else leave


class _Actions:
    """What we do at each action, by its name."""

    def __init__(
        self,
        tools: Instrumentation,
        trainer: Any,
        by_ending: Mapping[str, Calls],
        by_name: Mapping[str, Calls],
    ) -> None:
        self._tools, self._trainer, self._guard = tools, trainer, tools.guard
        self._by_ending, self._by_name = by_ending, by_name

    def find(self, name: str) -> Calls | None:
        calls = self._by_name.get(name)
        if calls is None and isinstance(name, str) and name.startswith("["):
            calls = next((calls for ending, calls in self._by_ending.items() if name.endswith(ending)), None)
            calls = calls or self._of_callback(name)
        return calls

    @guarded
    def _of_callback(self, name: str) -> Calls | None:
        key, _, hook_name = name.removeprefix("[Callback]").rpartition(".")
        for callback in self._trainer.callbacks if name.startswith("[Callback]") else ():
            if callback.state_key == key and (
                hook := self._tools.hooks.find(callback, hook_name, "Callback")
            ):
                return hook.start, hook.stop
        return None


def tap_profiler(
    tools: Instrumentation, trainer: Any, by_ending: Mapping[str, Calls], by_name: Mapping[str, Calls]
) -> None:
    """Make the given calls at each action's start and stop, and time the other callbacks' hooks.

    Some names open with a private class's name, so those are matched by their endings.
    """
    for logger in trainer.loggers:
        tools.hooks.wrap(logger, ("log_metrics", "save"), "Logger", "logger")
    # There are two dozen actions a batch, so each name is matched once and then looked up.
    remembered = functools.lru_cache(maxsize=_MAX_REMEMBERED_ACTIONS)
    profiler, ours = trainer.profiler, remembered(_Actions(tools, trainer, by_ending, by_name).find)
    own_start, own_stop = profiler.start, profiler.stop
    is_untouched = not vars(profiler).keys() & {"start", "stop", "profile"}
    is_idle = is_untouched and type(profiler).__name__ == "PassThroughProfiler"
    if is_idle:
        own_start = own_stop = type  # which does nothing either, but in C

    def start(action_name: str) -> None:
        own_start(action_name)
        if calls := ours(action_name):
            calls[0]()

    def stop(action_name: str) -> None:
        if calls := ours(action_name):
            calls[1]()
        own_stop(action_name)

    @remembered
    def profile(action_name: str) -> AbstractContextManager[Any]:
        """What `Profiler.profile` does, without the generator that it makes for each call."""
        calls = ours(action_name)
        if is_idle:
            return _Ignored(action_name) if calls is None else _Action(*calls)
        first, last = (own_start, own_stop) if calls is None else (start, stop)

        def enter() -> str:
            first(action_name)
            return action_name

        return _Action(enter, functools.partial(last, action_name))

    tools.patches.shadow(profiler, "start", start)
    tools.patches.shadow(profiler, "stop", stop)
    if is_untouched and type(profiler).profile.__qualname__ == "Profiler.profile":
        tools.patches.shadow(profiler, "profile", profile)
