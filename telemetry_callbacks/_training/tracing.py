"""`trace_on_slowdown`: a few steps of the framework's own profiler. A profiler of the user's comes first."""

from __future__ import annotations

import gc
import gzip
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from .._core.alert_names import TRACE
from .._core.categories import CUSTOM_PREFIX
from .._core.patches import Patches, around
from .._platform.probes.identity import started_jax_devices
from .._session.recording.events import Occurrence
from .._session.session import Session

_STEPS = 3
_MAX_TRACES = 3
_PHASE = f"{CUSTOM_PREFIX}trace_on_slowdown"
_YIELDED = "The job uses a profiler of its own, so trace_on_slowdown keeps no trace."
_UNSAFE = "This version's profiler differs, so trace_on_slowdown keeps no trace."


class _Torch:
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def watch(self, patches: Patches, before_another: Callable[[], None]) -> bool:
        module = self._torch.autograd.profiler
        entries = (
            (module.profile, "_prepare_trace"),
            (module.emit_nvtx, "__enter__"),
            (module.emit_itt, "__enter__"),
        )
        return all(patches.wrap(kind, name, around(before_another), _UNSAFE) for kind, name in entries)

    def is_taken(self) -> bool:
        """One that has a schedule may be idle now, or warming up, and neither shows in torch's state."""
        kinds = (self._torch.profiler.profile, self._torch.autograd.profiler.profile)
        is_on = self._torch.autograd._profiler_enabled()
        return is_on or any(issubclass(type(each), kinds) for each in gc.get_referrers(*kinds))

    def start(self, folder: Path) -> None:
        self._profile = self._torch.profiler.profile()
        self._profile.start()

    def stop(self, folder: Path) -> bytes:
        profile, self._profile = self._profile, None
        profile.stop()
        profile.export_chrome_trace(str(folder / "trace.json"))
        return gzip.compress((folder / "trace.json").read_bytes(), 1)


class _Jax:
    def __init__(self) -> None:
        self._profiler = sys.modules["jax"].profiler
        self._state = sys.modules["jax._src.profiler"]._profile_state

    def watch(self, patches: Patches, before_another: Callable[[], None]) -> bool:
        """Each way to start a trace takes this lock first, also by a name imported before the fit."""
        lock = self._state.lock

        class Announced:
            def __enter__(self) -> None:
                before_another()
                lock.acquire()

            def __exit__(self, *_: object) -> None:
                lock.release()

        patches.shadow(self._state, "lock", Announced())
        return True

    def is_taken(self) -> bool:
        return self._state.profile_session is not None

    def start(self, folder: Path) -> None:
        options = self._profiler.ProfileOptions()
        options.python_tracer_level = 0  # it would take the place of the job's `sys.setprofile`
        self._profiler.start_trace(str(folder), profiler_options=options)

    def stop(self, folder: Path) -> bytes:
        self._profiler.stop_trace()
        return next(folder.rglob("*.trace.json.gz")).read_bytes()


class SlowdownTrace:
    """For rank zero's training thread."""

    def __init__(self, session: Session, backend: object, patches: Patches) -> None:
        self._session, self._guard = session, session.guard
        self._slowdowns = self._traces = self._first_step = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None  # while a trace is running
        self._is_ours = False
        self._profiler: _Torch | _Jax | None = None
        if backend == "jax" or (session.framework == "loop" and started_jax_devices()):
            self._profiler = _Jax()
        elif backend != "tensorflow" and "torch" in sys.modules:
            self._profiler = _Torch()
        if self._profiler is None:
            self._guard.note("trace_on_slowdown needs torch or JAX, so it keeps no trace.")
        elif self._profiler.is_taken():
            self._give_up(_YIELDED)
        elif not self._profiler.watch(patches, self._yield):
            self._profiler = None

    def after_step(self, step: int) -> None:
        if self._folder is not None:
            if step >= self._first_step + _STEPS:
                self.stop()
        elif self._session.slowdowns > self._slowdowns and self._profiler is not None:
            self._slowdowns = self._session.slowdowns
            self._as_ours(lambda: self._start(step))

    def stop(self) -> None:
        if self._folder is not None:
            self._as_ours(self._stop)

    def _as_ours(self, action: Callable[[], None]) -> None:
        timeline = self._session.timeline
        frame, self._is_ours = timeline.enter(_PHASE), True
        try:
            with self._guard.outside("Tracing a slowdown") as shield:
                action()
            if shield.error is not None:
                self._profiler = None
        finally:
            self._is_ours = False
            timeline.leave(frame)

    def _start(self, step: int) -> None:
        assert self._profiler is not None
        if self._traces + self._session.earlier_traces < _MAX_TRACES:
            folder = tempfile.TemporaryDirectory(prefix="telemetry-trace-", ignore_cleanup_errors=True)
            self._profiler.start(Path(folder.name))
            self._folder, self._first_step = folder, step
            self._traces += 1

    def _stop(self) -> None:
        folder, self._folder, timeline = self._folder, None, self._session.timeline
        assert folder is not None and self._profiler is not None
        with folder:
            try:
                if timeline.device is not None:
                    timeline.device.synchronize()
            finally:
                content = self._profiler.stop(Path(folder.name))
        if timeline.step > self._first_step:
            name = f"traces/step-{self._first_step}.json.gz"
            self._session.keep_file(name, content)
            message = f"A trace of steps {self._first_step + 1:,} to {timeline.step:,} is in {name}."
            timeline.append(Occurrence(TRACE, message, name))

    def _yield(self) -> None:
        if not self._is_ours and self._profiler is not None:
            self.stop()
            self._give_up(_YIELDED)

    def _give_up(self, why: str) -> None:
        self._profiler = None
        self._guard.note(why)
