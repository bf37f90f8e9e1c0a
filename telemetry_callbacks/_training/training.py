"""The one interface that adapters drive. Each call reads the clock and appends to the timeline."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from threading import get_ident
from typing import Any

from .._core import alert_names
from .._core.categories import CHECKPOINT_SAVE, COMPILATION, DATA_LOADING, EVALUATION
from .._core.guard import guarded
from .._core.records import Ending
from .._platform.probes.cuda import is_capturing
from .._platform.probes.identity import DeviceIdentity, device_identity
from .._platform.ranks.world import torch_distributed
from .._session.causes.stacks import lines_on_stack
from .._session.process import may_be_reused_ray_worker
from .._session.recording import events
from .._session.recording import timeline as tl
from .._session.recording.events import State
from .._session.recording.losses import is_loss
from .._session.recording.timeline import TRANSFER, Frame
from .._session.session import Session
from .._session.state import Restored
from .amounts import AmountCounter
from .blocking import Blocking, in_backward_pass
from .collectives import CollectiveWatch
from .compiling import CompileWatch
from .devices import Devices
from .inputs import InputTimes
from .instrumentation import Instrumentation
from .job import Job, loader_settings, settings_of
from .metric_names import MetricNames
from .phases import PhaseNames, UserPhase
from .preemption import Place, Preemption
from .progress import Progress
from .results import BatchResult, StepCorrection
from .tensors import snapshot
from .tracing import Tracer
from .windows import WindowChores

FETCH = tl.DATA  # the activity of waiting for the next batch
_NO_RESULT = BatchResult()


class Training:
    """One fit, as an adapter tells it. Call it on the training thread, unless a method says otherwise.

    No method but `stop_if_preempted` raises: a fault of ours goes to the guard. This is a whole adapter,
    for a framework that calls three hooks, and has none around its loader or its checkpoints:

        class TelemetryCallback(Telemetry):
            _starts_itself = False

            def on_fit_start(self, trainer):
                self._fit = open_training(self, FitStart("toy"), trainer.callbacks)
                if self._fit is not None:
                    training, tools = self._fit
                    tools.patches.wrap(trainer, "next_batch", tools.timed(FETCH), "Input is not timed.")
                    tools.patches.wrap(trainer, "save", tools.timed(CHECKPOINT_SAVE), "Saves are not timed.")
                    training.begin(Job(trainer.step))
                    training.start_pass()

            def around_step(self, trainer, step, batch):
                if self._fit is None:
                    return step(batch)
                training, tools = self._fit
                counts = tools.count(batch)
                training.start_batch()
                loss = step(batch)
                training.end_batch(BatchResult([counts], trainer.step, loss))
                return loss

            def on_fit_end(self, trainer, error):
                if self._fit is not None:
                    training, _ = self._fit
                    training.close(error)
    """

    def __init__(self, session: Session, last_fit: Restored | None) -> None:
        """Set up the parts that record one fit.

        `last_fit` is how the callback's previous fit ended, if it has seen one.
        """
        self._session, self._timeline, self._guard = session, session.timeline, session.guard
        self._options, self._last_fit = session.options, last_fit
        self._times_parts = self._options.timer_log_level >= 2  # no other timer tells a batch's parts apart
        self._amounts = AmountCounter(self._options, self._guard)
        self._devices = Devices(session)
        self._inputs = InputTimes(self._timeline)
        self._tools = Instrumentation(
            session, self.enter, self.leave, self._amounts, self._inputs, self._devices
        )
        self._patches = self._tools.patches
        self._preemption = Preemption(session, self._patches, self._tools.timed(CHECKPOINT_SAVE))
        self.progress = Progress(session, self._preemption)
        self._metric_names = MetricNames(self._guard)
        self._phase_names = PhaseNames(self._guard)
        self._compiles = CompileWatch(
            self._enter_compilation, self.leave, self._timeline, self._patches, self._guard
        )
        self._chores = WindowChores(
            session, self.progress, self._devices, self._compiles, self._amounts, self._metric_names
        )
        self._job = Job(0)
        self._device = DeviceIdentity()
        self._tracer = Tracer(session)
        self._collectives: CollectiveWatch | None = None
        self._batch: Frame | None = None
        self._evaluation: Frame | None = None  # the outermost
        self._save: tuple[Frame, BaseException | None] | None = None  # with the error then being handled
        self._prepares_batches = True  # until a batch has shown that there is nothing to do before one
        self._has_batched = self._has_described_loader = self._loop_asks_to_stop = False
        if may_be_reused_ray_worker():
            self._guard.note("Ray may have started this worker long before, so `startup` is not measured.")
        session.before_close.append(self._finish)
        session.after_close.append(self._chores.write_to_loggers)
        self._compiles.watch_what_is_loaded()

    @guarded
    def begin(self, job: Job) -> None:
        """Begin training, just before the first step, once any checkpoint is restored.

        A later call updates the settings that its `job` has.
        """
        session, chores = self._session, self._chores
        if session.begun:
            for name, value in settings_of(job, self._device, self._options).items():
                if name in job.settings or name == "precision":
                    chores.describe(name, value)
            return
        self._job = chores.job = job
        self._prepares_batches = True
        self._continue_last_fit(job.step)
        self._timeline.follow_this_thread(lines_on_stack())
        chores.start_window(job.step)
        with self._guard("Finding the device"):
            self._devices.follow(job.device)
            self._device = device_identity(job.device)
        settings = settings_of(job, self._device, self._options)
        if self._preemption.obstacle:
            settings["notice_obstacle"] = self._preemption.obstacle
        chores.settings |= settings
        self._amounts.expect(job)
        session.begin(job.step, settings, self._device, job.framework_loggers)
        if job.why_no_flop_count:
            self._amounts.cannot_count_flops(job.why_no_flop_count)
        chores.count_parameters()
        self._compiles.watch_what_is_loaded()
        if self._options.save_on_preemption is not None or self._loop_asks_to_stop:
            self._preemption.listen(job.last_save, job.step)
        self._tracer.begin(settings.get("backend"), job.device)
        if self.progress.ranks > 1:
            self._watch_other_ranks(job)

    @guarded
    def start_pass(self, loader: Any = None) -> None:
        """Start a pass over the data, before the first fetch of each epoch or evaluation.

        The `loader` tells each batch's size.
        """
        evaluating = self.progress.evaluating
        self._inputs.start_pass(evaluating)
        self._compiles.watch_what_is_loaded()
        if evaluating:
            return
        self._amounts.follow(loader)
        if not self._has_described_loader:
            for name, value in loader_settings(loader).items():
                self._has_described_loader = True
                self._chores.describe(name, value)

    @guarded
    def end_epoch(self, epoch: int) -> None:
        """End an epoch, after its last batch and any evaluation that belongs to it."""
        self._chores.end_window_if_due()
        self._chores.describe_counts()
        self._timeline.append(events.EpochEnd({"perf/epoch": epoch}, None))
        self._chores.count_parameters()
        self._chores.write_to_loggers()

    @guarded
    def enter(self, activity: State | UserPhase, since_ns: int | None = None, /) -> Frame | None:
        """Start anything but a batch: `FETCH`, `PEERS`, a category or a `UserPhase`.

        It gives a token for `leave`. Other threads keep nobody waiting, so their calls book nothing.
        What is over by the time it is known needs no `leave`: an activity that began at `since_ns`,
        or a `TRANSFER` to the device, which began as the last fetch ended.
        """
        if get_ident() != self._timeline.thread:
            return None
        if self._tools.tuning.is_on:
            self._timeline.append(events.Alive())
            return None
        progress = self.progress
        if activity == TRANSFER:
            self._inputs.end_transfer(progress.evaluating)
            return None
        if self._job.logs_after_step and progress.step >= progress.window_end:
            self._chores.end_window_if_due()
        if activity == FETCH:
            return self._inputs.start_fetch(progress.evaluating)
        if isinstance(activity, UserPhase) and activity.productive:
            if not progress.begun:
                self._devices.follow(None)  # a loop's first rollout comes before its first step
            # What an evaluation generates or scores is evaluation.
            name = None if progress.evaluating else self._phase_names.part(activity.name)
            return None if name is None else self._timeline.enter_part(name, activity.includes_waits)
        state = self._phase_names.category(activity.name) if isinstance(activity, UserPhase) else activity
        if state is None:
            return None
        if since_ns is not None:
            self._timeline.backdate(state, since_ns)
            return None
        return self._enter_state(state)

    @guarded
    def leave(self, token: Frame | None, /) -> None:
        """End what `enter` or `start_batch` began, when it is over, also by an error.

        Tokens may come in any order.

        A batch that is left with no `end_batch` to follow counts for nothing.
        """
        if token is None:
            return
        if token is self._batch:
            self._leave_batch(token)
        elif token[0] == FETCH:
            self._inputs.end_fetch(token)
        elif len(token) > 1:
            self._timeline.leave_part(token)
        else:
            self._leave_state(token)

    @guarded
    def start_batch(self, part: int = tl.COMPUTE, /) -> Frame | None:
        """Start the work on a batch. Pass `FORWARD` if `mark` will tell its parts apart.

        It gives a token for `leave`. Inside an evaluation, batches only give its input statistics.
        """
        if self._evaluation is not None:
            self._inputs.start_evaluation_batch()
            return None
        if self._prepares_batches:
            self._prepare_batch()
        batch = self._batch = self._timeline.enter(part)
        self.progress.in_batch = True
        return batch

    @guarded
    def mark(self, part: int, loss: Any = None, /) -> None:
        """Mark where a batch goes on with `FORWARD`, `OPTIMIZER`, or `BACKWARD` from `loss`."""
        if (batch := self._batch) is not None and batch[0] != part:
            self._timeline.change(batch, part, self._times_parts)
            if loss is not None and self._collectives is not None:
                self._collectives.before_backward(loss)

    @guarded
    def end_batch(self, result: BatchResult | StepCorrection = _NO_RESULT, /) -> None:
        """Record a batch's result, when it is known.

        It leaves the batch, unless `leave` has done so already.
        """
        if isinstance(result, StepCorrection):
            kind = events.StepEnd if result.by_last_batch else events.Renumber
            self._timeline.append(kind(result.step))
            self.progress.step = self._timeline.step = result.step
            return
        if self._evaluation is not None:
            self._inputs.end_evaluation_batch(counted=self._session.begun)
            return
        if self._batch is not None:
            self._leave_batch(self._batch)
        if self._options.timer_barriers:
            self._barrier("train/step stop")
        progress, timeline, step = self.progress, self._timeline, result.step
        if step is not None and step <= progress.step:
            step = None
        counts, loss, marker = self._amounts.total(result.counts), result.loss, None
        if result.loss_may_change:
            loss = snapshot(loss)
            marker = self._devices.mark_after((loss, counts.tokens))
        elif getattr(loss, "is_cuda", False) or getattr(counts.tokens, "is_cuda", False):
            marker = self._devices.mark_other_gpus((loss, counts.tokens))
        timeline.append(
            events.BatchEnd(
                loss,
                counts.samples,
                counts.tokens,
                counts.flops,
                counts.positions,
                counts.size,
                step,
                result.loss_factor,
                result.loss_is_mean,
                marker,
            )
        )
        if step is not None:
            progress.step = timeline.step = step
            if step >= progress.window_end and not self._job.logs_after_step:
                self._chores.end_window()
            if self._tracer.desk.order is not None:
                self._tracer.after_step(step)
        if result.logged:
            self._check_losses(result.logged)
        if self._preemption.is_listening and self._job.last_save is None:
            self._preemption.arrive(Place.STEP_END, step or progress.step + 1)

    @guarded
    def record(self, values: Mapping[str, Any], averaged: bool = True) -> Mapping[str, Any] | None:
        """Record scalars when the job logs them, on any thread.

        They are averaged over the window or the evaluation. It gives the copies that it keeps for that.

        Values that are not `averaged`, such as an evaluation's results, belong to the present step.
        They are not copied, so nothing may change them any more.
        """
        mark_after, names = self._devices.mark_after, self._metric_names.kept_of(values)
        if not averaged:
            kept = {name: values[name] for name in names}
            self._timeline.append(events.StepValues(kept, mark_after(kept.values())))
        elif self._timeline.device is not None and is_capturing():
            self._guard.note("Values recorded while a CUDA graph is captured are left out.")
        else:
            kept = {name: snapshot(values[name]) for name in names}
            if kept:
                marker = mark_after(kept.values())
                self._timeline.append(events.Recorded(kept, marker, self.progress.evaluating))
            return kept
        return None

    def stop_if_preempted(
        self, place: Place = Place.STEP_END, save: Callable[[int], object] | None = None
    ) -> None:
        """Tell that the fit has come to `place`.

        After a notice, it saves and exits where a checkpoint is whole.

        A job with no `last_save` saves for itself. There the first call makes SIGTERM a notice, and the
        caller reads `progress.is_stopping`, or gives the function that is to `save` in a long wait.
        """
        if self._session.closed or get_ident() != self._timeline.thread:
            return
        if self._tools.tuning.is_on:  # a search trains on weights that it will throw away
            return
        if self._job.last_save is not None:
            self._preemption.arrive(place, self.progress.step)
            return
        if place is Place.PAUSE:
            self._listen_for_the_loop()
        if not self.progress.in_batch:
            self._preemption.arrive(place, self.progress.step, save)

    @guarded
    def close(self, error: BaseException | None, *, discard: bool = False) -> None:
        """End the attempt, however the fit ends, on any thread.

        `discard` leaves no trace of what was no fit after all.
        """
        if discard:
            self._session.discard()
        else:
            self._session.close(error)

    def _continue_last_fit(self, step: int) -> None:
        """Join the run of the callback's previous fit, if this one goes on from its steps."""
        if step and (last := self._last_fit) is not None and not self._session.is_restored:
            carried = last.carried
            if carried is None or carried.step == step or carried.attempts[-1][0] != "completed":
                self._session.restore(last)

    def _watch_other_ranks(self, job: Job) -> None:
        blocking = Blocking(self._timeline, self._tools.on_training_thread)
        self._session.timers.book_waits(blocking)
        hidden_waits = job.hidden_waits
        if not hidden_waits and not self._options.patch_torch:
            hidden_waits = "With patch_torch=False, waits for other ranks count as `productive`."
        if not hidden_waits and torch_distributed() is not None:
            self._collectives = CollectiveWatch(blocking, job.model, self._patches, self._guard)
            hidden_waits = self._collectives.hidden_waits
        if hidden_waits:
            self._guard.note(hidden_waits)
            self._chores.describe("hidden_waits", not self._options.timer_barriers or None)

    @guarded
    def _listen_for_the_loop(self) -> None:
        if not self._loop_asks_to_stop:
            self._loop_asks_to_stop = self._prepares_batches = True
            if self._session.begun and not self._preemption.is_listening:
                self._preemption.listen(None, self.progress.step)

    def _enter_state(self, state: State) -> Frame | None:
        if state == DATA_LOADING and self._evaluation is not None:
            return None
        if state == CHECKPOINT_SAVE and self._timeline.stack[-1][0] == CHECKPOINT_SAVE:
            return None
        if state == EVALUATION:
            self._tracer.before_evaluation()
        elif state == CHECKPOINT_SAVE and self.progress.is_stopping:
            self._tracer.close(keep=False)
        frame = self._timeline.enter(tl.DATA if state == DATA_LOADING else state)
        if state == CHECKPOINT_SAVE and self._save is None:
            self._save = frame, sys.exc_info()[1]
            self._timeline.before_save()
        if state == EVALUATION and self._evaluation is None:
            self._evaluation, self.progress.evaluating = frame, True
            self._inputs.start_pass(evaluating=True)
        return frame

    def _leave_state(self, frame: Frame) -> None:
        if frame is self._evaluation:
            self._inputs.end_evaluation_batch(counted=self._session.begun)
            self._evaluation, self.progress.evaluating = None, False
        self._timeline.leave(frame)
        if frame[0] == EVALUATION and self._evaluation is None:
            self._tracer.after_evaluation()
        if self._save is not None and frame is self._save[0]:
            error, earlier, self._save = sys.exc_info()[1], self._save[1], None
            # The last save after a notice leaves by SystemExit once it is whole.
            is_last = isinstance(error, SystemExit) and self.progress.is_stopping
            if error is not None and error is not earlier and not is_last:
                message = f"A save raised {type(error).__name__}."
                self._timeline.append(events.Occurrence(alert_names.FAILED_SAVE, message))

    def _prepare_batch(self) -> None:
        """Do what only the first batch needs, or only some jobs and options."""
        progress, job, options = self.progress, self._job, self._options
        if not self._has_batched:
            self._has_batched = True
            self._timeline.change(self._timeline.base, tl.OTHER)
        if job.logs_after_step and progress.step >= progress.window_end:
            self._chores.end_window_if_due()
        if self._preemption.is_due and job.last_save is None and not self._loop_asks_to_stop:
            self._preemption.give_up("The loop never reads `should_stop`, so SIGTERM ends it unsaved.")
        if self._amounts.wants_flop_count and job.counts_torch_flops:
            self._amounts.start_counting_flops()
        if options.timer_barriers:
            self._barrier("train/step start")
        self._prepares_batches = (
            job.logs_after_step
            or self._preemption.is_listening
            or options.flops_per_batch == "auto"
            or options.timer_barriers
        )

    def _leave_batch(self, batch: Frame) -> None:
        self._batch, self.progress.in_batch = None, False
        self._timeline.leave(batch)
        if self._amounts.wants_flop_count:
            self._amounts.stop_counting_flops()

    def _check_losses(self, logged: Mapping[str, Any]) -> None:
        if losses := {
            name: snapshot(logged[name]) for name in self._metric_names.kept_of(logged) if is_loss(name)
        }:
            self._timeline.append(events.LoggedLosses(losses, self._devices.mark_after(losses.values())))

    def _enter_compilation(self) -> Frame | None:
        is_waited_for = self._tools.on_training_thread() or (self.progress.in_batch and in_backward_pass())
        return self._timeline.enter(COMPILATION) if is_waited_for else None

    def _barrier(self, name: str) -> None:
        frame = self._timeline.enter(tl.BARRIER)
        try:
            self._session.timers.barrier(name)
        finally:
            self._timeline.leave(frame)

    def _finish(self, status: Ending | None) -> None:
        try:
            self._amounts.stop_counting_flops()
            self._tracer.close(keep=status == "completed")
            if status is not None:
                if self._save is not None:
                    message = "The attempt ended in the middle of a save."
                    self._timeline.append(events.Occurrence(alert_names.FAILED_SAVE, message))
                with self._guard("Closing"):
                    self._job.before_close(status)
                if self._session.begun:
                    self._chores.end_window(is_last=True)
                self._devices.note_errors()
        finally:
            self._patches.undo()
            # They lead to the model, whose memory must not wait for the garbage collector.
            self._job = self._chores.job = Job(0)
            self._collectives = None


def training_for(session: Session, last_fit: Restored | None) -> tuple[Training, Instrumentation]:
    """Make the two objects that an adapter works with. Adapters get them from `open_training`."""
    training = Training(session, last_fit)
    return training, training._tools
