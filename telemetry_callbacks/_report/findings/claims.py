"""Keeps two findings from promising the same second.

Most findings each own a category. A divergence or a crash loop wastes time of every category, so it claims
that time here, and the other findings then promise only their share of what is left.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from ..._core import categories as c
from ..._ledger.account import Account


class Claims:
    """Keeps count of the time that findings have claimed, by attempt and category."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._taken: Counter[tuple[int, str]] = Counter()  # by attempt and category
        self._by_category: Counter[str] = Counter()

    def take(self, attempt: int, times: Mapping[str, float]) -> float:
        """Claim an attempt's microseconds; `downtime` is the gap before it. Gives the seconds still free."""
        breakdown, granted = self._account.breakdowns[attempt], 0
        for category, time in times.items():
            whole = breakdown.totals[category] + (breakdown.downtime_before if category == c.DOWNTIME else 0)
            part = min(round(time), whole - self._taken[attempt, category])
            self._taken[attempt, category] += part
            self._by_category[category] += part
            granted += part
        return granted / 1e6

    def left(self, category: str) -> float:
        """The unclaimed share of a category. A finding with no category of its own is about steps."""
        totals = self._account.totals
        home = category if totals[category] else c.PRODUCTIVE
        return 1 - self._by_category[home] / totals[home] if totals[home] else 1.0
