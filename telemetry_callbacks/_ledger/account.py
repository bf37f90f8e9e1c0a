"""A run's account: its attempts, the gaps between them, and what each disruption cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from .._core import categories, text
from .._core.records import Carried, Steps
from .attempt import Attempt
from .ledger import Ledger
from .measurements import Measurements
from .stalls_and_slowdowns.across_attempts import shared_rhythms
from .stalls_and_slowdowns.recurrences import Recurrence
from .stalls_and_slowdowns.stall_rules import StepRules

DISRUPTED = frozenset({"failed", "preempted", "killed"})
START_UP = (categories.STARTUP, categories.DEVICE_INIT, categories.TRAINING_PREPARATION)
_ROWS_FOR_A_TYPICAL_STEP = 3
_NEIGHBOURS = 4  # the attempts on each side in which a rhythm of heavy steps is looked for


@dataclass(eq=False)
class Breakdown:
    """One attempt's time, as judged so far."""

    attempt: Attempt
    status: str
    ledger: Ledger
    open_row: Steps | None
    rules: StepRules
    totals: Counter[str]
    shared_rhythms: Sequence[Recurrence] = ()  # heavy steps that only other attempts show to be planned
    downtime_before: int = 0
    so_far: Account | None = None  # the run up to here, which `build_account` need not add up again

    @property
    def length(self) -> int:
        return sum(self.totals.values())

    @property
    def end_time(self) -> float:
        return self.attempt.start_time + self.length / 1e6

    @property
    def last_seen(self) -> float:
        """What the wall clock showed at `end_time`. They differ if that clock jumped, or the host slept."""
        return self.end_time + self.attempt.clock_shift

    @property
    def end_step(self) -> int | None:
        if self.open_row is not None and self.attempt.start_step is not None:
            return self.open_row.step
        return self.attempt.start_step if self.ledger.end_step is None else self.ledger.end_step


@dataclass
class Disruption:
    """What the end of one attempt cost, by part.

    `attempt` is an index into the breakdowns, or -1 for a carried attempt.
    """

    attempt: int
    status: str
    parts: dict[str, int]


@dataclass
class Account:
    """A run's time by category, over all its attempts and the gaps between them."""

    breakdowns: list[Breakdown]
    carried: Carried | None = None  # stands for earlier attempts whose journals are gone
    totals: Counter[str] = field(default_factory=Counter)
    disruptions: list[Disruption] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def wall(self) -> int:
        return sum(self.totals.values())

    @property
    def run_id(self) -> str:
        return self.carried.run_id if self.carried else self.breakdowns[0].attempt.start.token

    @property
    def attempts(self) -> int:
        return len(self.breakdowns) + (len(self.carried.attempts) if self.carried else 0)

    @property
    def first_number(self) -> int:
        """The number of the first attempt that has a journal, counting from 1."""
        return self.attempts - len(self.breakdowns) + 1

    @property
    def latest(self) -> Measurements:
        """The measurements of the latest attempt that began to train.

        One that ended before that has no settings.
        """
        begun = (each for each in reversed(self.breakdowns) if each.attempt.start_step is not None)
        return next(begun, self.breakdowns[-1]).attempt.measurements

    @property
    def failures(self) -> int:
        statuses = [breakdown.status for breakdown in self.breakdowns]
        statuses += [status for status, _, _ in self.carried.attempts] if self.carried else []
        return sum(status in DISRUPTED for status in statuses)


def judge(
    attempt: Attempt,
    status: str,
    earlier: Sequence[Attempt] = (),
    later: Sequence[Attempt] = (),
    *,
    final_only: bool = False,
) -> Breakdown:
    """Split one attempt's time into categories.

    With `final_only`, only final rows count. The `earlier` and `later` attempts, each nearest first, may
    lend a typical step to a short attempt, and show the rhythm of its heavy steps.
    """
    ledger = attempt.ledger if final_only else attempt.provisional_ledger()
    open_row = None if final_only else attempt.open_row
    typical, batches = ledger.typical()
    if ledger.rows < _ROWS_FOR_A_TYPICAL_STEP:
        for other in (*earlier, *later):
            if (
                other.ledger.rows >= _ROWS_FOR_A_TYPICAL_STEP
                and other.start.world_size == attempt.start.world_size
            ):
                typical, batches = other.ledger.typical()
                break
    open_is_kept = status in ("running", "completed")
    if open_row is not None and ledger.kept_until is not None:
        # A later attempt can resume past the last row, since a kill takes the newest rows with it.
        open_is_kept = ledger.kept_until > open_row.step - open_is_kept
    rules = ledger.rules(typical, batches, open_row, open_is_kept)
    rhythms = {}
    if rules.long and (neighbours := [*earlier[:_NEIGHBOURS], *later[:_NEIGHBOURS]]):
        rhythms = shared_rhythms(rules.long, [each.ledger.model for each in neighbours])
        planned = {step for steps in rhythms.values() for step in steps}
        rules = replace(rules, long={step: row for step, row in rules.long.items() if step not in planned})
    return Breakdown(attempt, status, ledger, open_row, rules, ledger.totals(rules, open_row), list(rhythms))


