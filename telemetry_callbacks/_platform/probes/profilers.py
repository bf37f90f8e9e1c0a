"""Starts and stops torch's and JAX's profilers, and notices when the job starts one of its own."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ..._core.patches import Patches, around

_DIFFERENT = "This version's profiler differs from those we know, so no trace is taken."
_TEARDOWN = "TEARDOWN_CUPTI"
_FIRST_SAFE_CUDA = (12, 6)  # before it, detaching CUPTI crashes a job that uses CUDA graphs
_DETACH_SECONDS = 0.05

# Called on any thread, just before the job starts a profiler. It is told whether that ends our session.
BeforeAnother = Callable[[bool], None]


class FrameworkProfiler(Protocol):
    """Takes one trace with a framework's profiler.

    Unless `stops_on_any_thread`, only the thread that started it may call the rest.
    """

    stops_on_any_thread: bool

    def watch(self, patches: Patches, before_another: BeforeAnother) -> bool:
        """Have `before_another` called before the job starts a profiler of its own.

        Give False if the job's profilers cannot be watched, so that none of ours is safe.
        """

    def is_taken(self) -> bool: ...

    def start(self, *, stacks: bool) -> None: ...

    def mark(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Give a context manager that puts a span of this name in the trace."""

    def stop(self, folder: str | None, *, job_goes_on: bool) -> None:
        """Stop the trace and export it into `folder`.

        Without a folder, nothing is kept, and the device is not waited for.
        """

    def let_go(self, *, in_child: bool) -> None:
        """Stop recording without ending the session, which is now another profiler's or the parent's."""


