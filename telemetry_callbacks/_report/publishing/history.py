"""A run's metrics, window by window. They come from the code that feeds the sinks, so the two agree."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from ..._core.records import TimerRange, Window
from ..._journal.loading import Run, read_into
from ..._ledger.account import Account, Breakdown
from ..._ledger.attempt import Attempt
from ..._ledger.curve import Calendar
from ...sinks import Record
from ..schema import Interval
from .publisher import Publisher

COLUMNS = ("step", "time", "attempt")


def history(run: Run, account: Account, interval: Interval | None) -> list[dict[str, Any]]:
    rows = []
    for index, source in enumerate(run.sources):
        attempt = Attempt(source.start)
        windows = _HistoryWindows(attempt, account.breakdowns[:index], account.first_number + index)
        read_into(attempt, source)
        windows.finish(windows.account(status=account.breakdowns[index].status), None)
        rows += windows.found
    if interval:
        place = Calendar(account).place
        since, until = (place(round(time * 1e6)) for time in (interval.since, interval.until))
        return [row for row in rows if since < place(round(row["time"] * 1e6)) <= until]
    return rows


class _HistoryWindows(Publisher):
    """Collects a publisher's records into one dict for each window.

    Values that come between windows, such as an evaluation's, join the window that holds their step.
    """

    def __init__(self, attempt: Attempt, earlier: Sequence[Breakdown], number: int) -> None:
        super().__init__(attempt, earlier, frozenset(), self._collect)
        self.found: list[dict[str, Any]] = []
        self._number = number
        self._for_next_window: dict[str, Any] = {}
        self._is_trailing = False

    def window(self, window: Window, timers: Mapping[str, TimerRange], ranks: int) -> None:
        if window.steps:
            row = {"step": window.step, "time": self._attempt.wall_time(window.at), "attempt": self._number}
            self.found.append(row | self._for_next_window)
            self._for_next_window = {}
        self._is_trailing = not window.steps
        super().window(window, timers, ranks)
        self._is_trailing = False

    def _collect(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.kind in ("metrics", "epoch", "goodput"):
                index = bisect_left(self.found, record.step, key=lambda row: row["step"])
                row = self.found[index] if index < len(self.found) else self._for_next_window
                values = {f"logged/{key}" if key in COLUMNS else key: v for key, v in record.values.items()}
                # A sliver of time after the last step must not replace the last window's figures.
                row.update(values | row if self._is_trailing else values)
