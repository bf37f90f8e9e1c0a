"""Asks a running job for a trace, and follows rank zero's journal until every rank has answered."""

from __future__ import annotations

import contextlib
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from telemetry_callbacks._cli.terminal import PROGRAM, console, tell
from telemetry_callbacks._core import alert_names, clock, row_math
from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._core.records import Beat, End, Event, JournalRecord, Steps, TraceNews
from telemetry_callbacks._core.text import counted, duration, fine_duration, name_ranks
from telemetry_callbacks._journal import runs, storage
from telemetry_callbacks._journal.reader import JournalReader, Outline
from telemetry_callbacks._journal.trace_request import TraceRequest, request_file, write_request

DEFAULT_RANKS = 64
_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.1, 1.0
_TAIL_BYTES = 1 << 18
_SECONDS_TO_HEAR, _STEPS_TO_HEAR = 30.0, 10
_TIMEOUT_SECONDS = 300.0
_STANDSTILL_SECONDS, _STANDSTILL_STEPS = 30.0, 10
_SAME_PACE = 1.05
_SECONDS_FOR_TIMING = 6.0
_SECONDS_AFTER_THE_END = 20.0


@dataclass
class _Answers:
    """What the journal has said since the request."""

    request: TraceRequest
    step: int
    ordered: TraceNews | None = None
    by_rank: dict[int, TraceNews] = field(default_factory=dict)
    timed: dict[int, TraceNews] = field(default_factory=dict)
    hang: str | None = None  # unless a step has finished since
    ending: str | None = None
    step_seconds: float = 0.0  # of the latest step
    open_row: Steps | None = None  # the time since then

    @property
    def missing(self) -> list[int]:
        return [rank for rank in self.request.ranks if rank not in self.by_rank]

    @property
    def kept(self) -> list[TraceNews]:
        return [news for _, news in sorted(self.by_rank.items()) if news.state == "kept"]

    def add(self, record: JournalRecord) -> None:
        if isinstance(record, Steps):
            self.step, self.hang, self.open_row = row_math.end_step(record), None, None
            self.step_seconds = row_math.step_times(record)[-1] / 1e6
        elif isinstance(record, Beat):
            self.step, self.open_row = record.open.step, record.open
        elif isinstance(record, End):
            self.ending = record.status
        elif isinstance(record, Event) and record.name == alert_names.HANG:
            self.hang = record.message
        elif isinstance(record, TraceNews) and record.request == self.request.id:
            if record.state == "ordered":
                self.ordered = record
            else:
                (self.timed if record.state == "timed" else self.by_rank)[record.rank] = record

    def standstill(self) -> str | None:
        """Words for a job that has stopped making steps before its trace, which cannot be to blame."""
        has_begun = self.ordered is not None and self.step >= self.ordered.first_step - 1
        seconds = 0.0 if self.open_row is None or has_begun else row_math.length(self.open_row) / 1e6
        if self.open_row is None or seconds < max(_STANDSTILL_SECONDS, _STANDSTILL_STEPS * self.step_seconds):
            return None
        phase = max(self.open_row.phases, key=lambda each: each.duration, default=None)
        why = f"it is in {phase.category}" if phase and phase.duration > seconds * 5e5 else "it may be hung"
        return f"The job has finished no step for {duration(seconds)}, since step {self.step:,}: {why}."

    def in_words(self) -> str:
        if self.ordered is None:
            return f"Waiting for the job to take the request, at step {self.step:,}"
        first, last = self.ordered.first_step + 1, self.ordered.first_step + self.ordered.steps
        if self.step < last and not self.by_rank:
            return f"Tracing steps {first:,} to {last:,}, now at step {self.step:,}"
        if self.missing:
            return f"Storing the trace, with {counted(len(self.missing), 'rank')} to go"
        return "Timing the steps after the trace"


class _JournalTail:
    """Reads what is added to one attempt's journal, from a little before its present end."""

    def __init__(self, run_dir: str, attempt: Outline) -> None:
        self._run_dir, self._token = run_dir, attempt.file.token
        self._offset = max(0, attempt.file.size - _TAIL_BYTES)

    def new_records(self) -> Iterator[JournalRecord]:
        for file in runs.newest_files(self._run_dir):
            if file.token == self._token and file.size > self._offset:
                reader = JournalReader(file, offset=self._offset)
                for lines in reader.batches():
                    yield from reader.records(lines)
                self._offset = reader.offset


def take_trace(
    run_dir: str, steps: int, ranks: Sequence[int] | None, *, stacks: bool, timeout: float | None
) -> tuple[list[str], list[str]]:
    """Have a running job take a trace. Give the files that it stored, and notes for the reader."""
    attempt = _running_attempt(run_dir)
    size = attempt.start.world_size
    if ranks is not None and max(ranks) >= size:
        raise InputError(f"The job has {counted(size, 'rank')}, so there is no rank {max(ranks)}.")
    if ranks is None and size > DEFAULT_RANKS:
        tell(f"tracing the first {DEFAULT_RANKS} of {size:,} ranks; --ranks chooses others")
    chosen = list(ranks or range(min(size, DEFAULT_RANKS)))
    request = TraceRequest(1 + secrets.randbits(48), int(attempt.file.token, 16), chosen, steps, int(stacks))
    answers, follower = _Answers(request, attempt.end_step or 0), _JournalTail(run_dir, attempt)
    for record in follower.new_records():
        answers.add(record)
    if answers.hang:
        raise InputError(f"The job is hung, so it has no steps to trace. {answers.hang}")
    write_request(run_dir, request)
    try:
        with _progress() as show:
            problem = _wait(run_dir, attempt, follower, answers, timeout, show)
    finally:
        storage.remove(request_file(run_dir))
    return _outcome(run_dir, answers, problem)


