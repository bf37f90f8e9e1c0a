"""Turns an attempt's timeline into the payloads that ml-goodput-measurement reads.

Its calculator takes a step to last until the next one starts, less the custom events and the one save inside
it. So everything unproductive after the first step's start is sent as one of those two.

Short waits would take several entries a step. They are pooled instead, and sent as one event for each
category. Until then all times are moved back by the pooled amount, which keeps every step's length and every
total exact. Pools are emptied at points that a row alone decides, so a later `sync` makes the same payloads.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._core import categories as c
from .._core.text import well_formed
from .google_names import event_name

# (id, payload). Ids are unique in the attempt, and the same whenever it is sent.
Keyed = tuple[str, dict[str, Any]]

_POOL_STEPS = 100
_POOL_MICROS = 30_000_000
_SHORT_SHARE = 50  # a wait under 1/50 of its row is short
_ALWAYS_SHORT, _NEVER_SHORT = 1_000, 100_000
_POOLED = (c.DATA_LOADING, c.OTHER, c.STRAGGLER_WAIT, c.CUSTOM_PREFIX)
_WORK = (c.PRODUCTIVE, c.LOST_PROGRESS)  # Google works out for itself which steps were lost

# Google deducts none of these from a step, so they serve only before the first.
_OPENING_PAIRS = {
    c.DEVICE_INIT: "tpu_init",
    c.TRAINING_PREPARATION: "training_prep",
    c.DATA_LOADING: "data_loading",
}


class GoodputWriter:
    """Turns one attempt's rows into Google's payloads.

    Give it the rows in order. Times inside are whole Unix microseconds.
    """

    def __init__(self, job_name: str, start_step: int, start_time: float) -> None:
        self._job = well_formed(job_name)
        self._next_step = start_step
        self._start_time = start_time
        self._started = False
        self._stepping = False
        self._after_gap = False
        self._pool: dict[str, int] = {}
        self._pooled = 0
        self._step = start_step - 1  # the one that started last
        self._saved_in: int | None = None
        self._last_event = ("", 0)
        self._end = 0
        self._row_id = ""
        self._out: list[Keyed] = []

    def row(self, step: int, stride: int, pieces: Sequence[tuple[str, float, float]]) -> list[Keyed]:
        if not pieces:
            self._next_step = step + stride
            return []
        self._out, self._row_id = [], f"{step:012d}-"
        start, end = round(pieces[0][1] * 1e6), round(pieces[-1][2] * 1e6)
        gap = step > self._next_step
        if not self._started:
            self._started = True
            began = round(self._start_time * 1e6) if gap and self._start_time else start
            self._out.append(("0", {"job_name": self._job, "job_start_time": began / 1e6}))
        self._next_step, self._end = step + stride, end
        empties_pool = (
            stride == 0
            or step // _POOL_STEPS != (step + stride) // _POOL_STEPS
            or start // _POOL_MICROS != end // _POOL_MICROS
        )
        if gap or self._after_gap:
            # Rows were dropped, so the pool is not what `sync` will compute. Rejoin when it is empty.
            self._pool, self._pooled, self._stepping = {}, 0, True
            self._after_gap, self._step = not empties_pool, step + stride - 1
            return self._out
        self._lay_out(step, stride, pieces, start, end)
        if empties_pool:
            for category, micros in self._pool.items():
                self._event(category, end - self._pooled, end - self._pooled + micros)
                self._pooled -= micros
            self._pool.clear()
        return self._out

    def ending(self, status: str, time: float) -> list[Keyed]:
        """Give the payload that ends the attempt.

        Only a completed job gets Google's end entry: its calculator fails on a job that runs past one.
        """
        end = max(self._end, round(time * 1e6)) / 1e6
        if status in ("completed", "exited"):
            return [("end", {"job_name": self._job, "job_end_time": end})]
        return [("end", {"job_name": self._job, "attempt_status": status, "attempt_end_time": end})]

    def _lay_out(
        self, step: int, stride: int, pieces: Sequence[tuple[str, float, float]], start: int, end: int
    ) -> None:
        short = min(max((end - start) // _SHORT_SHARE, _ALWAYS_SHORT), _NEVER_SHORT)
        work = _WORK if stride else (c.PRODUCTIVE,)
        share = round(sum(b - a for name, a, b in pieces if name in work) * 1e6 / stride) if stride > 1 else 0
        begun = worked = 0
        at = start
        for index, (category, _, until) in enumerate(pieces):
            piece_end = round(until * 1e6)
            micros = piece_end - at
            if category in work:
                while begun < stride and begun * share <= worked + micros:
                    self._begin_step(step + begun, at + begun * share - worked - self._pooled)
                    begun += 1
                worked += micros
            elif micros <= 0:
                continue
            elif not self._stepping:
                if stride and category == c.COMPILATION and _leads_into_step(pieces[index:]):
                    self._begin_step(step, at)
                    begun = 1
                    self._event(category, at, piece_end)
                else:
                    self._opening(category, step, at, piece_end)
            elif micros < short and category.startswith(_POOLED):
                self._pool[category] = self._pool.get(category, 0) + micros
                self._pooled += micros
            elif category == c.CHECKPOINT_SAVE and self._saved_in != self._step:
                # Google averages the saves of one step, so any further one goes as a custom event.
                self._saved_in = self._step
                self._checkpoint("save", "checkpoint_manager_blocking", self._step, at - self._pooled, micros)
            else:
                self._event(category, at - self._pooled, piece_end - self._pooled)
            at = piece_end
        for late in range(begun, stride):
            self._begin_step(step + late, end - self._pooled)

    def _opening(self, category: str, step: int, start: int, end: int) -> None:
        if name := _OPENING_PAIRS.get(category):
            self._add({f"{name}_start_time": start / 1e6})
            self._add({f"{name}_end_time": end / 1e6})
        elif category == c.CHECKPOINT_RESTORE:
            self._checkpoint("restore", "checkpoint_manager", step, start, end - start)
        else:
            self._event(category, start, end)

    def _begin_step(self, step: int, at: int) -> None:
        self._step, self._stepping = step, True
        payload = {"job_name": self._job, "step_count": step, "step_start_time": at / 1e6}
        self._out.append((f"{step:012d}-step", payload))

    def _event(self, category: str, start: int, end: int) -> None:
        name = event_name(category)
        if self._last_event == (name.upper(), start):
            start += 1  # Google pairs events by name after sorting by time, where a tie could swap them.
        if start < end:
            self._last_event = (name.upper(), end)
            self._add({"custom_badput_event_type": name, "custom_badput_event_start_time": start / 1e6})
            self._add({"custom_badput_event_type": name, "custom_badput_event_end_time": end / 1e6})

    def _checkpoint(self, event: str, prefix: str, step: int, start: int, micros: int) -> None:
        # Google requires a directory, but only asks whether it is on Cloud Storage.
        self._add(
            {
                "event_type": event,
                "step": step,
                "directory": "unknown",
                f"{prefix}_start_time": start / 1e6,
                f"{prefix}_duration_secs": micros / 1e6,
            }
        )

    def _add(self, payload: dict[str, Any]) -> None:
        payload["job_name"] = self._job
        self._out.append((f"{self._row_id}{len(self._out):05d}", payload))


def _leads_into_step(pieces: Sequence[tuple[str, float, float]]) -> bool:
    following = next((name for name, _, _ in pieces if name != c.COMPILATION), c.PRODUCTIVE)
    return following in _WORK
