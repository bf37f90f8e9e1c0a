"""One callback that accounts for every second of a training job.

The callbacks are in `telemetry_callbacks.lightning`, `telemetry_callbacks.keras` and
`telemetry_callbacks.transformers`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._core.version import __version__

if TYPE_CHECKING:
    from ._platform.timers import Timers
    from ._report.build import load_report
    from ._report.fleet.listing import list_runs
    from ._report.model import Report
    from ._training.telemetry import Telemetry

__all__ = ["Report", "Telemetry", "Timers", "__version__", "list_runs", "load_report"]

# Loaded on first use, so that each user pays only for their part.
_HOMES = {
    "Report": "._report.model",
    "Telemetry": "._training.telemetry",
    "Timers": "._platform.timers",
    "list_runs": "._report.fleet.listing",
    "load_report": "._report.build",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__} - {"annotations", "importlib", "TYPE_CHECKING", "Any"})
