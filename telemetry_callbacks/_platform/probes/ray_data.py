"""Reads Ray Data's own statistics for one rank's shard. They are private to Ray, so each may go missing."""

from __future__ import annotations

import math
import time
from collections import deque
from typing import Any, NamedTuple

from ..._core.guard import Guard
from ..._core.patches import Patches
from .ray_cluster import Poll, SpillReader, producer_throughput

_WAIT_SECONDS = 1.5
_STAGES = {
    "get_ref_bundles": "iter_get_ref_bundles_s",
    "fetch_block": "iter_get_s",
    "block_to_batch": "iter_next_batch_s",
    "format": "iter_format_batch_s",
    "collate": "iter_collate_batch_s",
    "finalize": "iter_finalize_batch_s",
    "blocked": "iter_total_blocked_s",
    "training": "iter_user_s",
    "first_batch": "iter_time_to_first_batch_s",
}
_COUNTS = {"batches": "iter_batches_total", "rows": "iter_rows_total"}


class _StageTally(NamedTuple):
    samples: float = 0.0
    total: float = 0.0
    shortest: float = math.inf
    longest: float = 0.0

    def plus(self, other: _StageTally) -> _StageTally:
        return _StageTally(
            self.samples + other.samples,
            self.total + other.total,
            min(self.shortest, other.shortest),
            max(self.longest, other.longest),
        )


class RayDataProbe:
    """Reads the statistics of a Ray Train shard, a `DataIterator` or a `Dataset`.

    Make it before the first pass begins.
    """

    def __init__(self, dataset: Any, guard: Guard, *, job_wide: bool) -> None:
        self._guard = guard
        self._patches = Patches()
        self._passes: deque[Any] = deque()  # Ray's statistics objects; only the last is still in use
        self._finished: dict[str, _StageTally] = {}
        self._polls: list[Poll] = []
        self._closed = False
        source = getattr(dataset, "_base_dataset", dataset)
        if hasattr(source, "_iter_stats"):
            self._passes.append(source._iter_stats)
        elif hasattr(source, "_execute_to_iterator") and hasattr(source, "_raw_stats"):
            self._follow(source)
        else:
            guard.note(f"There are no Ray Data stages: no statistics found on a {type(dataset).__name__}.")
        if job_wide:
            self._polls = [
                Poll(guard, "Reading Ray's object-store spill", SpillReader()),
                Poll(guard, "Reading Ray Data's producer throughput", lambda: producer_throughput(source)),
            ]
            self._polls[0].start(at_once=True)  # spill counts from this reading

    def sample(self, *, final: bool = False) -> dict[str, float]:
        """Give the measurements so far. `final` polls even a cluster that is slow."""
        values: dict[str, float] = {}
        if not self._closed:
            deadline = time.monotonic() + _WAIT_SECONDS
            for poll in self._polls:
                poll.start(at_once=final)
            for poll in self._polls:
                poll.wait(deadline)
        for poll in self._polls:
            values.update(poll.values)
        while len(self._passes) > 1:
            self._finished = self._with(self._passes.popleft())
        for name, tally in (self._with(self._passes[0]) if self._passes else {}).items():
            if name in _COUNTS:
                values[f"data/ray/{name}"] = tally.total
            else:
                values[f"data/ray/{name}_avg_seconds"] = tally.total / tally.samples
                values[f"data/ray/{name}_min_seconds"] = tally.shortest
                values[f"data/ray/{name}_max_seconds"] = tally.longest
                values[f"data/ray/{name}_total_seconds"] = tally.total
        return values

    def close(self) -> None:
        self._closed = True
        self._patches.undo()

    def _follow(self, dataset: Any) -> None:
        """Keep the statistics of each of a dataset's passes.

        An unsplit dataset starts new statistics with each pass, and a pass may fall between samples.
        """
        execute = dataset._execute_to_iterator

        def remember() -> None:
            with self._guard.outside("Reading Ray Data's statistics"):
                stats = dataset._raw_stats()
                if not self._passes or stats is not self._passes[-1]:
                    self._passes.append(stats)

        def execute_and_remember(*args: Any, **kwargs: Any) -> Any:
            result = execute(*args, **kwargs)
            remember()
            return result

        remember()
        self._patches.shadow(dataset, "_execute_to_iterator", execute_and_remember)

    def _with(self, stats: Any) -> dict[str, _StageTally]:
        """Give the tallies of the finished passes and of `stats` together."""
        tallies = dict(self._finished)
        for name, attribute in {**_STAGES, **_COUNTS}.items():
            try:
                tally = _tally(getattr(stats, attribute))
            except (AttributeError, TypeError):
                self._guard.note(f"Ray Data's {name} figure is left out: this Ray has no usable {attribute}.")
                continue
            if tally is not None:
                tallies[name] = tallies.get(name, _StageTally()).plus(tally)
        return tallies


def _tally(timer: Any) -> _StageTally | None:
    if isinstance(timer, int):
        return _StageTally(1, float(timer)) if timer else None
    total, average = timer.get(), timer.avg()
    if not math.isfinite(average):  # nothing timed yet
        return None
    return _StageTally(
        total / average if average else 1, float(total), float(timer.min()), float(timer.max())
    )
