"""What the traces that a run took say of its productive time."""

from __future__ import annotations

import itertools
import re
from statistics import fmean
from typing import NamedTuple

from .._core.categories import PRODUCTIVE, STRAGGLER_WAIT
from .._core.records import TracedStep, TraceNews
from .._core.text import counted
from .._ledger.account import Account
from .schema import KeptTrace

_MAX_TRACES = 20
_OWN_FILE = re.compile(r"traces/step-\d+(/rank-\d+)?\.json\.gz")  # a journal may come from anywhere


class TracedSeconds(NamedTuple):
    """What traces say of all kept steps: estimated seconds, as means over the traced ranks."""

    source: str
    has_device: bool
    is_of_a_slowdown: bool
    host: float
    communication: float
    copies: float
    host_copies: float


def traced_seconds(account: Account) -> TracedSeconds | None:
    """Scale what the run's traces show up to all its kept steps.

    Go by the traces that were asked for. Those of a slowdown count only if there are no others.

    A profiler slows the host and leaves kernels as they are, so their times are held against untraced steps.
    """
    traced = [(news, news.figures) for news in _all_news(account) if news.figures and news.usual > 0]
    traced = [each for each in traced if each[0].request] or traced
    traced = [each for each in traced if each[1].has_device] or traced
    if not traced:
        return None
    productive, waited = account.totals[PRODUCTIVE] / 1e6, account.totals.get(STRAGGLER_WAIT, 0) / 1e6
    shares = [_shares(figures, news.usual) for news, figures in traced]
    host, communication, copies, host_copies = map(fmean, zip(*shares, strict=True))
    steps = sum({news.first_step: news.steps for news, _ in traced}.values())
    is_of_a_slowdown = not traced[0][0].request
    # A step's collectives hold the wait for slower ranks, which has a category of its own.
    whole = productive + (waited if traced[0][1].has_device else 0)
    communication = max(0.0, communication * whole - waited)
    scale = min(1.0, productive / max(1e-9, communication + (host + copies) * whole))
    return TracedSeconds(
        source=f"a profiler's trace of {counted(steps, 'step')}{' in a slowdown' * is_of_a_slowdown}",
        has_device=traced[0][1].has_device,
        is_of_a_slowdown=is_of_a_slowdown,
        host=host * whole * scale,
        communication=communication * scale,
        copies=copies * whole * scale,
        host_copies=host_copies * whole * scale,
    )


def kept_traces(account: Account) -> list[KeptTrace]:
    traces = []
    own = (news for news in _all_news(account) if _OWN_FILE.fullmatch(news.file))
    for (request, first_step), group in itertools.groupby(own, lambda news: (news.request, news.first_step)):
        ranks = sorted(group, key=lambda news: news.rank)
        figures = ranks[0].figures or TracedStep(False, 0)
        traces.append(
            KeptTrace(
                reason="request" if request else "slowdown",
                start_step=first_step + 1,
                end_step=first_step + ranks[0].steps,
                files=[news.file for news in ranks],
                kernels=dict(figures.costliest) if figures.has_device else {},
                operators={} if figures.has_device else dict(figures.costliest),
            )
        )
    return traces[-_MAX_TRACES:]


def _all_news(account: Account) -> list[TraceNews]:
    return [news for breakdown in account.breakdowns for news in breakdown.attempt.measurements.traces]


def _shares(figures: TracedStep, usual: int) -> tuple[float, ...]:
    """Give the shares of a step that go to the host, communication, copies, and copies to or
    from the host.
    """
    step = max(usual, figures.busy)
    parts = (step - figures.busy, figures.communication, figures.copies, figures.host_copies)
    return tuple(min(1.0, max(0.0, part / step)) for part in parts)
