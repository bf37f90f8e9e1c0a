"""Adds up the count, total and extremes of a repeated duration."""

from __future__ import annotations

from .records import Spread


def merge_spreads(a: Spread | None, b: Spread) -> Spread:
    if a is None:
        return b
    return Spread(
        a.samples + b.samples, a.total + b.total, min(a.shortest, b.shortest), max(a.longest, b.longest)
    )
