"""Turns one rank's timeline into journal records, off the training thread."""

from __future__ import annotations

from collections import Counter, deque
from itertools import repeat
from operator import add, indexOf, is_, sub

from ..._core import categories, row_math
from ..._core.guard import Guard
from ..._core.parts import ROLLOUT
from ..._core.records import Begin, Event, JournalRecord, Phase, Scalars, Steps
from ..._platform.probes.cuda import locating_many
from . import timeline as tl
from .events import (
    BatchEnd,
    Entry,
    EpochEnd,
    EvaluationBatch,
    InputTime,
    LoggedLosses,
    Occurrence,
    PartChange,
    PartTallies,
    Recorded,
    Renumber,
    SideTime,
    State,
    StepEnd,
    StepValues,
    Switch,
    TimelineEvent,
    Valued,
    WindowEnd,
)
from .parts import PartBook
from .spans import SpanBook, category_of
from .values import ValueReader
from .windows import WindowBuilder, numbers_in

# The states that each built-in timer covers, and its log level.
BUILTIN_TIMERS = {
    "train/step": (0, (tl.COMPUTE, tl.FORWARD, tl.BACKWARD, tl.OPTIMIZER, tl.SYNC, tl.BACKWARD_SYNC)),
    "train/step/barrier_wait": (0, (tl.BARRIER,)),
    "train/data": (1, (tl.DATA, tl.TRANSFER)),
    "train/forward": (2, (tl.FORWARD,)),
    "train/backward": (2, (tl.BACKWARD, tl.BACKWARD_SYNC)),
    "train/optimizer": (2, (tl.OPTIMIZER,)),
}
_MAX_PHASES_IN_A_ROW = 64
_BATCH_INPUTS = ("train/blocked", "train/transfer", "train/compute")

# Time so far in compute, data and collectives, and when that was: all in nanoseconds.
_Reading = tuple[int, int, int, int]


