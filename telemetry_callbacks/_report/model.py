"""`Report`, the object that users get: a run's figures, with the ways to show them."""

from __future__ import annotations

from typing import Any

import msgspec

from .._journal.loading import Run
from .._ledger.account import Account
from .schema import Figures


class Report:
    """Where a run's time went. `to_dict()` has every figure, and `str()` the summary for a terminal."""

    def __init__(self, figures: Figures, run: Run, account: Account) -> None:
        self._figures, self._run, self._account = figures, run, account

    def to_dict(self) -> dict[str, Any]:
        """Every figure in plain JSON types, as `telemetry-callbacks report --json` prints them."""
        figures: dict[str, Any] = msgspec.to_builtins(self._figures)
        return figures

    def history(self) -> list[dict[str, Any]]:
        """A dict for each window, with `step`, `time`, `attempt` and its metrics, for `pandas.DataFrame`."""
        from .publishing.history import history

        return history(self._run, self._account, self._figures.interval)

    def __str__(self) -> str:
        from .text.summary import summary_text

        return summary_text(self._figures)

    def __repr__(self) -> str:
        return f"<Report of {self._figures.run_name!r}: {self._figures.status}>"

    def _repr_html_(self) -> str:
        from .html import notebook_frame
        from .html.links import NO_PLACE

        return notebook_frame(render_html(self, NO_PLACE))


def render_html(report: Report, destination: str | None = None) -> str:
    """Give the report as one page that needs no network, for `destination` or else the run's folder."""
    from .html import fill_page

    return fill_page(report._figures, report._run, report._account, destination)
