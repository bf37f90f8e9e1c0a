"""Reads a run's attempts from its folder, or from records in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise

from .._core.errors import InputError
from .._core.records import Begin, JournalRecord, Start, Steps
from .._ledger.attempt import Attempt, Listener
from .._ledger.series.overview import Overview
from .._ledger.state import dump_state
from . import runs
from .peer_journals import PeerJournals
from .reader import JournalReader, OnRead, Outline, records_near
from .summaries import StoredAttempt, Summaries


@dataclass
class Source:
    """One attempt's records in memory."""

    start: Start
    start_step: int | None
    records: Callable[[], Iterable[JournalRecord]]  # all of them, as often as it is called

    def fold(self, kept_until: int | None) -> Attempt:
        return fold(self, kept_until)

    def overview(self, kept_until: int | None) -> bytes:
        """Fold the records into an `Overview`, and give it encoded."""
        overview = Overview.empty(self.start.world_size, kept_until, 0, self.start.framework)
        fold(self, kept_until, overview)
        overview.finish(0)
        return dump_state(overview)

    def records_from(self, at: int) -> Iterator[JournalRecord]:
        """Yield the records from the first rows that start at `at` or later."""
        return dropwhile(lambda record: not (isinstance(record, Steps) and record.at >= at), self._near(at))

    def attach_peers(self, attempt: Attempt) -> None:
        """Let the attempt find the other ranks' rows where no reduction is recorded."""

    def _near(self, at: int) -> Iterable[JournalRecord]:
        return self.records()


class JournalSource(Source):
    """One attempt's records in a folder. `fold` and `overview` go by its summaries."""

    def __init__(self, summaries: Summaries, stored: StoredAttempt) -> None:
        outline = stored.outline
        super().__init__(outline.start, outline.start_step, lambda: JournalReader(outline.file))
        self.summaries, self.stored = summaries, stored

    def fold(self, kept_until: int | None) -> Attempt:
        return self.summaries.fold(self.stored, kept_until)

    def overview(self, kept_until: int | None) -> bytes:
        return self.summaries.fold(self.stored, kept_until, with_overview=True).overview

    def unread_bytes(self, kept_until: int | None) -> int:
        return self.summaries.unread_bytes(self.stored, kept_until)

    def attach_peers(self, attempt: Attempt) -> None:
        if self.start.world_size > 1:
            attempt.peers = PeerJournals(self.summaries.run_dir, self.stored.outline, attempt)

    def _near(self, at: int) -> Iterable[JournalRecord]:
        return records_near(self.stored.outline.file, lambda block: block.at >= at)


@dataclass
class Run:
    """One run: its name and its attempts' records, not yet folded."""

    name: str
    sources: Sequence[Source]
    folder: str | None = None
    last_is_running: bool = False
    notes: list[str] = field(default_factory=list)
    number: int = 1  # among the runs that share its folder
    runs_in_folder: int = 1


def fold(source: Source, kept_until: int | None = None, listener: Listener | None = None) -> Attempt:
    """Fold an attempt from every one of its records, whatever summaries there are."""
    return read_into(Attempt(source.start, kept_until, listener), source)


def read_into(attempt: Attempt, source: Source) -> Attempt:
    source.attach_peers(attempt)
    records = source.records()
    attempt.add_all(records)
    if isinstance(records, JournalReader):
        attempt.skipped_lines = records.skipped
    return attempt


def kept_steps(sources: Sequence[Source], resumed_at: int | None = None) -> list[int | None]:
    """Give, for each attempt, the lowest step that a later one resumed from.

    `resumed_at` is that of an attempt after them all.
    """
    steps = []
    for source in reversed(sources):
        steps.append(resumed_at)
        if source.start.resume_step_is_unknown:
            resumed_at = None  # its steps, and those after it, compare with no earlier ones
        elif source.start_step is not None:
            resumed_at = source.start_step if resumed_at is None else min(resumed_at, source.start_step)
    return steps[::-1]


def fold_all(sources: Sequence[Source], resumed_at: int | None = None) -> list[Attempt]:
    return [source.fold(step) for source, step in zip(sources, kept_steps(sources, resumed_at), strict=True)]


def run_from_records(name: str, attempts: Sequence[Sequence[JournalRecord]], notes: Sequence[str]) -> Run:
    sources = []
    for records in attempts:
        start = next(record for record in records if isinstance(record, Start))
        step = next((record.step for record in records if isinstance(record, Begin)), None)
        sources.append(Source(start, step, records.__iter__))
    return Run(name, sources, notes=list(notes))


def open_runs(run_dir: str, now: float, summaries: Summaries | None = None) -> list[Run]:
    """Open a folder's runs, oldest first. Only the two ends of each journal are read so far."""
    summaries = summaries or Summaries(run_dir)
    groups, found = runs.split_runs(summaries.outlines()), []
    for number, group in enumerate(groups, 1):
        is_over = number < len(groups) and group[-1].ending is not None
        sources = sources_of(run_dir, group, summaries, is_over=is_over or runs.is_over(group[-1], now))
        run = Run(group[-1].start.run_name, sources, run_dir, runs.is_running(group[-1], now))
        run.number, run.runs_in_folder = number, len(groups)
        neighbours = groups[max(0, number - 2) : number + 1]
        if any(runs.are_rivals(a[-1], b[0]) for a, b in pairwise(neighbours)):
            run.notes.append(
                "Two jobs ran under this name at the same time. They are kept apart as separate runs; give "
                "each job its own run_name."
            )
        found.append(run)
    return found


def open_run(
    run_dir: str,
    now: float,
    number: int | None = None,
    progress: OnRead | None = None,
    summaries: Summaries | None = None,
) -> Run:
    """Open the newest run in a folder, or its `number`th, counting from 1."""
    found = open_runs(run_dir, now, summaries or Summaries(run_dir, progress))
    if not found:
        raise InputError(f"{run_dir} holds no journal: give a run's folder, such as telemetry/<run name>.")
    if number is not None and not 1 <= number <= len(found):
        raise InputError(f"{run_dir} holds runs 1 to {len(found)}, so there is no run {number}.")
    return found[-1 if number is None else number - 1]


def sources_of(
    run_dir: str,
    group: Sequence[Outline],
    summaries: Summaries | None = None,
    *,
    is_over: bool = False,
    earlier: int = 0,
) -> list[JournalSource]:
    """Make the sources of one run's attempts.

    `is_over` is about the last; `earlier` is the length of any before the first.
    """
    summaries, sources = summaries or Summaries(run_dir), []
    for outline in group:
        is_followed = outline is not group[-1]
        stored = StoredAttempt(outline, earlier, is_over or is_followed, is_followed)
        sources.append(JournalSource(summaries, stored))
        earlier += outline.length
    return sources
