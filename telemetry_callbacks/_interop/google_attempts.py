"""Divides a job's entries into attempts, each with its steps and with events that do not overlap."""

from __future__ import annotations

import heapq
import itertools
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .._core import categories as c
from .._core import records as r
from .._core.text import duration
from .google_entries import LOAD, JobEntries

CategorySpan = tuple[int, int, str]  # start, end, category


@dataclass
class GoogleAttempt:
    """One attempt's steps and events, as Google's entries tell them. Times are whole Unix microseconds."""

    origin: int
    limit: int  # the next attempt's origin
    times: list[int]  # when each step started
    counts: list[int]  # its number; always rising
    spans: list[CategorySpan]
    last_sign: int  # of life: its end, if it has an ending
    ending: r.Ending | None


_NEVER = 2**62


def split_attempts(job: JobEntries, notes: list[str]) -> list[GoogleAttempt]:
    times, counts = _in_order(job.step_times, job.step_counts)
    edges = {name: (sorted(set(opens)), sorted(set(closes))) for name, (opens, closes) in job.edges.items()}
    checkpoints, ends = sorted(job.checkpoints), sorted(job.ends)
    earliest = [times, ends, [start for start, _, _ in checkpoints[:1]], *itertools.chain(*edges.values())]
    origins = _origins(
        job, times, counts, min((group[0] for group in earliest if group), default=_NEVER), notes
    )
    attempts, hidden_loads, repeats = [], 0, 0
    for origin, limit in itertools.pairwise([*origins, _NEVER]):
        first, last = bisect_left(times, origin), bisect_left(times, limit)
        own_times, own_counts = _first_of_each(times[first:last], counts[first:last])
        repeats += last - first - len(own_times)
        last_sign = times[last - 1] if own_times else origin

        spans = checkpoints[bisect_left(checkpoints, (origin,)) : bisect_left(checkpoints, (limit,))]
        for category, (all_opens, all_closes) in edges.items():
            opens = all_opens[bisect_left(all_opens, origin) : bisect_left(all_opens, limit)]
            closes = all_closes[bisect_right(all_closes, origin) : bisect_right(all_closes, limit)]
            last_sign = max([last_sign, *opens[-1:], *closes[-1:]])
            paired = list(_paired(opens, closes, category))
            if category == LOAD:
                # Only loads before the first step, and the first load, surely held training up.
                blocking = max(1, bisect_left(paired, (own_times[0] if own_times else _NEVER,)))
                hidden_loads += sum(end - start for start, end, _ in paired[blocking:])
                paired = [(start, end, c.DATA_LOADING) for start, end, _ in paired[:blocking]]
            spans += paired

        ending = None
        closing = bisect_right(ends, limit) - 1
        if closing >= 0 and ends[closing] > origin and ends[closing] >= (own_times or [origin])[-1]:
            last_sign, ending = ends[closing], job.ends[ends[closing]]
        else:
            last_sign = min(limit, max([last_sign, *(end for _, end, _ in spans)]))
        attempts.append(
            GoogleAttempt(
                origin, limit, own_times, own_counts, _flattened(spans, last_sign), last_sign, ending
            )
        )
    if hidden_loads:
        notes.append(
            f"Data loads after the first took {duration(hidden_loads / 1e6)}. Google's entries do not say "
            "whether they were hidden behind compute, so they are not counted as badput."
        )
    if repeats:
        notes.append(f"{repeats} step entries repeat the number before them, and count as part of that step.")
    return _newest_run(attempts, notes)


def _in_order(times: Sequence[int], counts: Sequence[int]) -> tuple[list[int], list[int]]:
    if all(map(operator.lt, times, itertools.islice(times, 1, None))):
        return list(times), list(counts)
    # One integer a step sorts several times faster than a pair.
    keys = sorted({time << 64 | count for time, count in zip(times, counts, strict=True)})
    return [key >> 64 for key in keys], [key & (2**64 - 1) for key in keys]


def _origins(
    job: JobEntries, times: list[int], counts: list[int], earliest: int, notes: list[str]
) -> list[int]:
    origins = sorted(job.starts)
    if not origins or (times and times[0] < origins[0]):
        notes.append("The job's first start entry is missing, so its time counts from the earliest entry.")
        origins.insert(0, earliest)
    falls = itertools.compress(
        itertools.count(1), map(operator.gt, counts, itertools.islice(counts, 1, None))
    )
    unannounced = [
        times[index]
        for index in falls
        if bisect_right(origins, times[index - 1]) == bisect_right(origins, times[index])
    ]
    if unannounced:
        notes.append(
            f"The step number fell back {len(unannounced)} times with no start entry. Each counts as a "
            "restart, with its start-up under downtime."
        )
    return sorted({*origins, *unannounced})


def _first_of_each(times: list[int], counts: list[int]) -> tuple[list[int], list[int]]:
    is_new = [True, *map(operator.ne, counts, itertools.islice(counts, 1, None))]
    if all(is_new):
        return times, counts
    return list(itertools.compress(times, is_new)), list(itertools.compress(counts, is_new))


def _paired(opens: list[int], closes: list[int], category: str) -> Iterator[CategorySpan]:
    """Pair each end with the latest start before it. As for Google, an unclosed start counts for nothing."""
    previous_end = -1
    for end in closes:
        index = bisect_left(opens, end) - 1
        if index >= 0 and opens[index] >= previous_end:
            yield opens[index], end, category
            previous_end = end


def _flattened(spans: Iterable[CategorySpan], until: int) -> list[CategorySpan]:
    """Put spans in order, without overlaps, and cut them off at `until`.

    Where spans overlap, the one that started last has the time.
    """
    ordered = sorted(
        span if span[1] <= until else (span[0], until, span[2]) for span in spans if span[0] < until
    )
    if all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(ordered)):
        return ordered
    flat: list[CategorySpan] = []
    active: list[tuple[int, int, str]] = []
    at = 0
    for start, end, category in [*ordered, (until, until, "")]:
        while active and at < start:
            _, top_end, top = active[0]
            if top_end <= at:
                heapq.heappop(active)
                continue
            stop = min(top_end, start)
            joins = flat and flat[-1][1:] == (at, top)
            flat.append((flat.pop()[0] if joins else at, stop, top))
            at = stop
        at = start
        heapq.heappush(active, (-start, end, category))
    return flat


def _newest_run(attempts: list[GoogleAttempt], notes: list[str]) -> list[GoogleAttempt]:
    """Keep only the attempts of the newest run.

    A start from step 0 after a completed attempt is a new run under the old name.
    """
    first, after_completed = 0, None
    for index, attempt in enumerate(attempts):
        if after_completed is not None and attempt.counts:
            first, after_completed = after_completed if attempt.counts[0] == 0 else first, None
        if attempt.ending == "completed":
            after_completed = index + 1
    if first:
        notes.append("An earlier run of this name completed. Only the newest run is reported.")
    return attempts[first:]
