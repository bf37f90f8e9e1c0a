"""The report as its readers get it."""

from __future__ import annotations

import copy
from typing import Any

from .contents import Contents


class Report(Contents):
    """Where a run's time went. `to_dict()` has every figure, and `str()` the summary for a terminal."""

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON types, as `telemetry-callbacks report --json` prints them."""
        return copy.deepcopy(self._figures)

    def history(self) -> list[dict[str, Any]]:
        """A dict for each window, with `step`, `time`, `attempt` and its metrics, for `pandas.DataFrame`."""
        from .publishing.history import history

        return history(self)

    def __str__(self) -> str:
        from .text.summary import summary_text

        return summary_text(self._figures)

    def __repr__(self) -> str:
        return f"<Report of {self._figures['run_name']!r}: {self._figures['status']}>"

    def _repr_html_(self) -> str:
        from .html import notebook_frame

        return notebook_frame(self)
