"""Sends a stored run to sinks, as if it were live."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._core.guard import Guard
from .._journal.intervals import recent_history
from .._journal.loading import Run, read_into
from .._ledger.account import build_account
from .._ledger.attempt import Attempt
from .._report.build import report_on
from .._report.model import render_html
from .._report.publishing.publisher import Publisher, run_info
from ..sinks import Sink, _details
from ..sinks._dispatcher import Dispatcher
from ..sinks._registry import FrameworkLoggers, make_sinks


@dataclass
class ReplayOutcome:
    """What a replay failed to deliver: records dropped by sink, and the sinks that failed."""

    dropped: Counter[str] = field(default_factory=Counter)
    failed: set[str] = field(default_factory=set)


def replay(run: Run, sinks: Sequence[Sink | str]) -> ReplayOutcome:
    """Send a stored run to sinks, and wait for them.

    Each attempt opens and closes the sinks, as it did when it ran.
    """
    report = report_on(run)
    breakdowns = report._account.breakdowns
    guard, outcome = Guard(), ReplayOutcome()
    for index, source in enumerate(run.sources):
        dispatcher = Dispatcher(make_sinks(sinks, FrameworkLoggers(), guard), guard, lossless=True)
        earlier = breakdowns[:index]
        rolling = None
        if _details.TOTALS in dispatcher.details:
            rolling = recent_history(run, build_account(earlier), source.start.origin)
        attempt = Attempt(source.start)
        publisher = Publisher(attempt, earlier, dispatcher.details, dispatcher.publish, rolling)
        try:
            dispatcher.start(run_info(run.name, run.folder or "", build_account(breakdowns[: index + 1])))
            read_into(attempt, source)
            if attempt.status != "running":
                publisher.alert_of_end(publisher.account())
            publisher.finish(
                publisher.account(status=breakdowns[index].status),
                report if source is run.sources[-1] else None,
            )
            if source is run.sources[-1]:
                publisher.offer_page(lambda: render_html(report))
        except BaseException:
            dispatcher.close(0)
            raise
        dispatcher.close(None)
        outcome.dropped.update(dispatcher.dropped())
        outcome.failed.update(dispatcher.failed())
        if outcome.failed:
            break
    return outcome
