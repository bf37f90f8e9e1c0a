"""What a report holds, for the code that renders it."""

from __future__ import annotations

from typing import Any

from .._journal.loading import Run
from .._ledger.account import Account


class Contents:
    """The base of `Report`. Renderers take this, so that `Report` may import them."""

    def __init__(self, figures: dict[str, Any], run: Run, account: Account) -> None:
        self._figures, self._run, self._account = figures, run, account
