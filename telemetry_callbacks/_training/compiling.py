"""Books the time that `torch.compile` and JAX spend compiling on the training thread."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._core.guard import Guard, guarded
from .._core.patches import Patches, hide_from_dynamo
from .._session.recording.owners import CodeLocation, Span
from .._session.recording.timeline import Frame, Timeline
from .recompiles import Recompiles

_JAX_EVENTS = "/jax/core/compile/"


class CompileWatch:
    """Listens to torch's and JAX's compilers, and books their time.

    `enter` gives None on a thread whose compiling keeps nobody waiting.
    """

    def __init__(
        self,
        enter: Callable[[], Frame | None],
        leave: Callable[[Frame | None], None],
        timeline: Timeline,
        patches: Patches,
        guard: Guard,
    ) -> None:
        self._enter, self._leave, self._patches, self._guard = enter, leave, patches, guard
        self._watched: set[str] = set()
        self._depth = self._thread = 0
        self._frame: Frame | None = None
        self._timeline, self._recompiles = timeline, Recompiles(timeline)
        self._location: CodeLocation | None = None
        self._began_ns = 0

    def watch_what_is_loaded(self) -> None:
        """Start listening to each compiler that is imported by now.

        It is cheap enough to repeat, as one may be imported later.
        """
        for module, watch in (("torch._dynamo", self._watch_torch), ("jax.monitoring", self._watch_jax)):
            if module in sys.modules and module not in self._watched:
                self._watched.add(module)
                try:
                    watch(sys.modules[module])
                except AttributeError:
                    self._guard.note(f"{module} has changed, so recompilation is not told from stalls.")

    def _watch_torch(self, dynamo: Any) -> None:
        def start(*_: Any) -> None:
            self._start(self._recompiles.of_torch)

        hide_from_dynamo(dynamo)
        handler = dynamo.callback_handler
        self._listen(handler.register_start_callback, handler.remove_start_callback, start)
        self._listen(handler.register_end_callback, handler.remove_end_callback, self._end)

    def _watch_jax(self, monitoring: Any) -> None:
        def start(event: str, *_: Any, **__: Any) -> None:
            if event.startswith(_JAX_EVENTS):
                # Lowering and compiling follow the tracing, as events of their own.
                self._start(self._recompiles.of_jax if "jaxpr_trace" in event else lambda: self._location)

        def end(event: str, *_: Any, **__: Any) -> None:
            if event.startswith(_JAX_EVENTS):
                self._end()

        self._listen(
            monitoring.register_event_duration_secs_listener,
            monitoring.unregister_event_duration_listener,
            end,
        )
        self._listen(monitoring.register_scalar_listener, monitoring.unregister_scalar_listener, start)

    def _listen(
        self, add: Callable[[Any], Any], remove: Callable[[Any], Any], listener: Callable[..., Any]
    ) -> None:
        def undo() -> None:
            # `torch._dynamo.reset()` and JAX's `clear_event_listeners()` take it away before we do.
            with contextlib.suppress(ValueError, AssertionError):
                remove(listener)

        add(listener)
        self._patches.on_undo(undo)

    @guarded
    def _start(self, explain: Callable[[], CodeLocation | None]) -> None:
        if self._depth:
            self._depth += threading.get_ident() == self._thread
        elif (frame := self._enter()) is not None:
            self._frame, self._depth, self._thread = frame, 1, threading.get_ident()
            self._began_ns = self._timeline.now_ns()
            with self._guard.outside("Reading why a function is compiled again"):
                self._location = explain()

    @guarded
    def _end(self, *_: Any) -> None:
        if self._depth and threading.get_ident() == self._thread:
            self._depth -= 1
            if not self._depth:
                if self._location is not None:
                    self._timeline.spans.append(Span(self._location, self._began_ns, self._timeline.now_ns()))
                self._leave(self._frame)
