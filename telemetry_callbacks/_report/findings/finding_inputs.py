"""The inputs that every rule for findings reads."""

from __future__ import annotations

from ..._core.categories import is_worth_fixing
from ..._core.text import duration
from ..._ledger.account import Account
from ..restart_history import crash_loops
from ..schema import Figures
from ..slow_ranks import SlowRank
from ..spending import spending
from .claims import Claims
from .wording import wording_for


class FindingInputs:
    """What a rule for findings can read: the account, the report's sections, and the framework's wording."""

    def __init__(self, account: Account, report: Figures, slow_ranks: list[SlowRank]) -> None:
        self.account, self.report, self.slow_ranks = account, report, slow_ranks
        self.spent = spending(account)
        self.settings = report.settings
        self.words = wording_for(account.breakdowns[-1].attempt.start.framework, report.stage)
        self.backend = str(self.settings.get("backend") or self.words.backend)
        self.claims = Claims(account)
        self.collector_is_blamed = False  # then its pauses explain no other finding
        self.collectors_share = 0.0  # of the productive time, that its finding has claimed
        self.crash_loops = crash_loops(account)
        carried = sum(account.carried.totals.values()) / 1e6 if account.carried else 0.0
        # Without start-up, which would hide a short job's problems behind its imports.
        self._base = self.spent.training + carried

    @property
    def sharding_warning(self) -> str:
        """A warning to put after any advice to use more loader workers, or "" if none is needed."""
        if not self.settings.get("iterable_dataset"):
            return ""
        return (
            " The dataset is an IterableDataset, so it must be sharded first by get_worker_info(), if it is "
            "not yet: otherwise every worker yields every sample, and the model sees duplicates."
        )

    def matters(self, seconds: float, leniency: float = 1) -> bool:
        return is_worth_fixing(seconds, self._base, leniency)

    def share(self, seconds: float) -> str:
        return f"{duration(seconds)} ({seconds * 1e6 / max(1, self.account.wall):.0%} of the run)"

    def per_step(self, seconds: float) -> str:
        if not (steps := self.spent.steps):
            return ""
        return f": {duration(seconds / steps)} a step, beside {duration(self.spent.stepping / steps)} of work"

    def setting(self, name: str) -> float | None:
        """Give a setting if it is a sound number, or else None.

        A journal may come from anywhere, so a setting is not trusted to be a number.
        """
        value = self.settings.get(name)
        return value if isinstance(value, int | float) and 0 <= value < 1e15 else None
