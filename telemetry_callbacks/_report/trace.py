"""The run as Chrome trace JSON, for Perfetto: the attempts, the job's ledger, and a track for each rank."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

import msgspec
from msgspec.structs import replace

from .._core import categories, metrics, row_math
from .._core.records import Event, JournalRecord, Steps, TimerRange, Window
from .._core.text import printable
from .._journal import runs
from .._journal.loading import Source, fold, sources_of
from .._journal.peer_journals import peer_outline
from .._ledger.account import Breakdown
from .._ledger.attempt import Listener
from .._ledger.curve import starts
from .model import Report

# Past about this many steps on the job's track, or on all ranks' together, steps are merged.
JOB_STEPS = 100_000
RANK_STEPS = 100_000
_LEAST_STEPS_FOR_A_RANK = 50
_LOSS_POINTS = 50_000

_TrackId = tuple[int, int]  # pid and tid; Perfetto reserves 0 for the kernel's idle task
_ATTEMPTS: _TrackId = (1, 2)
_LEDGER: _TrackId = (1, 3)
_RANKS_PID = 4
_COLLECTIVES = "collectives"


class _AttemptSpan(NamedTuple):
    """An attempt's place, in microseconds from the trace's start."""

    source: Source | None
    breakdown: Breakdown
    start: int
    limit: int  # where the next one starts


def write_trace(report: Report, file: BinaryIO) -> None:
    """Write the run as Chrome trace JSON.

    It reads the journals again, one at a time, and writes as it goes.
    """
    run, account = report._run, report._account
    placed = list(starts(account))
    origin = placed[0][1] - placed[0][0].downtime_before
    sources = {source.start.token: source for source in run.sources}
    limits = [*(start - origin for _, start in placed[1:]), 2**62]
    spans = [
        _AttemptSpan(sources.get(breakdown.attempt.start.token), breakdown, start - origin, limit)
        for (breakdown, start), limit in zip(placed, limits, strict=True)
    ]
    size = max(span.breakdown.attempt.start.world_size for span in spans)

    writer = _TraceWriter(file, {"run_name": printable(run.name), "start_time": origin / 1e6})
    writer.name("process", _ATTEMPTS, f"Run {printable(run.name)}", 0)
    writer.name("thread", _ATTEMPTS, "Attempts", 0)
    _write_attempts(writer, spans, account.first_number)
    writer.name("process", (_RANKS_PID, _RANKS_PID), "Ranks", 1)
    # Alone, rank zero's rows are the job's.
    ledger = _LEDGER if size > 1 else _rank_track(0)
    writer.name("thread", ledger, "Mean of ranks" if size > 1 else _rank_name(spans, 0), 1)
    _write_job(writer, spans, ledger)
    if size > 1:
        _write_ranks(writer, spans, run.folder, size)
    writer.close()


def _write_attempts(writer: _TraceWriter, spans: list[_AttemptSpan], first_number: int) -> None:
    for number, (_, breakdown, start, _) in enumerate(spans, first_number):
        writer.slice(_ATTEMPTS, categories.DOWNTIME, start - breakdown.downtime_before, start, {})
        attempt = breakdown.attempt
        facts = {
            "start_step": attempt.start_step,
            "end_step": breakdown.end_step,
            "world_size": attempt.start.world_size,
            "error": printable(attempt.error) or None,
        }
        name = f"Attempt {number}: {breakdown.status}"
        known = {key: value for key, value in facts.items() if value is not None}
        writer.slice(_ATTEMPTS, name, start, start + breakdown.length, known)


def _write_job(writer: _TraceWriter, spans: list[_AttemptSpan], track: _TrackId) -> None:
    grain = _grain(spans, JOB_STEPS)
    loss_pause = _grain(spans, _LOSS_POINTS)
    for span in spans:
        if span.source is not None:
            _JobRows(writer, track, span, grain, loss_pause).read(span.source)


def _write_ranks(writer: _TraceWriter, spans: list[_AttemptSpan], folder: str | None, size: int) -> None:
    grain = _grain(spans, max(_LEAST_STEPS_FOR_A_RANK, RANK_STEPS // size))
    ranks = [0] if folder is None else [rank for rank in runs.ranks_in(folder) if rank < size]
    for rank in ranks:
        writer.name("thread", _rank_track(rank), _rank_name(spans, rank), rank)
    journal_of = _journal_finder(folder)
    for span in spans:
        if span.source is None:
            continue
        first_row = _first_row_length(span.source)
        for rank in ranks:
            if rank < span.source.start.world_size and (source := journal_of(span.source, rank)):
                # As a job of one rank, a journal folds to its own rows rather than to the means.
                alone = Source(replace(source.start, world_size=1), source.start_step, source.records)
                _RankRows(writer, _rank_track(rank), span, grain, first_row).read(alone)


def _journal_finder(folder: str | None) -> Callable[[Source, int], Source | None]:
    outlines = {} if folder is None else {own.start.token: own for own in runs.outlines(folder)}

    def journal_of(source: Source, rank: int) -> Source | None:
        own = outlines.get(source.start.token)
        if rank == 0 or folder is None or own is None:
            return None if rank else source
        peer = peer_outline(folder, own, rank)
        return None if peer is None else sources_of(folder, [peer])[0]

    return journal_of


def _first_row_length(source: Source) -> int | None:
    first = next((record for record in source.records() if isinstance(record, Steps)), None)
    return row_math.row_lengths(first)[0] if first is not None and first.at == 0 else None


def _grain(spans: list[_AttemptSpan], budget: int) -> int:
    """The time that merged steps fill, or 0 if every step can stand alone."""
    if sum(span.breakdown.ledger.rows for span in spans) <= budget:
        return 0
    return sum(span.breakdown.length for span in spans) // budget


def _rank_track(rank: int) -> _TrackId:
    return _RANKS_PID, _RANKS_PID + 1 + rank


def _rank_name(spans: list[_AttemptSpan], rank: int) -> str:
    attempt = spans[-1].breakdown.attempt
    hosts = attempt.measurements.roster.hosts or [attempt.start.host]
    host = printable(hosts[rank]) if rank < len(hosts) else ""
    return f"Rank {rank} ({host})" if host else f"Rank {rank}"


class _TrackRows(Listener):
    """Writes one attempt's rows on one track. Rows shorter than the grain are merged until they fill it."""

    def __init__(self, writer: _TraceWriter, track: _TrackId, span: _AttemptSpan, grain: int) -> None:
        self._writer, self._track, self._span, self._grain = writer, track, span, grain
        self._rules = span.breakdown.rules
        self._position = self._merged_since = span.start
        self._merged: Counter[str] = Counter()
        self._merged_steps = (0, 0)

    def read(self, source: Source) -> None:
        open_row = fold(source, listener=self).open_row
        if open_row is not None:
            self.rows(open_row)
        self._flush()

    def rows(self, block: Steps) -> None:
        if not self._grain or not block.stride:
            self._lay_out(block)
            return
        first, filled = 0, self._position - self._merged_since
        for index, length in enumerate(row_math.row_lengths(block)):
            step = block.step + index * block.stride
            alone = length >= self._grain or step < self._rules.warm_until
            if alone or filled >= self._grain or step == self._rules.kept_until:
                self._merge(block, first, index)
                self._flush()
                first, filled = index + alone, 0
            if alone:
                self._lay_out(row_math.cut(block, index, index + 1, at=0))
            else:
                filled += length
        self._merge(block, first, len(block.compute))

    def _label(self, category: str) -> str:
        return printable(category) if category.startswith(categories.CUSTOM_PREFIX) else category

    def _lay_out(self, block: Steps) -> None:
        self._flush()
        for index, row in enumerate(self._rules.stretches(block, self._position)):
            args = {"step": block.step + (index + 1) * block.stride} if block.stride else {}
            for category, start, self._position in row:
                self._slice(self._label(category), start, args)
        self._merged_since = self._position

    def _merge(self, block: Steps, first: int, last: int) -> None:
        if first < last:
            part = row_math.cut(block, first, last, at=0)
            self._merged_steps = (
                self._merged_steps[0] if self._merged else part.step + 1,
                row_math.end_step(part),
            )
            self._merged.update(self._rules.totals(part))
            self._position += row_math.length(part)

    def _flush(self) -> None:
        if self._merged:
            args: dict[str, float] = {"first_step": self._merged_steps[0], "last_step": self._merged_steps[1]}
            args.update({f"{self._label(name)}_seconds": t / 1e6 for name, t in self._merged.items() if t})
            name = "lost steps" if self._merged[categories.LOST_PROGRESS] else "steps"
            self._slice(name, self._merged_since, args)
            self._merged.clear()
        self._merged_since = self._position

    def _slice(self, name: str, start: int, args: Mapping[str, float]) -> None:
        # Perfetto drops slices that overlap in part, and a rank may outlive its attempt.
        first, last = max(start, self._span.start), min(self._position, self._span.limit)
        self._writer.slice(self._track, name, first, last, args)


