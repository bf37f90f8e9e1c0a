"""Times the hooks of the job's other callbacks and loggers. One that is quick costs two clock readings."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._core.guard import Guard, guarded
from .._core.patches import Patches, bracketed
from .._session.recording import timeline as tl
from .._session.recording.owners import CodeLocation, Span

_LEAST_NS = 100_000
_SLOW_NS = 1_000_000
_PACKAGE = __name__.partition(".")[0] + "."


class Hook:
    """Times each call of one hook, between `start` and `stop`."""

    __slots__ = ("_guard", "_location", "_timeline", "_was_slow")

    def __init__(self, timeline: tl.Timeline, location: CodeLocation, guard: Guard) -> None:
        self._timeline, self._location, self._guard, self._was_slow = timeline, location, guard, False

    @guarded
    def start(self) -> None:
        timeline = self._timeline
        if threading.get_ident() == timeline.thread:
            # A hook that reads a tensor waits for the device's earlier work, which is not the hook's doing.
            marker = timeline.mark() if self._was_slow else None
            timeline.hooks.append((self._location, timeline.stack[-1], timeline.now_ns(), marker))

    @guarded
    def stop(self) -> None:
        timeline = self._timeline
        if timeline.hooks and threading.get_ident() == timeline.thread:
            location, frame, start, marker = timeline.hooks.pop()
            if (end := timeline.now_ns()) - start >= _LEAST_NS:
                # Between steps, the step's own marker tells when the device was done.
                if self._was_slow or timeline.device is None or frame[0] not in tl.COMPUTING:
                    timeline.spans.append(Span(location, start, end, marker, may_enclose=True))
                self._was_slow |= end - start >= _SLOW_NS


class Hooks:
    """Finds and wraps the hooks of the job's other callbacks and loggers, so that they are timed."""

    def __init__(self, timeline: tl.Timeline, patches: Patches, guard: Guard) -> None:
        self._timeline, self._patches, self._guard = timeline, patches, guard

    @guarded
    def find(self, owner: object, name: str, base: str, kind: str = "callback") -> Hook | None:
        """Give a timer for one hook, or None if it is ours or the empty one of the class named `base`."""
        method = getattr(owner, name, None)
        if not callable(method):
            return None
        function = inspect.unwrap(getattr(method, "__func__", method))
        is_ours = str(getattr(function, "__module__", "")).startswith(_PACKAGE)
        if is_ours or getattr(function, "__qualname__", "") == f"{base}.{name}":
            return None
        code = getattr(function, "__code__", None)
        place = (code.co_filename, code.co_firstlineno) if code is not None else ("", 0)
        return Hook(self._timeline, CodeLocation(kind, f"{type(owner).__name__}.{name}", *place), self._guard)

    def wrap(self, owner: object, names: Iterable[str], base: str, kind: str = "callback") -> None:
        for name in names:
            if (hook := self.find(owner, name, base, kind)) is not None:
                unseen = f"The hooks of {type(owner).__name__} cannot be timed."
                self._patches.wrap(owner, name, bracketed(hook.start, hook.stop), unseen)

    def wrap_dispatch(self, handler: Any, name: str, base: str, kind_of: Callable[[Any], str | None]) -> None:
        """Time the hooks behind a method that takes a hook's name, and calls it on each of
        `handler.callbacks`.

        The callbacks stay untouched, since some save their attributes in checkpoints. Those of no kind
        are not timed.
        """
        plans: dict[str, list[Hook | None] | None] = {}  # by hook name
        planned_for: list[Any] = []

        def plan_for(event: str, callbacks: list[Any]) -> list[Hook | None] | None:
            kinds = [kind_of(callback) for callback in callbacks]
            hooks = [
                self.find(c, event, base, kind) if kind else None
                for c, kind in zip(callbacks, kinds, strict=True)
            ]
            return hooks if any(hooks) else None

        def wrapper(dispatch: Callable[..., Any]) -> Callable[..., Any]:
            def timed_dispatch(event: str, *args: Any, **kwargs: Any) -> Any:
                if (own := handler.callbacks) != planned_for:
                    planned_for[:] = own
                    plans.clear()
                if event not in plans:
                    plans[event] = plan_for(event, own)
                if (hooks := plans[event]) is None or type(own) is not list:
                    return dispatch(event, *args, **kwargs)
                handler.callbacks = _Timed(handler, own, hooks)
                try:
                    return dispatch(event, *args, **kwargs)
                finally:
                    if type(handler.callbacks) is _Timed:
                        handler.callbacks = own

            return timed_dispatch

        self._patches.wrap(handler, name, wrapper, "Callbacks cannot be timed.", direct=True)


class _Timed(list[Any]):
    """Stands in for the callbacks until a pass over them starts, and times what happens between them."""

    def __init__(self, handler: Any, own: list[Any], hooks: list[Hook | None]) -> None:
        super().__init__(own)
        self._handler, self._own, self._hooks = handler, own, hooks

    def __iter__(self) -> Iterator[Any]:
        self._handler.callbacks = self._own
        # A callback may add or remove one meanwhile.
        hooks = dict(zip(map(id, self._own), self._hooks, strict=False))
        for callback in self._own:
            if (hook := hooks.get(id(callback))) is None:
                yield callback
                continue
            hook.start()
            try:
                yield callback
            finally:
                hook.stop()
