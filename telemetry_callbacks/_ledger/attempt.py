"""Folds rank zero's records of one attempt into the whole job's account. The same code runs live and offline.

With several ranks, rank zero's own rows wait here until their reduction follows them in the journal. If none
does, they are reduced with whatever `peers` can find, and otherwise stand for all ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from .._core import categories, row_math
from .._core.alert_names import STARVED_INPUT
from .._core.records import (
    Beat,
    Begin,
    Carried,
    End,
    JournalRecord,
    Phase,
    Reduced,
    Scalars,
    Start,
    Steps,
    TimerRange,
    Window,
)
from .first_cause import exit_from_ending, first_cause
from .ledger import Ledger
from .measurements import Measurements
from .reduction.reduction import Reducer
from .reduction.shares import LAST, Share, ShareBuilder

_MAX_WAITING_SHARES = _MAX_CLOCK_JUMPS = 1024

PeerShares = Callable[[Share], Mapping[int, Share]]


class Listener:
    """Hears the job's rows, windows and other records, each once, once they are final."""

    __slots__ = ()

    def slowest(self, by_step: dict[int, int]) -> None:
        """Hear the longest compute of any rank, where that is far above the mean.

        It precedes reduced rows.
        """

    def rows(self, block: Steps) -> None:
        """Hear the next rows, which are consecutive from the attempt's start.

        A block's `at` is rank zero's, not the job's.
        """

    def window(self, window: Window, timers: Mapping[str, TimerRange], ranks: int) -> None:
        """Hear a window, after its rows."""

    def record(self, record: JournalRecord) -> None:
        """Hear any record that is neither rows nor a window."""