class _JobRows(_TrackRows):
    def __init__(
        self, writer: _TraceWriter, track: _TrackId, span: _AttemptSpan, grain: int, loss_pause: int
    ) -> None:
        super().__init__(writer, track, span, grain)
        self._loss_pause, self._loss_due = loss_pause, 0

    def window(self, window: Window, timers: Mapping[str, TimerRange], ranks: int) -> None:
        loss = window.values.get(metrics.LOSS, math.nan)
        if math.isfinite(loss) and self._position >= self._loss_due:
            self._loss_due = self._position + self._loss_pause
            self._writer.event("C", _ATTEMPTS, "loss", ts=self._position, args={"value": loss})

    def record(self, record: JournalRecord) -> None:
        if isinstance(record, Event):
            at = self._span.start + self._span.breakdown.attempt.lead + max(0, record.at)
            args = {"step": record.step, "rank": record.rank, "message": printable(record.message)}
            self._writer.event("i", _ATTEMPTS, printable(record.name), ts=at, s="p", args=args)


class _RankRows(_TrackRows):
    """Writes one rank's own rows on its track. `first_row` is the length of rank zero's first row."""

    def __init__(
        self, writer: _TraceWriter, track: _TrackId, span: _AttemptSpan, grain: int, first_row: int | None
    ) -> None:
        super().__init__(writer, track, span, grain)
        self._position = self._merged_since = span.start + span.breakdown.attempt.lead
        self._first_row = first_row

    def rows(self, block: Steps) -> None:
        if block.at == 0 and block.stride and self._first_row is not None:
            # As in the ledger, the ranks end their first step together, whatever their clocks say.
            self._position += self._first_row - row_math.row_lengths(block)[0]
            self._merged_since = self._position
        if block.sync:
            sync = list(map(min, block.sync, block.compute))
            compute = [whole - blocked for whole, blocked in zip(block.compute, sync, strict=True)]
            block = replace(block, compute=compute, wait=sync)
        super().rows(block)

    def _label(self, category: str) -> str:
        return _COLLECTIVES if category == categories.STRAGGLER_WAIT else super()._label(category)


class _TraceWriter:
    def __init__(self, file: BinaryIO, facts: Mapping[str, Any]) -> None:
        self._file, self._encode = file, msgspec.json.Encoder().encode
        self._separator = b"\n"
        file.write(b'{"displayTimeUnit":"ms","otherData":%s,"traceEvents":[' % self._encode(facts))

    def event(self, kind: str, track: _TrackId, name: str, **fields: Any) -> None:
        event = {"ph": kind, "name": name, "pid": track[0], "tid": track[1], **fields}
        self._file.write(self._separator + self._encode(event))
        self._separator = b",\n"

    def slice(self, track: _TrackId, name: str, start: int, end: int, args: Mapping[str, Any]) -> None:
        if end > start:
            self.event("X", track, name, ts=start, dur=end - start, args=args)

    def name(self, scope: str, track: _TrackId, name: str, order: int) -> None:
        self.event("M", track, f"{scope}_name", args={"name": name})
        self.event("M", track, f"{scope}_sort_index", args={"sort_index": order})

    def close(self) -> None:
        self._file.write(b"\n]}\n")