def judge_all(
    attempts: Sequence[Attempt], last_is_running: bool, known: Sequence[Breakdown] = ()
) -> list[Breakdown]:
    """Split each attempt's time into categories.

    `known` are the breakdowns of the first attempts, which are reused.
    """
    breakdowns = list(known)
    for index, attempt in enumerate(attempts[len(known) :], len(known)):
        dead = attempt.status == "running" and not (last_is_running and index == len(attempts) - 1)
        status = "killed" if dead else attempt.status
        if isinstance(attempt.judged, Breakdown) and attempt.judged.status == status:
            breakdown = attempt.judged
        else:
            later = attempts[index + 1 :]
            breakdown = judge(attempt, status, attempts[:index][::-1], later)
            has_all_neighbours = len(later) >= _NEIGHBOURS and later[_NEIGHBOURS - 1].is_final
            needs_none = not (breakdown.rules.long or breakdown.shared_rhythms)
            is_settled = attempt.ledger.rows >= _ROWS_FOR_A_TYPICAL_STEP and (
                has_all_neighbours or needs_none
            )
            attempt.judged = breakdown if attempt.is_final and is_settled else None
        breakdowns.append(breakdown)
    return breakdowns


def build_account(breakdowns: list[Breakdown]) -> Account:
    """Add up all attempts, reusing the cached totals of earlier ones.

    A live job asks again and again, with only its last attempt changed.
    """
    carried, earlier = _carried_from_lost_journals(breakdowns), breakdowns[:-1]
    known = next((each.so_far for each in earlier[:-3:-1] if each.so_far is not None), None)
    if known is None or known.carried != carried or known.breakdowns != earlier[: len(known.breakdowns)]:
        known = _opening_account(carried)
    if len(earlier) > len(known.breakdowns):
        for breakdown in known.breakdowns[-1:]:
            breakdown.so_far = None
        known = earlier[-1].so_far = _extended(known, earlier[len(known.breakdowns) :])
    account = _extended(known, breakdowns[len(earlier) :])
    if (last := _last_attempt(account)) is not None and last[1] in DISRUPTED:
        account.disruptions.append(Disruption(*last[:2], {categories.LOST_PROGRESS: last[3]}))
    return account


def _opening_account(carried: Carried | None) -> Account:
    account = Account([], carried)
    if carried is not None:
        account.totals.update({name: time for name, time in carried.totals.items() if time > 0})
        account.notes.append(
            f"The journals up to step {carried.step} are gone, so those totals come from the checkpoint. "
            "What happened after its save is unknown: any lost progress is inside `downtime`, and step "
            "times, throughput and timers cover only the later attempts."
        )
    return account


def _extended(known: Account, breakdowns: Sequence[Breakdown]) -> Account:
    account = Account(
        list(known.breakdowns), known.carried, known.totals.copy(), list(known.disruptions), list(known.notes)
    )
    for breakdown in breakdowns:
        account.totals.update(breakdown.totals)
        if (previous := _last_attempt(account)) is not None:
            _add_restart(account, breakdown, *previous)
        account.breakdowns.append(breakdown)
    return account


def _last_attempt(account: Account) -> tuple[int, str, float, int] | None:
    """Give the index, status, end time and lost progress of the account's last attempt."""
    if account.breakdowns:
        last = account.breakdowns[-1]
        return len(account.breakdowns) - 1, last.status, last.last_seen, last.totals[categories.LOST_PROGRESS]
    carried = account.carried
    return None if carried is None else (-1, carried.attempts[-1][0], carried.saved, 0)


def _add_restart(
    account: Account, after: Breakdown, index: int, status: str, end_time: float, lost: int
) -> None:
    parts = {categories.LOST_PROGRESS: lost}
    if status in DISRUPTED:
        in_stages = sum(sum(stage.totals.values()) for stage in after.attempt.start.stages_before) / 1e6
        gap = after.attempt.start_time - end_time - in_stages
        if gap > after.attempt.start.max_downtime_seconds:
            account.notes.append(
                f"A gap of {text.duration(gap)} between attempts is over max_downtime_seconds, so it is "
                "taken for a pause and is not job time."
            )
        elif gap < -1:
            account.notes.append(
                f"An attempt began {text.duration(-gap)} before the previous one's last record, by their "
                "hosts' clocks, so the downtime between them is unknown."
            )
        else:
            after.downtime_before = parts[categories.DOWNTIME] = max(0, round(gap * 1e6))
            account.totals[categories.DOWNTIME] += after.downtime_before
    if status != "completed":
        parts[categories.STARTUP] = sum(after.totals[name] for name in START_UP)
        parts[categories.CHECKPOINT_RESTORE] = after.totals[categories.CHECKPOINT_RESTORE]
        parts[categories.COMPILATION] = after.totals[categories.COMPILATION]
    if status != "completed" or lost:
        account.disruptions.append(Disruption(index, status, parts))


def _carried_from_lost_journals(breakdowns: list[Breakdown]) -> Carried | None:
    tokens = {breakdown.attempt.start.token for breakdown in breakdowns}
    orphans = [
        carried
        for breakdown in breakdowns
        if (carried := breakdown.attempt.carried) is not None
        and carried.token not in tokens
        and carried.attempts
    ]
    return min(orphans, key=lambda carried: carried.step, default=None)


def carry(account: Account, now: float) -> Carried:
    """Sum up the run so far, for a checkpoint.

    The running attempt is stored as killed, since whoever needs the sum will have found it dead.
    """
    attempts = list(account.carried.attempts) if account.carried else []
    for breakdown in account.breakdowns:
        status = "killed" if breakdown.status == "running" else breakdown.status
        attempts.append((status, breakdown.attempt.start_step, breakdown.end_step))
    last = account.breakdowns[-1]
    return Carried(
        account.run_id, last.attempt.start.token, last.end_step or 0, now, dict(+account.totals), attempts
    )