class Recorder:
    """Turns one rank's timeline events into rows, windows and other records.

    Every nanosecond since `origin_ns` lands in exactly one state. For the worker thread alone.
    """

    def __init__(
        self,
        events: deque[TimelineEvent],
        origin_ns: int,
        timer_level: int,
        reader: ValueReader,
        guard: Guard,
    ) -> None:
        self.windows = WindowBuilder(guard)
        self.spans = SpanBook()
        self._parts = PartBook()
        self.step = 0
        self.first_step: int | None = None  # the steps finished by the end of this attempt's first
        self._before_training: Counter[str] = Counter()
        self.progress_ns = origin_ns  # the latest change of state
        self.moved = False  # whether the last drain found the training thread or its device further on
        self._events, self._origin, self._reader, self._guard = events, origin_ns, reader, guard
        self._timers = {
            name: states for name, (level, states) in BUILTIN_TIMERS.items() if level <= timer_level
        }
        self._out: list[JournalRecord] = []
        self._spent = [0] * (tl.PHASE + 1)
        self._host_spent = [0] * (tl.PHASE + 1)
        self._state = tl.PHASE
        self._host_ns = origin_ns
        self._category = categories.STARTUP
        self._phase_start = origin_ns
        self._phases: list[Phase] = []
        self._row_start: _Reading = (0, 0, 0, origin_ns)
        self._batch_end = self._row_start
        self._batch_inputs = [(0, 0, 0)]  # the totals of `_BATCH_INPUTS` as each batch ended
        self._batches_in_row = 0
        self._row_size: float = 0
        self._evaluated_until = 0
        self._block: Steps | None = None
        self._window_steps = 0
        self._window_time = 0
        self._window_spent = list(self._spent)
        self._epoch_start = (origin_ns, 0, self.windows.total_samples)

    @property
    def state(self) -> State:
        return self._category if self._state == tl.PHASE else self._state

    def at(self, ns: int) -> int:
        return (ns - self._origin) // 1000

    def timer_seconds(self) -> dict[str, float]:
        spent = self._spent
        return {name: sum(spent[state] for state in states) / 1e9 for name, states in self._timers.items()}

    def training_ns(self) -> Counter[str]:
        """Give the nanoseconds by category since the end of the first step."""
        times = Counter(self.spans.phase_ns)
        for state in range(tl.PHASE):
            times[category_of(state)] += self._spent[state]
        return times - self._before_training

    def drain(self, *, without_device: bool = False) -> list[JournalRecord]:
        """Take the events that the device has reached. `without_device` takes the rest at host time."""
        with self._guard("reading the timeline"), locating_many():
            events = self._take(reached=True)
            if without_device:
                events += self._take(reached=False)
            self.moved = bool(events)
            self.spans.gather()
            self._consume(events)
            self._digest()
        self._close_block()
        out, self._out = self._out, []
        return out

    def open_row(self, now_ns: int) -> Steps:
        """The time since the last finished step, as if the current state ended now."""
        now_ns = max(now_ns, self.progress_ns)
        spent = list(self._spent)
        spent[self._state] += now_ns - self.progress_ns
        phases = list(self._phases)
        if self._state == tl.PHASE:
            phases.append(self._phase_until(now_ns))
        block = Steps(self.at(self._row_start[3]), self.step, [], [], [], [], [], [], 0)
        self._add_row(block, reading := _read(spent, now_ns), phases)
        if self._parts.is_used:
            self._parts.fill_open_row(block, _work(reading))
        has_saved = any(phase.category == categories.CHECKPOINT_SAVE for phase in phases)
        if has_saved and block.compute == block.sync and self._state != tl.PEERS:
            # The ranks have only met, as Lightning's do before a fetch. A stop here loses no work.
            block.other, block.compute, block.sync = [block.other[0] + block.sync[0]], [0], [0]
        return _without_zeros(block)

    def _take(self, *, reached: bool) -> list[TimelineEvent]:
        """Take the events that the device has `reached`, with their values read; or else all, without
        tensors.
        """
        waiting = self._events
        events = list(map(deque.popleft, repeat(waiting, len(waiting))))
        # One pass sets aside the plain switches, which are most of the events.
        others = [event for event in events if type(event) is not Switch or event.marker is not None]
        if reached and (unready := next(filter(_awaits_device, others), None)) is not None:
            waiting.extendleft(reversed(_cut_at(events, unready)))
            _cut_at(others, unready)
        batches = [event for event in others if type(event) is BatchEnd]
        valued = [event for event in others if isinstance(event, Valued)]
        self._reader.read_in_place(batches, valued, exist=reached)
        return events

    def _consume(self, events: list[TimelineEvent]) -> None:
        spent, host_spent = self._spent, self._host_spent
        state, last, last_host = self._state, self.progress_ns, self._host_ns
        spans, phase = self.spans.waiting, tl.PHASE
        try:
            for event in events:
                if type(event) is not Switch:
                    self.progress_ns, self._state = last, state
                    self._end_batch(event) if type(event) is BatchEnd else self._obey(event)
                    continue
                now = host = event.ns
                if event.marker is not None:
                    now = max(host, event.marker.reached_ns() or 0)
                if spans and spans[0][0] <= host:
                    ended = self._category if state == tl.PHASE else state
                    self.spans.end_state(ended, last_host, last, host, self.step)
                # Whatever the host did while the device was still busy cost nothing.
                if now > last:
                    spent[state] += now - last
                    last = now
                if host > last_host:
                    host_spent[state] += host - last_host
                    last_host = host
                if state == phase:
                    self._end_phase(last)
                if type(entered := event.state) is int:
                    state = entered
                else:
                    state, self._category, self._phase_start = phase, str(entered), last
        finally:
            self._state, self.progress_ns, self._host_ns = state, last, last_host

    def _obey(self, event: TimelineEvent) -> None:
        windows = self.windows
        match event:
            case Recorded():
                (windows.evaluated if event.evaluating else windows.recorded).add(event.values)
                if not event.evaluating:
                    windows.add_logged_losses(self._steps_before_loss(), event.values)
            case StepEnd():
                self._end_row(event.step)
            case InputTime():
                windows.inputs[event.name].append(event.ns)
            case EvaluationBatch():
                self._end_evaluation_batch(event)
            case WindowEnd():
                self._end_window(event.values, event.timers.microseconds() if event.timers.ready() else {})
            case LoggedLosses():
                windows.add_skipped_losses(self._steps_before_loss(), event.values)
            case Occurrence():
                at = self.at(self.progress_ns)
                self._out.append(
                    Event(at, self.step, event.name, event.message, 0, event.detail, event.seconds)
                )
            case StepValues():
                self._write_scalars(windows.evaluated.take() | numbers_in(event.values), epoch=False)
            case EpochEnd():
                self._write_scalars(numbers_in(event.values) | self._end_epoch(), epoch=True)
            case PartChange() | PartTallies() | SideTime():
                self._parts.add(event, _work(_read(self._spent, 0)))
                if isinstance(event, PartChange) and event.name == ROLLOUT:
                    windows.expect_policy_loss()
            case Renumber():
                self._close_block()
                self.step = event.step
            case Entry():
                self._close_block()
                self._out.append(event.record)
                if isinstance(event.record, Begin):
                    self.step = event.record.step
                    self._epoch_start = (self.progress_ns, self.step, windows.total_samples)

    def _steps_before_loss(self) -> int:
        """Give the number of steps finished before the one that a logged loss belongs to.

        A loss that is logged between two steps is the last one's.
        """
        is_inside = self._batches_in_row or self._state in tl.COMPUTING
        return self.step if is_inside else max(0, self.step - 1)

    def _end_batch(self, batch: BatchEnd) -> None:
        self._batch_end = reading = _read(self._spent, self.progress_ns)
        if self._parts.is_used:
            self._parts.end_batch(_work(reading))
        host = self._host_spent
        self._batch_inputs.append((host[tl.DATA], host[tl.TRANSFER], reading[0]))
        self.windows.batches.append((self.step, batch))
        self._batches_in_row += 1
        self._row_size += batch.positions or batch.tokens or batch.flops or batch.size or 0
        if batch.step is not None:
            self._end_row(batch.step)

    def _digest(self) -> None:
        """Hand all the batches since the last call to the window."""
        for name, totals in zip(_BATCH_INPUTS, zip(*self._batch_inputs, strict=True), strict=True):
            self.windows.inputs[name] += map(sub, totals[1:], totals)
        del self._batch_inputs[:-1]
        self._out += self.windows.digest(self.at(self.progress_ns), self.step)

    def _end_evaluation_batch(self, batch: EvaluationBatch) -> None:
        """Book an evaluation batch's wait and compute.

        A device that is behind starts on a batch only when it has finished the last.
        """
        reached = batch.marker.reached_ns() if batch.marker is not None else None
        began = max(batch.since_ns, self._evaluated_until)
        self._evaluated_until = max(reached or 0, batch.until_ns, began)
        self.windows.inputs["validation/blocked"].append(batch.blocked_ns)
        self.windows.inputs["validation/compute"].append(self._evaluated_until - began)

    def _end_row(self, step: int) -> None:
        stride = step - self.step
        if stride <= 0:
            return
        block, end = self._block, self._batch_end
        batches, self._batches_in_row = self._batches_in_row or 1, 0
        if block is None or block.stride != stride or block.batches != batches:
            self._close_block()
            block = self._block = Steps(
                self.at(self._row_start[3]), self.step, [], [], [], [], [], [], stride, batches
            )
        phases = self._phases
        if phases:
            # A step may be declared finished after further phases, which belong to the next row.
            span = self.at(end[3]) - self.at(self._row_start[3])
            later = [phase for phase in phases if phase.offset >= span]
            phases = [phase for phase in phases if phase.offset < span]
            self._phases = [Phase(0, p.category, p.offset - span, p.duration) for p in later]
        self._add_row(block, end, phases)
        if self._parts.is_used:
            self._parts.end_row(block)
        size, self._row_size = self._row_size, 0
        block.sizes.append(int(size) if 0 < size < 2**53 else 0)
        self._row_start, self.step = end, step
        if self.first_step is None:
            self.first_step, self._before_training = step, self.training_ns()

    def _add_row(self, block: Steps, end: _Reading, phases: list[Phase]) -> None:
        start, origin = self._row_start, self._origin
        compute, data = (end[0] - start[0]) // 1000, (end[1] - start[1]) // 1000
        other = (end[3] - origin) // 1000 - (start[3] - origin) // 1000 - compute - data
        for phase in phases:
            other -= phase.duration
            block.phases.append(Phase(len(block.compute), phase.category, phase.offset, phase.duration))
        block.compute.append(compute)
        block.data.append(data)
        block.other.append(other if other > 0 else 0)
        block.sync.append((end[2] - start[2]) // 1000)

    def _close_block(self) -> None:
        if self._block is not None:
            self._window_time += sum(map(add, self._block.compute, self._block.data))
            self._window_steps += self._block.stride * len(self._block.compute)
            self._block.sizes = row_math.packed(self._block.sizes)
            self._out.append(_without_zeros(self._block))
            self._block = None

    def _phase_until(self, ns: int) -> Phase:
        start = max(self._phase_start, self._row_start[3])
        offset = self.at(start) - self.at(self._row_start[3])
        return Phase(0, self._category, offset, (ns - start) // 1000)

    def _end_phase(self, ns: int) -> None:
        self.spans.end_phase(self._category, self._phase_start, ns)
        phase = self._phase_until(ns)
        if not phase.duration:
            return
        if len(self._phases) >= _MAX_PHASES_IN_A_ROW:
            for earlier in reversed(self._phases):
                if earlier.category == phase.category:
                    earlier.duration += phase.duration
                    return
        self._phases.append(phase)

    def _end_window(self, values: dict[str, float | None], user_timers: dict[str, int]) -> None:
        self._close_block()
        at, spent, before = self.at(self.progress_ns), self._spent, self._window_spent
        self._digest()
        builtin = {
            name: sum([spent[state] - before[state] for state in states]) // 1000
            for name, states in self._timers.items()
        }
        if self._parts.is_used:
            builtin = Counter(builtin) + self._parts.take_timers()
        timers = {name: time for name, time in builtin.items() if time} | user_timers
        steps = self._window_steps
        self._out.append(self.windows.close(self.step, steps, at, self._window_time, values, timers))
        self._window_steps, self._window_time, self._window_spent = 0, 0, list(spent)

    def _end_epoch(self) -> dict[str, float]:
        now = self.progress_ns
        self._close_block()
        self._digest()
        self.windows.end_epoch()
        start, step, samples = self._epoch_start
        total = self.windows.total_samples
        self._epoch_start = (now, self.step, total)
        values = {"perf/epoch_seconds": (now - start) / 1e9, "perf/epoch_steps": self.step - step}
        if samples is not None and total is not None:
            values["perf/epoch_samples"] = total - samples
        return values

    def _write_scalars(self, values: dict[str, float], *, epoch: bool) -> None:
        self._close_block()
        if values:
            self._out.append(Scalars(self.at(self.progress_ns), self.step, values, epoch))


def _awaits_device(event: TimelineEvent) -> bool:
    if event.marker is not None and event.marker.reached_ns() is None:
        return True
    return type(event) is WindowEnd and not event.timers.ready()


def _cut_at(events: list[TimelineEvent], first: TimelineEvent) -> list[TimelineEvent]:
    """Remove the events from `first` on, and give them."""
    index = indexOf(map(is_, events, repeat(first)), True)
    rest, events[index:] = events[index:], []
    return rest


def _read(spent: list[int], ns: int) -> _Reading:
    _, data, transfer, peers, compute, forward, backward, optimizer, sync, backward_sync, barrier, _ = spent
    blocked = peers + sync + backward_sync + barrier
    return compute + forward + backward + optimizer + blocked, data + transfer, blocked, ns


def _work(reading: _Reading) -> int:
    """Give the compute so far, without the time blocked in collectives."""
    return reading[0] - reading[2]


def _without_zeros(block: Steps) -> Steps:
    for column in (block.data, block.other, block.sync):
        if not any(column):
            column.clear()
    return block
