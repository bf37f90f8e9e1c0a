"""The training thread's part in a trace: it starts, stops and exports. The job's own profiler comes first."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from .._core.patches import Patches
from .._interop.traces import SEVERAL_STEPS, UNFINISHED_STEP
from .._platform.probes.cuda import is_capturing
from .._platform.probes.identity import started_jax_devices
from .._platform.probes.profilers import FrameworkProfiler, JaxProfiler, TorchProfiler
from .._session.session import Session
from .._session.traces.orders import Exported, Refused, TraceOrder

_YIELDED = "The job uses a profiler of its own."
_OTHER_FIT = "Another fit in this process is being traced."
_NO_PROFILER = "A trace needs torch or JAX."
_UNKNOWN_PROFILER = "This version's profiler differs from those we know."
_FAILED = "The profiler failed. The job's log says how."
_NO_STEP = "Evaluations come too often for a whole step to be traced."
_ENDED = "The fit ended during the trace."


@dataclass
class _Running:
    order: TraceOrder
    profiler: FrameworkProfiler
    patches: Patches
    first_step: int | None  # None while it warms up
    restarts: int
    thread: int = field(default_factory=threading.get_ident)
    mark: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # of the present step
    marked_after: int | None = None  # the steps finished as that mark began
    is_superseded: bool = False  # by a profiler that the job started on another thread


class Tracer:
    """Carries out the orders of the session's `TraceDesk`. For the training thread, except where it says."""

    # A process has one profiler. The lock keeps the job's other threads out while ours starts or stops.
    _lock = threading.RLock()
    _active: ClassVar[Tracer | None] = None

    def __init__(self, session: Session) -> None:
        self.desk = session.traces
        self._session, self._timeline, self._guard = session, session.timeline, session.guard
        self._running: _Running | None = None
        self._answered: TraceOrder | None = None
        self._put_off: _Running | None = None  # by an evaluation
        self._is_acting = False
        self._backend: object = None
        self._device: Any = None
        Tracer.stop_if_left()

    @classmethod
    def stop_if_left(cls) -> None:
        """Stop the trace of a fit that has closed.

        A fit that another thread closed has left its profiler on, for the thread that started it. That
        comes here with its next `record_function`, as in each fetch and each optimizer's step.
        """
        if cls._active is not None and cls._active._session.closed:
            cls._active.close(keep=False)

    @classmethod
    def forget_in_child(cls) -> None:
        """Stop recording in a forked child.

        A loader worker that is forked during a trace would record its operators as long as it lives.
        """
        cls._lock = threading.RLock()
        tracer, cls._active = cls._active, None
        if tracer is not None and (running := tracer._running) is not None:
            tracer._running = None
            if running.thread == threading.get_ident():
                with tracer._guard.outside("Leaving a trace"):
                    running.profiler.let_go(in_child=True)

    def begin(self, backend: object, device: Any) -> None:
        self._backend, self._device = backend, device

    def after_step(self, step: int) -> None:
        """Start, go on with or stop a trace at a step's end. Call it while the desk has an order."""
        order, running = self.desk.order, self._running
        if order is None or order is self._answered or step < order.start or is_capturing():
            return
        if running is None:
            with self._acting(order):
                self._start(order, step)
        elif running.is_superseded or step >= (running.first_step or step) + order.steps:
            with self._acting(order):
                self._stop(_YIELDED, job_goes_on=True, at_step_end=True)
        else:
            with self._lock, self._guard.outside("Tracing"):
                running.first_step = running.first_step or step
                self._mark_next_step(step)

    def before_evaluation(self) -> None:
        """Stop a trace before an evaluation, which may be long and would fill the memory with events.

        A trace with no step yet starts anew.
        """
        if (running := self._running) is not None:
            reason = _YIELDED if running.is_superseded else _NO_STEP if running.restarts > 1 else None
            with self._acting(running.order):
                self._stop(reason, job_goes_on=True)

    def after_evaluation(self) -> None:
        if self._put_off is not None and self._running is None and not self._session.closed:
            self.after_step(self._timeline.step)

    def close(self, *, keep: bool) -> None:
        """Stop any trace as the fit ends, on any thread.

        Without `keep`, it waits for no device, which may hang after a failure.
        """
        running = self._running
        if running is not None and not self._is_acting and self._may_stop(running):
            with self._acting(running.order):
                self._stop(_ENDED, keep=keep)

    @contextlib.contextmanager
    def _acting(self, order: TraceOrder) -> Iterator[None]:
        """Book the time as ours, and let no fault of a profiler reach the job."""
        is_training = threading.get_ident() == self._timeline.thread
        frame = self._timeline.enter(order.category) if is_training else None
        try:
            with self._lock:
                self._is_acting = True
                try:
                    with self._guard.outside("Tracing") as shield:
                        yield
                finally:
                    self._is_acting = False
            if shield.error is not None:
                self._answer(Refused(order, _FAILED))
        finally:
            if frame is not None:
                self._timeline.leave(frame)

    def _start(self, order: TraceOrder, step: int) -> None:
        earlier, self._put_off = self._put_off, None
        restarts = earlier.restarts + 1 if earlier is not None and earlier.order is order else 0
        with contextlib.ExitStack() as unless_started:
            patches = unless_started.enter_context(Patches(self._guard))
            profiler = self._choose_profiler()
            reason = _NO_PROFILER if profiler is None else self._why_not(profiler, patches, order)
            if profiler is None or reason:
                self._answer(Refused(order, reason))
                return
            self._session.bursts.pause()
            unless_started.callback(self._session.bursts.resume)
            self._wait_for_device()
            profiler.start(stacks=order.stacks)
            unless_started.pop_all()
        warms_up = order.warm_up and not restarts
        self._running = _Running(order, profiler, patches, None if warms_up else step, restarts)
        Tracer._active = self
        if not warms_up:
            self._mark_next_step(step)

    def _why_not(self, profiler: FrameworkProfiler, patches: Patches, order: TraceOrder) -> str:
        """Give the reason why no trace can start now, or "".

        The watch comes first, so that no profiler of the job's can start unseen after the check.
        """
        if Tracer._active is not None:
            return _OTHER_FIT
        if not profiler.watch(patches, self._before_another):
            return _UNKNOWN_PROFILER
        return _YIELDED if profiler.is_taken() or (order.stacks and sys.getprofile()) else ""

    def _choose_profiler(self) -> FrameworkProfiler | None:
        is_torchs = "torch" in sys.modules and type(self._device).__module__ == "torch"
        is_jax_loop = self._session.framework == "loop" and not is_torchs and started_jax_devices()
        if self._backend == "jax" or is_jax_loop:
            return JaxProfiler()
        has_torch = self._backend != "tensorflow" and "torch" in sys.modules
        return TorchProfiler(self._device, before_range=self.stop_if_left) if has_torch else None

    def _mark_next_step(self, step: int) -> None:
        if (running := self._running) is not None:
            self._mark_several_steps(running)
            running.mark.close()
            running.marked_after = step
            running.mark.enter_context(running.profiler.mark(f"ProfilerStep#{step + 1}"))

    def _mark_several_steps(self, running: _Running) -> None:
        """Say in the open mark how many steps it holds, under Keras's `steps_per_execution`."""
        count = 0 if running.marked_after is None else self._timeline.step - running.marked_after
        if count > 1 and self._backend is not None:
            running.mark.enter_context(running.profiler.mark(f"{SEVERAL_STEPS}{count}"))

    def _stop(
        self, reason: str | None, *, keep: bool = True, job_goes_on: bool = False, at_step_end: bool = False
    ) -> None:
        """Stop the profiler, and answer the order.

        `reason` is the answer if no step was traced. With none, the order stays open.
        """
        running, self._running = self._running, None
        if running is None:
            return
        order, profiler, folder = running.order, running.profiler, None
        with contextlib.ExitStack() as afterwards:
            afterwards.enter_context(running.patches)
            afterwards.callback(self._session.bursts.resume)
            Tracer._active = None
            try:
                keep = keep and not running.is_superseded and self._has_steps(running)
                with running.mark:
                    if keep and not at_step_end:
                        running.mark.enter_context(profiler.mark(UNFINISHED_STEP))
                    elif keep:
                        self._mark_several_steps(running)
                if keep:
                    self._wait_for_device()
                    folder = tempfile.mkdtemp(prefix="telemetry-trace-")
            finally:
                if running.is_superseded:
                    profiler.let_go(in_child=False)
                else:
                    self._export(profiler, folder, job_goes_on)
        if folder is not None and running.first_step is not None:
            is_on_cpu = isinstance(profiler, TorchProfiler) and not profiler.uses_device
            steps = self._timeline.step - running.first_step
            self._answer(Exported(order, folder, running.first_step, steps, is_on_cpu))
        elif reason is not None:
            self._answer(Refused(order, reason))
        else:
            self._put_off = running

    def _export(self, profiler: FrameworkProfiler, folder: str | None, job_goes_on: bool) -> None:
        with contextlib.ExitStack() as unless_exported:
            if folder is not None:
                unless_exported.callback(shutil.rmtree, folder, ignore_errors=True)
            profiler.stop(folder, job_goes_on=job_goes_on and folder is not None)
            unless_exported.pop_all()

    def _before_another(self, ends_our_session: bool) -> None:
        """Give way to a profiler that the job is starting, on any thread.

        It cannot wait for the training thread, which may be waiting for it.
        """
        with self._lock:
            running = self._running
            if running is None or self._is_acting:
                return
            if not self._may_stop(running):
                running.is_superseded |= ends_our_session
                return
            with self._acting(running.order):
                self._stop(_YIELDED, keep=False)

    def _may_stop(self, running: _Running) -> bool:
        return running.profiler.stops_on_any_thread or running.thread == threading.get_ident()

    def _has_steps(self, running: _Running) -> bool:
        return running.first_step is not None and self._timeline.step > running.first_step

    def _wait_for_device(self) -> None:
        if self._timeline.device is not None:
            self._timeline.device.synchronize()

    def _answer(self, answer: Exported | Refused) -> None:
        if answer.order is not self._answered:
            self._answered = answer.order
            self.desk.answers.append(answer)
            self._session.wake()


atexit.register(Tracer.stop_if_left)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Tracer.forget_in_child)