@dataclass(init=False, eq=False)
class Attempt:
    """Folds one attempt's records into its ledger and measurements.

    Its fields are its whole state, which `dump_state` stores. What `__post_init__` sets is not stored.
    """

    start: Start
    ledger: Ledger
    measurements: Measurements
    status: str = "running"
    error: str = ""
    start_step: int | None = None
    carried: Carried | None = None
    open_row: Steps | None = None
    lead: int = 0  # how much earlier than rank zero's origin the job began
    # When the wall clock jumped, and the seconds by which it then differed from the attempt's own time.
    clock_jumps: list[tuple[int, float]] = field(default_factory=list)
    cpu_wait: float = 0.0  # the share of the time in which rank zero waited for a processor
    cpu_busy: float = 0.0  # and in which it ran
    partial_steps: int = 0  # steps that some rank's figures are missing from
    missing_ranks: set[int] = field(default_factory=set)
    unrecorded: int = 0  # time whose rows were lost
    skipped_lines: int = 0
    reduced_live: bool = False  # the journal holds reductions
    reduced_here: bool = False  # it lacks some, so the result depends on `peers`
    _frontier: int = 0
    _shares: ShareBuilder | None = None
    _waiting: list[Share] = field(default_factory=list)
    _late_scalars: list[tuple[int, Scalars]] = field(default_factory=list)  # each behind its share
    _reducer: Reducer = field(default_factory=lambda: Reducer(1))

    def __init__(self, start: Start, kept_until: int | None = None, listener: Listener | None = None) -> None:
        self.start, self.ledger, self.measurements = start, Ledger(kept_until), Measurements(start.world_size)
        self.missing_ranks, self._waiting, self._late_scalars, self.clock_jumps = set(), [], [], []
        self._shares = ShareBuilder() if start.world_size > 1 else None
        self._reducer = Reducer(start.world_size)
        self.__post_init__()
        self.listener: Listener | None = listener

    def __post_init__(self) -> None:
        """Set the fields that are not stored. It also runs when an attempt is loaded."""
        self.listener = None
        self.peers: PeerShares | None = None
        self.overview = b""  # an encoded `Overview`, if one was made along the way
        self.is_final = False  # it is over, and nothing in it will change
        self.judged: object = None  # for `judge_all` to remember such a one by

    def again_from(self, at: int, listener: Listener) -> Attempt:
        """Make a blank attempt that gives the same final rows from `at` on, where a window must begin."""
        twin = Attempt(self.start, listener=listener)
        twin._frontier, twin.reduced_live = at, self.reduced_live
        twin.measurements.settings = self.measurements.settings
        return twin

    @property
    def start_time(self) -> float:
        return self.start.origin - self.lead / 1e6

    @property
    def clock_shift(self) -> float:
        """The seconds by which the wall clock has jumped in all."""
        return self.clock_jumps[-1][1] if self.clock_jumps else 0.0

    def wall_time(self, at: int) -> float:
        """Give what the wall clock showed at a record's `at`, in Unix seconds."""
        shift = next((shift for since, shift in reversed(self.clock_jumps) if since <= at), 0.0)
        return self.start.origin + at / 1e6 + shift

    def add(self, record: JournalRecord) -> None:
        if isinstance(record, Steps):
            self._add_own_rows(record)
        elif isinstance(record, Window):
            if self._shares is None:
                self._fold_window(record, None, 1)
            else:
                self._wait(self._shares.add(record))
        elif isinstance(record, Reduced):
            self._accept(record)
        elif isinstance(record, Beat):
            if self.status == "running" and record.open.at >= self._frontier:
                self.open_row = self._after_gap(record.open)
                self._follow_clock(record.clock_shift)
        elif isinstance(record, End):
            self._end(record)
        elif isinstance(record, Scalars) and self._waiting:
            self._late_scalars.append((self._waiting[-1].key, record))
        elif not isinstance(record, Start):
            if isinstance(record, Begin):
                self.start_step = record.step
            elif isinstance(record, Carried):
                self.carried = record
            self._fold_other(record)

    def add_all(self, records: Iterable[JournalRecord]) -> None:
        """Add the attempt's last records, and finish it."""
        for record in records:
            self.add(record)
        self.finish()

    def finish(self) -> None:
        """Stop waiting for reductions, as no more records will come."""
        if self._shares is not None:
            last = self._waiting.pop() if self._waiting and self._waiting[-1].key == LAST else None
            self._wait(self._shares.unfinished())
            self._shares.blocks = []
            self._wait(last)
        while self._waiting:
            self._reduce_here(self._waiting.pop(0))
        if self.start.world_size > 1 and self.status not in ("completed", "interrupted"):
            self._follow_first_cause()
        self.ledger.finish()

    def conclude(self) -> None:
        """Keep the answers in place of bulky state, so that a summary loads quickly.

        Call it after `finish`.
        """
        self.ledger.conclude()
        self.measurements.conclude()

    def _follow_first_cause(self) -> None:
        """Take the attempt's status from the rank that ended first.

        Rank zero's own ending is often only the answer to another rank's.
        """
        exits, start = self.measurements.exits, self.start
        has_raised = any(exit.kind in ("exception", "out_of_memory") for exit in exits)
        if not has_raised and (find_exits := getattr(self.peers, "exits", None)) is not None:
            self.reduced_here, known = True, {exit.rank for exit in exits}
            exits += [exit for exit in find_exits() if exit.rank not in known]
        if self.status == "running":
            return
        last_seen = self.wall_time(self._end_at())
        own = exit_from_ending(0, start.host, self.status, self.error, last_seen)
        if own is not None and not any(exit.rank == 0 for exit in exits):
            exits.append(own)
        cause = first_cause(exits, start.world_size)
        if cause is not None and cause.error is not None:
            self.status, self.error = "failed", cause.error
        elif cause is not None and cause.kind == "preempted":
            self.status, self.error = "preempted", ""
        elif cause is not None and self.status == "preempted":
            self.status = "killed"

    def _follow_clock(self, shift: float) -> None:
        """Place any new jump of the wall clock at the latest record, which is the first to tell of it."""
        if shift != self.clock_shift:
            self.clock_jumps[_MAX_CLOCK_JUMPS - 1 :] = [(self._end_at(), shift)]

    def _end_at(self) -> int:
        return self._frontier + (row_math.length(self.open_row) if self.open_row else 0)

    def provisional_ledger(self) -> Ledger:
        """The ledger with rank zero's own rows where the reduction is still to come."""
        if self._shares is None:
            return self.ledger
        blocks = [block for share in self._waiting for block in share.blocks] + self._shares.blocks
        ledger = self.ledger.copy() if blocks else self.ledger
        for block in blocks:
            ledger.add(block)
        return ledger

    def _add_own_rows(self, block: Steps) -> None:
        if block.at < self._frontier:
            return  # a repeated line
        if self.start_step is None:
            self.start_step = block.step
        self.unrecorded += block.at - self._frontier
        block = self._after_gap(block)
        self._frontier += row_math.length(block)
        self.open_row = None
        if self._shares is None:
            self._fold_rows(block, None)
        else:
            self._shares.add(block)

    def _after_gap(self, block: Steps) -> Steps:
        """Put any time whose rows were lost, as on a full disk, before a block as `other`.

        It goes in as a phase, so that it is not step time.
        """
        if block.at == self._frontier:
            return block
        gap = Phase(0, categories.OTHER, 0, block.at - self._frontier)
        return replace(block, at=self._frontier, phases=[gap, *block.phases])

    def _end(self, end: End) -> None:
        if self.status != "running" or end.open.at < self._frontier:
            return
        self.status, self.error = end.status, end.error
        self.cpu_wait, self.cpu_busy = end.cpu_wait, end.cpu_busy
        self.unrecorded += end.open.at - self._frontier
        self.open_row = self._after_gap(end.open)
        self._follow_clock(end.clock_shift)
        if self._shares is not None:
            self._wait(self._shares.add(replace(end, open=self.open_row)))

    def _wait(self, share: Share | None) -> None:
        if share is not None:
            self._waiting.append(share)
        # Without a store no reduction will follow, so there is nothing to wait for.
        room = _MAX_WAITING_SHARES if self.measurements.settings.get("exchange") else 0
        while len(self._waiting) > room:
            self._reduce_here(self._waiting.pop(0))

    def _accept(self, reduced: Reduced) -> None:
        key = LAST if reduced.window is None else reduced.window.step - reduced.window.steps
        if any(share.key == key for share in self._waiting):
            self.reduced_live = True
            while (share := self._waiting.pop(0)).key != key:
                self._reduce_here(share)
            self._fold_reduced(reduced)

    def _reduce_here(self, share: Share) -> None:
        self.reduced_here = True
        peers = self.peers(share) if self.peers is not None else {}
        for record in self._reducer.reduce({**peers, 0: share}):
            if isinstance(record, Reduced):
                self._fold_reduced(record)
            else:
                self.add(record)

    def _fold_reduced(self, reduced: Reduced) -> None:
        self.lead = reduced.lead or self.lead
        slowest = dict(reduced.slowest)
        if self.listener is not None:
            self.listener.slowest(slowest)
        for block in reduced.rows:
            if reduced.ranks < self.start.world_size:
                self.partial_steps += row_math.end_step(block) - block.step
                self.missing_ranks.update(reduced.missing)
            self._fold_rows(block, slowest)
        if reduced.window is not None:
            self._fold_window(reduced.window, reduced.timers, reduced.ranks)
        if reduced.open is not None:
            self.open_row = reduced.open
        self.measurements.final_amounts.update(reduced.amounts)
        while self._late_scalars and (
            not self._waiting
            or self._late_scalars[0][0] < self._waiting[0].key
            or self._waiting[0].key == LAST
        ):
            self._fold_other(self._late_scalars.pop(0)[1])

    def _fold_other(self, record: JournalRecord) -> None:
        alert = self.measurements.add(record)
        if self.listener is not None:
            self.listener.record(record)
        if alert is not None:
            self._fold_other(alert)

    def _fold_rows(self, block: Steps, slowest: dict[int, int] | None) -> None:
        events = self.ledger.add(block, slowest)
        if self.listener is not None:
            self.listener.rows(block)
        for event in events:
            # With no device clock, a wait for input may be the device's own work.
            if not (event.name == STARVED_INPUT and self.measurements.settings.get("host_times")):
                self._fold_other(event)

    def _fold_window(self, window: Window, timers: Mapping[str, TimerRange] | None, ranks: int) -> None:
        window = self.ledger.close_window(window, self.measurements.data_parallel_size)
        self.measurements.add_window(window, self.ledger.parts.last_window, self.ledger.kept_until)
        if self.listener is not None:
            if timers is None:
                timers = {name: TimerRange(time, time, 0, 0, 1) for name, time in window.timers.items()}
            self.listener.window(window, timers, ranks)
