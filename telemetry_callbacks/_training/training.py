"""The one interface that adapters drive. Each call reads the clock and appends to the timeline."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from .._core import alert_names
from .._core.categories import CHECKPOINT_SAVE, COMPILATION, CUSTOM_PREFIX, DATA_LOADING, EVALUATION
from .._core.guard import guarded
from .._core.patches import Patches
from .._core.records import Ending, Setting, Settings
from .._platform.probes.cuda import is_capturing
from .._platform.probes.identity import DeviceIdentity, device_identity
from .._platform.ranks.world import torch_distributed
from .._session.causes.stacks import lines_on_stack
from .._session.process import may_be_reused_ray_worker
from .._session.recording import events
from .._session.recording import timeline as tl
from .._session.recording.events import State
from .._session.recording.losses import is_loss
from .._session.recording.timeline import Frame
from .._session.session import Session
from .amounts import AmountCounter, BatchCounts
from .blocking import Blocking, in_backward_pass
from .collectives import CollectiveWatch
from .compiling import CompileWatch
from .devices import Devices
from .hooks import Hooks
from .inputs import InputTimes
from .job import Job, settings_of
from .phases import PhaseNames
from .preemption import Preemption
from .tensors import snapshot
from .tracing import SlowdownTrace

_Result = TypeVar("_Result")
_CROWDED_EVENTS = 8_000


class Training:
    """A fit, as a framework's hooks tell it. For the training thread, unless a method says otherwise.

    The usual order is `begin`, then for each epoch `start_pass`, then for each batch `start_fetch`,
    `end_fetch`, `measure`, `start_batch`, `mark` and `end_batch`, then `end_epoch`. `enter` and `leave`
    bracket anything else. No method but `stop_if_preempted` raises: a fault goes to `guard`.
    """

    def __init__(self, session: Session) -> None:
        self.options = session.options
        self.guard = self._guard = session.guard
        self.patches = Patches(session.guard)
        self.now_ns = session.timeline.now_ns
        self.step = 0  # optimizer steps finished
        self.window_end = 0  # the window ends once so many are
        self._session, self._timeline = session, session.timeline
        self._job = Job(0)
        self.amounts = AmountCounter(self.options, self.guard)
        self.devices = Devices(session)
        self._inputs = InputTimes(self._timeline)
        self._phase_names = PhaseNames(self.guard)
        self._compiles = CompileWatch(
            self._enter_compilation, self.leave, self._timeline, self.patches, self.guard
        )
        self.hooks = Hooks(self._timeline, self.patches, self.guard)
        self.preemption = Preemption(session, self.patches)
        self._trace: SlowdownTrace | None = None
        self._collectives: CollectiveWatch | None = None
        self._settings: dict[str, Setting] = {}
        self._batch: Frame | None = None
        self.in_batch = False
        self._evaluation: Frame | None = None  # the outermost
        self._save: tuple[Frame, BaseException | None] | None = None  # with the error then being handled
        self._window_start = self._checked_step = 0
        self._has_batched = self._has_ended_a_window = False
        self.before_close: list[Callable[[Ending], object]] = []  # an adapter's last words
        if may_be_reused_ray_worker():
            self.guard.note("Ray may have started this worker long before, so `startup` is not measured.")
        session.before_close.append(self._finish)
        session.after_close.append(self._write_to_loggers)
        self._compiles.watch_what_is_loaded()

    @property
    def begun(self) -> bool:
        return self._session.begun

    @property
    def closed(self) -> bool:
        return self._session.closed

    @property
    def ranks(self) -> int:
        return self._session.find_world().size

    @property
    def rank(self) -> int:
        return self._session.world.rank

    @property
    def in_custom_phase(self) -> bool:
        return any(str(state).startswith(CUSTOM_PREFIX) for (state,) in self._timeline.stack)

    @property
    def evaluating(self) -> bool:
        return self._evaluation is not None

    def on_training_thread(self) -> bool:
        return threading.get_ident() == self._timeline.thread

    # The fit

    @guarded
    def begin(self, job: Job) -> None:
        session = self._session
        self._job = job
        self._timeline.follow_this_thread(lines_on_stack())
        self._count_from(job.step)
        device = DeviceIdentity()
        with self._guard("Finding the device"):
            self.devices.follow(job.device)
            device = device_identity(job.device)
        settings = settings_of(job, device, self.options)
        self._settings |= settings
        self.amounts.split = job.split_batch
        self._expect_batch_size()
        session.begin(job.step, settings, device, job.surroundings)
        self._count_parameters()
        self._compiles.watch_what_is_loaded()
        self._checked_step = job.step
        if self.options.save_on_preemption is not None:
            self.preemption.listen(job.last_save)
        if self.options.trace_on_slowdown and session.world.rank == 0:
            with self._guard.outside("Preparing trace_on_slowdown"):
                self._trace = SlowdownTrace(session, settings.get("backend"), self.patches)
        if self.ranks > 1:
            blocking = Blocking(self._timeline, self.on_training_thread)
            session.timers.book_waits(blocking)
            if job.hidden_waits:
                self.guard.note(job.hidden_waits)
            elif torch_distributed() is not None:
                self._collectives = CollectiveWatch(blocking, job.model, self.patches, self.guard)

    @guarded
    def describe(self, name: str, value: Setting) -> None:
        """A setting that is learnt late, or has changed."""
        if value is not None and self._settings.get(name) != value:
            self._settings[name] = value
            self._timeline.append(events.Entry(Settings({name: value})))
            self._expect_batch_size()

    @guarded
    def start_pass(self) -> None:
        """Over the training data, or inside an evaluation over its data. Its first batch is timed."""
        self._inputs.start_pass(self.evaluating)
        self._compiles.watch_what_is_loaded()

    @guarded
    def end_epoch(self, epoch: int) -> None:
        self._end_window_if_due()
        self._timeline.append(events.EpochEnd({"perf/epoch": epoch}, None))
        self._count_parameters()
        self._write_to_loggers()

    # Input

    @guarded
    def start_fetch(self) -> Frame | None:
        """A fetch on another thread keeps nobody waiting, and is not booked."""
        if threading.get_ident() != self._timeline.thread:
            return None
        if self._job.logs_after_step:
            self._end_window_if_due()
        return self._inputs.start_fetch(self._evaluation is not None)

    @guarded
    def end_fetch(self, fetch: Frame | None) -> None:
        if fetch is not None:
            self._inputs.end_fetch(fetch)

    def fetch(self, advance: Callable[[], _Result]) -> _Result:
        fetch = self.start_fetch()
        try:
            return advance()
        finally:
            self.end_fetch(fetch)

    @guarded
    def end_transfer(self) -> None:
        """The batch has been on its way to the device since its fetch ended."""
        self._inputs.end_transfer(self._evaluation is not None)

    @guarded
    def measure(self, batch: Any) -> BatchCounts | None:
        """For `end_batch`. Call it before the step, which may take the batch apart; None if it is unseen."""
        if self._inputs.awaits_first_batch:
            self._inputs.has_first_batch(batch)
        return self.amounts.of(batch)

    # Batches. Inside an evaluation, they give its input statistics alone.

    @guarded
    def start_batch(self, part: int = tl.COMPUTE) -> None:
        if self._evaluation is not None:
            self._inputs.start_evaluation_batch()
            return
        if not self._has_batched:
            self._has_batched = True
            self._timeline.change(self._timeline.base, tl.OTHER)
        if self._job.logs_after_step:
            self._end_window_if_due()
        if self.amounts.wants_flop_count and self._job.counts_torch_flops:
            self.amounts.start_counting_flops()
        if self.options.timer_barriers:
            self._barrier("train/step start")
        self._batch, self.in_batch = self._timeline.enter(part), True

    @guarded
    def mark(self, part: int, loss: Any = None) -> None:
        """The batch goes on with `FORWARD`, `OPTIMIZER`, or `BACKWARD` from `loss`."""
        if (batch := self._batch) is not None and batch[0] != part:
            # Only the timers of level 2 tell a batch's parts apart.
            self._timeline.change(batch, part, marked=self.options.timer_log_level >= 2)
            if loss is not None and self._collectives is not None:
                self._collectives.before_backward(loss)

    @guarded
    def leave_batch(self) -> None:
        """Its work is over. If `end_batch` does not follow, as after an error, it counts for nothing."""
        if (batch := self._batch) is not None:
            self._batch, self.in_batch = None, False
            self._timeline.leave(batch)

    @guarded
    def end_batch(
        self,
        measured: Sequence[BatchCounts | None] = (),
        step: int | None = None,
        loss: Any = None,
        loss_factor: float = 1.0,
        loss_is_mean: bool = False,
        *,
        loss_may_change: bool = False,
    ) -> None:
        """`measured` is what fed it, and `step` the steps finished now. `BatchEnd` explains the loss."""
        if self._evaluation is not None:
            self._inputs.end_evaluation_batch(counted=self.begun)
            return
        if self._batch is not None:
            self.leave_batch()
        if self.options.timer_barriers:
            self._barrier("train/step stop")
        if step is not None and step <= self.step:
            step = None
        timeline = self._timeline
        amounts, marker = self.amounts.total(measured), None
        if loss_may_change:
            loss = snapshot(loss)
            marker = self.devices.mark_after((loss, amounts[1]))
        elif getattr(loss, "is_cuda", False) or getattr(amounts[1], "is_cuda", False):
            marker = self.devices.mark_other_gpus((loss, amounts[1]))
        timeline.append(events.BatchEnd(loss, *amounts, step, loss_factor, loss_is_mean, marker))
        if step is not None:
            self.step = timeline.step = step
            if step >= self.window_end and not self._job.logs_after_step:
                self._end_window()
            if self._trace is not None:
                self._trace.after_step(step)

    @guarded
    def correct_step(self, step: int, *, by_last_batch: bool) -> None:
        """The finished steps turn out to be more: the last batch made them, or the count has jumped."""
        self._timeline.append(events.StepEnd(step) if by_last_batch else events.Renumber(step))
        self.step = self._timeline.step = step

    def stop_if_preempted(self) -> None:
        """Call it after a batch, where a checkpoint would be whole. After a notice it saves, and exits."""
        if self.step > self._checked_step and self._job.last_save is not None and not self.closed:
            self._checked_step = self.step
            with self._guard("Agreeing on a step to stop at"):
                self.preemption.reach(self.step)
            if self.preemption.is_due:
                save = self.timed(CHECKPOINT_SAVE)(self.preemption.save_and_exit)
                save(self._job.last_save, self.step)

    # Phases

    @guarded
    def enter(self, state: State) -> Frame | None:
        """Book the time until `leave` under a category. None on another thread, which blocks nothing."""
        if not self.on_training_thread() or (self.evaluating and state == DATA_LOADING):
            return None
        if self._job.logs_after_step:
            self._end_window_if_due()
        if state == CHECKPOINT_SAVE and self._timeline.stack[-1][0] == CHECKPOINT_SAVE:
            return None
        frame = self._timeline.enter(tl.DATA if state == DATA_LOADING else state)
        if state == CHECKPOINT_SAVE and self._save is None:
            self._save = frame, sys.exc_info()[1]
            self._timeline.before_save()
        if state == EVALUATION and self._evaluation is None:
            self._evaluation = frame
            self._inputs.start_pass(evaluating=True)
        return frame

    @guarded
    def enter_phase(self, name: str) -> Frame | None:
        """The same for a name that the user gave."""
        category = self._phase_names.category(name) if self.on_training_thread() else None
        return None if category is None else self.enter(category)

    @guarded
    def leave(self, frame: Frame | None) -> None:
        if frame is not None:
            if frame is self._evaluation:
                self._inputs.end_evaluation_batch(counted=self.begun)
                self._evaluation = None
            self._timeline.leave(frame)
            if self._save is not None and frame is self._save[0]:
                error, earlier, self._save = sys.exc_info()[1], self._save[1], None
                if isinstance(error, Exception) and error is not earlier:
                    message = f"A save raised {type(error).__name__}."
                    self._timeline.append(events.Occurrence(alert_names.FAILED_SAVE, message))

    def timed(
        self, state: State, when: Callable[..., object] | None = None
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """A wrapper for `patches.wrap` that books the calls whose arguments `when` accepts."""

        def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
            def timed_call(*args: Any, **kwargs: Any) -> Any:
                frame = None
                with self._guard("Timing a call"):
                    frame = self.enter(state) if when is None or when(*args, **kwargs) else None
                try:
                    return original(*args, **kwargs)
                finally:
                    self.leave(frame)

            return timed_call

        return wrapper

    @guarded
    def backdate(self, state: State, since_ns: int) -> None:
        """The time from `since_ns` until now turns out to have been spent in `state`."""
        self._timeline.backdate(state, since_ns)

    # Values

    @guarded
    def record(self, values: Mapping[str, Any]) -> None:
        """The user's, for the mean over a window or an evaluation. From any thread."""
        if self._timeline.device is not None and is_capturing():
            self._guard.note("Values recorded while a CUDA graph is captured are left out.")
            return
        kept = {name: snapshot(value) for name, value in values.items()}
        self._timeline.append(events.Recorded(kept, self.devices.mark_after(kept.values()), self.evaluating))

    @guarded
    def log(self, values: dict[str, Any]) -> None:
        """Values of the present step, such as an evaluation's results, which nothing changes any more."""
        self._timeline.append(events.StepValues(values, self.devices.mark_after(values.values())))

    @guarded
    def check_losses(self, logged: Mapping[str, Any]) -> None:
        """Looks for losses among what the last batch logged, where `end_batch` was given none."""
        if losses := {name: snapshot(value) for name, value in logged.items() if is_loss(name)}:
            self._timeline.append(events.LoggedLosses(losses, self.devices.mark_after(losses.values())))

    def _expect_batch_size(self) -> None:
        """Only a torch loader's: elsewhere the setting may be that of all ranks together."""
        if "num_workers" in self._settings and type(size := self._settings.get("batch_size")) is int:
            self.amounts.reader.batch_size = size

    def _count_from(self, step: int) -> None:
        length = self.options.log_every_n_steps
        self.step = self._timeline.step = self._window_start = step
        self.window_end = (step // length + 1) * length

    def _end_window_if_due(self) -> None:
        if self.step >= self.window_end and self._batch is None and self.begun:
            self._end_window()

    def _end_window(self, *, is_last: bool = False) -> None:
        values: dict[str, Any] = {}
        if self.step > self._window_start:
            with self._guard("Reading the framework's figures"):
                values = self._job.window_values(is_last)
        if not self._has_ended_a_window:
            self._has_ended_a_window = True
            self._count_parameters()
        timeline = self._timeline
        marker = self.devices.mark_other_gpus(values.values(), timeline.mark())
        timeline.append(events.WindowEnd(values, marker, self._session.timers.cut()))
        self._count_from(self.step)
        if is_last:
            return
        self._session.free_read_values()
        self._write_to_loggers()
        self.devices.follow(self._job.device)
        self._compiles.watch_what_is_loaded()
        if (backlog := len(timeline.events)) > _CROWDED_EVENTS:
            self._session.wake()
            if backlog > 2 * _CROWDED_EVENTS:
                # Only steps of a few microseconds outrun the worker. They let it have the GIL.
                time.sleep(0.001)

    def _count_parameters(self) -> None:
        """Lazy layers get theirs in the first step, and fine-tuning unfreezes some between epochs."""
        with self._guard("Counting the parameters"):
            self.describe("parameter_count", self._job.count_parameters())

    def _write_to_loggers(self) -> None:
        if self._session.dispatcher is not None and self.on_training_thread():
            self._session.dispatcher.write_inline()

    def _enter_compilation(self) -> Frame | None:
        is_waited_for = self.on_training_thread() or (self.in_batch and in_backward_pass())
        return self._timeline.enter(COMPILATION) if is_waited_for else None

    def _barrier(self, name: str) -> None:
        frame = self._timeline.enter(tl.BARRIER)
        try:
            self._session.timers.barrier(name)
        finally:
            self._timeline.leave(frame)

    def _finish(self, status: Ending | None) -> None:
        try:
            self.amounts.stop_counting_flops()
            if self._trace is not None and self.on_training_thread():
                self._trace.stop()
            if status is not None:
                for action in self.before_close:
                    with self._guard("Closing"):
                        action(status)
                if self.begun:
                    self._end_window(is_last=True)
                self.devices.note_errors()
        finally:
            self.patches.undo()
            # They lead to the model, whose memory must not wait for the garbage collector.
            self._job, self._collectives, self.before_close = Job(0), None, []