class TorchProfiler:
    """Takes one trace with torch's profiler.

    Its recording belongs to one thread, while the session under it is the whole process's.
    """

    stops_on_any_thread = False

    def __init__(self, device: Any, before_range: Callable[[], None] = lambda: None) -> None:
        """`before_range` is called on this thread before each of the job's ranges, and may stop the trace."""
        self._torch, self._before_range = sys.modules["torch"], before_range
        self._device = device if getattr(device, "type", None) == "cuda" else None
        self._profile: Any = None
        self._thread = threading.get_ident()
        self._ranges: weakref.WeakSet[Any] = weakref.WeakSet()  # those that the job opened in our trace
        self.uses_device = self._torch.cuda.is_initialized() or getattr(device, "type", "cpu") != "cpu"

    def watch(self, patches: Patches, before_another: BeforeAnother) -> bool:
        autograd = self._torch.autograd
        on_its_thread = around(lambda: before_another(False))
        entries = [
            (autograd.profiler.profile, "_prepare_trace", around(lambda: before_another(True))),
            (autograd.profiler.emit_nvtx, "__enter__", on_its_thread),
            (autograd.profiler.emit_itt, "__enter__", on_its_thread),
            (autograd.profiler.record_function, "__enter__", self._noting_ranges),
        ]
        if legacy := sys.modules.get("torch.autograd.profiler_legacy"):
            entries.append((legacy.profile, "__enter__", on_its_thread))
        can_let_go = hasattr(self._torch._C._autograd, "_ProfilerDisableOptions")
        return can_let_go and all(patches.wrap(*entry, _DIFFERENT) for entry in entries)

    def is_taken(self) -> bool:
        """Whether the job has a profiler of its own, found by a search of live objects. torch's own state
        shows no profiler that is on another thread, warming up, or between cycles.
        """
        scheduled, plain = self._torch.profiler.profile, self._torch.autograd.profiler.profile
        if self._torch.autograd._profiler_enabled():
            return True
        classes = [scheduled, plain, *scheduled.__subclasses__(), *plain.__subclasses__()]
        for each in gc.get_referrers(*classes):
            if issubclass(type(each), scheduled) and getattr(each, "record_steps", True):
                return True
            is_unfinished = issubclass(type(each), plain) and getattr(each, "kineto_results", None) is None
            if is_unfinished and getattr(each, "enabled", True) and not hasattr(each, "is_let_go"):
                return True
        return False

    def start(self, *, stacks: bool) -> None:
        profiler = self._torch.profiler
        # Asking for CUDA's events would start CUDA in a job that does not use it.
        activities = None if self.uses_device else [profiler.ProfilerActivity.CPU]
        _let_forked_children_exit()
        # Torch 2.11 warns on the job's terminal unless it starts with `acc_events`, which slows the stop.
        self._profile = profiler.profile(activities=activities, with_stack=stacks, acc_events=True)
        with self._on_device():
            self._profile.start()
        self._profile.acc_events = self._profile.profiler.acc_events = False

    def mark(self, name: str) -> contextlib.AbstractContextManager[object]:
        return self._torch.profiler.record_function(name)  # type: ignore[no-any-return]

    def stop(self, folder: str | None, *, job_goes_on: bool) -> None:
        profile, self._profile = self._profile, None
        self._end_ranges()
        with self._on_device(), self._detaching() if job_goes_on else contextlib.nullcontext():
            # It would wait for the device first, and stay on if that raised. The caller has waited already.
            profile.profiler.use_device = None
            profile.stop()
        if folder is not None:
            profile.export_chrome_trace(os.path.join(folder, "trace.json"))

    def let_go(self, *, in_child: bool) -> None:
        """Stop recording, and leave the session to its new owner.

        `stop` would end a session that is no longer ours, and crash the process if that is over.
        """
        profile, self._profile = self._profile, None
        profile.profiler.is_let_go = True
        self._end_ranges()
        if in_child and profile.with_stack:
            sys.setprofile(None)
        internals = self._torch._C._autograd
        internals._disable_profiler_legacy(internals._ProfilerDisableOptions(True, False))

    def _noting_ranges(self, enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def noting(user_range: Any) -> Any:
            if threading.get_ident() == self._thread:
                self._before_range()
                self._ranges.add(user_range)
            return enter(user_range)

        return noting

    def _end_ranges(self) -> None:
        """End the job's open `record_function` ranges.

        A range that outlasts our trace and ends under a later profiler would write to freed memory. Ending
        one twice does nothing, so the job can still end it itself.
        """
        with self._torch._C.DisableTorchFunctionSubclass():
            for user_range in list(self._ranges):
                if user_range.record is not None:
                    self._torch.ops.profiler._record_function_exit._RecordFunction(user_range.record)

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._device is None else self._torch.cuda.device(self._device)

    @contextlib.contextmanager
    def _detaching(self) -> Iterator[None]:
        """Have torch detach CUPTI, which otherwise slows every launch for as long as the process lives."""
        version = tuple(int(part) for part in (self._torch.version.cuda or "0").split(".")[:2])
        if not self._torch.cuda.is_initialized() or version < _FIRST_SAFE_CUDA or _TEARDOWN in os.environ:
            yield
            return
        os.environ[_TEARDOWN] = "1"
        try:
            yield
        finally:
            del os.environ[_TEARDOWN]
        # It detaches inside a later call of CUDA. Let that be ours, not the job's or the next profiler's.
        for _ in range(3):
            time.sleep(_DETACH_SECONDS)
            self._torch.cuda.synchronize()


@functools.cache
def _let_forked_children_exit() -> None:
    """Keep forked children from hanging at exit after a trace.

    Once torch's profiler has run, its exit handler hangs in every forked child that ends by `sys.exit`.

    So such a child leaves, with its exit code, after Python's own handlers and before those of C++.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is not None and hasattr(libc, "on_exit"):
        os.register_at_fork(after_in_child=functools.partial(libc.on_exit, libc._exit, None))


class JaxProfiler:
    """Takes one trace with JAX's profiler."""

    stops_on_any_thread = True

    def __init__(self) -> None:
        self._profiler = sys.modules["jax"].profiler
        self._state = sys.modules["jax._src.profiler"]._profile_state

    def watch(self, patches: Patches, before_another: BeforeAnother) -> bool:
        """Have `before_another` called when the job starts a trace, by standing in for JAX's lock.

        Each way to start a trace takes that lock first, also by a name imported before the fit.
        """
        lock = self._state.lock

        class Announced:
            """Stands in for JAX's profiler lock, and calls `before_another` before taking it."""

            def __enter__(self) -> None:
                before_another(True)
                lock.acquire()

            def __exit__(self, *_: object) -> None:
                lock.release()

        patches.shadow(self._state, "lock", Announced())
        return True

    def is_taken(self) -> bool:
        return self._state.profile_session is not None

    def start(self, *, stacks: bool) -> None:
        options = self._profiler.ProfileOptions()
        options.python_tracer_level = int(stacks)
        self._profiler.start_trace("", profiler_options=options)

    def mark(self, name: str) -> contextlib.AbstractContextManager[object]:
        return self._profiler.TraceAnnotation(name)  # type: ignore[no-any-return]

    def stop(self, folder: str | None, *, job_goes_on: bool) -> None:
        try:
            if folder is None:
                self._state.profile_session.stop()
            else:
                self._state.log_dir = folder  # made only now, so that a job killed earlier leaves no folder
                self._profiler.stop_trace()
        finally:
            self._state.reset()  # after a failed export, JAX would refuse every later trace

    def let_go(self, *, in_child: bool) -> None:
        """Do nothing: JAX cannot run in a forked child, and no other profiler takes its session."""