def _running_attempt(run_dir: str) -> Outline:
    attempt = runs.newest(runs.newest_files(run_dir))
    if attempt is not None and runs.is_running(attempt, clock.current.wall()):
        return attempt
    state = (
        f"has ended ({attempt.ending})" if attempt and attempt.ending else "is dead, or has stopped writing"
    )
    earlier = storage.join(run_dir, "traces")
    hint = (
        f" To read what it kept, run `{PROGRAM} profile` on a part of {earlier}"
        if storage.entry(earlier)
        else ""
    )
    raise InputError(f"The job {state}, so it can take no trace.{hint}")


def _wait(
    run_dir: str,
    attempt: Outline,
    follower: _JournalTail,
    answers: _Answers,
    timeout: float | None,
    show: Callable[[str], None],
) -> str | None:
    """Wait until all ranks have answered and timed their later steps. Otherwise say why they will not."""
    began = heard_at = time.monotonic()
    first_step, answered_at = answers.step, None
    pause = _BUCKET_POLL_SECONDS if storage.is_bucket(run_dir) else _POLL_SECONDS
    while True:
        is_alive, now = runs.process_is_alive(attempt.start), time.monotonic()
        for record in follower.new_records():
            answers.add(record)
            heard_at = now
        show(answers.in_words())
        if not answers.missing:
            answered_at = answered_at or now
            is_timed = len(answers.timed) == len(answers.kept)
            if is_timed or answers.ending or now - answered_at > _SECONDS_FOR_TIMING:
                return None
        elif answers.ending and (answers.ordered is None or is_alive is False or now - heard_at > 2):
            return f"The job ended ({answers.ending}) at step {answers.step:,}."
        elif is_alive is False:
            return f"The job died at step {answers.step:,}."
        elif answers.hang:
            return f"The job is hung. {answers.hang}"
        elif answers.ordered is None and now - heard_at > runs.SILENCE_SECONDS:
            # Later, silence may be an export that holds the interpreter.
            return f"The job has written nothing for {duration(now - heard_at)}: it is dead or suspended."
        elif (
            answers.ordered is None
            and now - began > _SECONDS_TO_HEAR
            and answers.step > first_step + _STEPS_TO_HEAR
        ):
            return "The job trains on without taking the request. It may run an older telemetry-callbacks."
        elif timeout is None and (standstill := answers.standstill()):
            return f"{standstill} With --timeout, the command waits for it."
        elif now - began > (timeout or _TIMEOUT_SECONDS):
            moved = "It finished no step meanwhile, so it may be hung." if answers.step == first_step else ""
            state = f"After {duration(now - began)}, the job is at step {answers.step:,}."
            return f"{state} {moved} --timeout waits longer."
        time.sleep(pause)


def _outcome(run_dir: str, answers: _Answers, problem: str | None) -> tuple[list[str], list[str]]:
    reasons: dict[str, list[int]] = {}
    for rank, news in sorted(answers.by_rank.items()):
        if news.state == "refused":
            reasons.setdefault(news.reason, []).append(rank)
    if problem is not None:
        reasons[" ".join(problem.split())] = answers.missing
    files: list[str] = []
    for news in answers.kept:
        # The name is made here, since a journal may say anything.
        file = storage.join(run_dir, "traces", f"step-{news.first_step}", f"rank-{news.rank:05d}.json.gz")
        if _appears(file, _SECONDS_AFTER_THE_END if answers.ending and not files else 0):
            files.append(file)
        else:
            reasons.setdefault("Its file is not in this folder, which it may not share.", []).append(
                news.rank
            )
    is_alone = len(answers.request.ranks) == 1
    notes = [
        f"No trace{'' if is_alone else f' from {name_ranks(ranks)}'}. {why}" for why, ranks in reasons.items()
    ]
    if not files:
        raise InputError(" ".join(notes))
    tell(f"the trace is in {storage.join(run_dir, 'traces', f'step-{answers.kept[0].first_step}')}")
    return files, [*notes, _pace_in_words(list(answers.timed.values()))]


def _appears(file: str, seconds: float) -> bool:
    """Wait up to `seconds` for a file, and say whether it is there.

    The process that stores a trace may outlive the job.
    """
    deadline = time.monotonic() + seconds
    while (found := storage.entry(file)) is None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return found is not None


def _pace_in_words(timed: list[TraceNews]) -> str:
    if not timed:
        return "Too few steps have followed the trace to time them. The run's report will note a slowdown."
    news = max(timed, key=lambda each: (each.is_slower, each.after / max(1, each.before)))
    before, after = fine_duration(news.before / 1e6), fine_duration(news.after / 1e6)
    times = f"A step took {before} before the trace, and {after} after it"
    if news.is_slower:
        return f"{times}: the job is now slower. On CUDA, a profiler can slow a process until it restarts."
    if news.after > _SAME_PACE * news.before:
        return f"{times}, but the steps vary too much to tell whether the job is slower."
    return f"{times}: no lasting slowdown shows."


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        tell("asking the job for a trace")
        yield lambda text: None
        return
    from rich import progress

    columns = (
        progress.SpinnerColumn("line"),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=console(sys.stderr), transient=True, redirect_stdout=False
    ) as display:
        task = display.add_task("", total=None)
        yield lambda text: display.update(task, description=text)
