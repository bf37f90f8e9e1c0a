"""Parts of a report in words, the same in the terminal and on the page."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath

from ..._core import categories
from ..._core.packages import package_of
from ..._core.records import FIT
from ..._core.text import counted, duration
from ..._ledger.first_cause import FirstCause
from ..schema import AttemptFigures, Cause, Figures

MAX_CAUSES = 5
_IN_INFERENCE = {
    categories.TRAINING_PREPARATION: "preparation",
    categories.CHECKPOINT_RESTORE: "loading_weights",
}
_ENDINGS = {
    "exception": "raised an exception",
    "out_of_memory": "ran out of memory",
    "killed": "was killed",
    "preempted": "was preempted",
    "hang": "hung",
}


def category_name(category: str, compiler_ran: bool, stage: str = FIT) -> str:
    if category == categories.COMPILATION and not compiler_ran:
        return "warm-up"
    return category if stage == FIT else _IN_INFERENCE.get(category, category)


def split_name(split: str, report: Figures) -> str:
    """Give the name to show for a split of the data.

    The input figures of a stage's batches are kept under "train", as those of all steps are.
    """
    return report.stage if split == "train" and report.stage != FIT else split


def cause_in_words(cause: Cause) -> str:
    """Put a cause into words, such as "data.py:41 in __getitem__, 2.6 s".

    The JSON has the file's whole path.
    """
    text = cause.name
    if cause.file:
        place = PurePath(cause.file).name + (f":{cause.line}" if cause.line else "")
        text = f"{place} in {text}" if text else place
    if cause.kind == "library" and (package := package_of(cause.file or "")):
        text = f"library {package}: {text}"
    elif cause.kind != "line":
        text = f"{cause.kind.replace('_', ' ')}: {text}"
    return text if cause.seconds is None else f"{text}, {duration(cause.seconds)}"


def ending_in_words(cause: FirstCause) -> str:
    """Say how an attempt ended, such as "rank 1 on node-3 ran out of memory (OutOfMemoryError)"."""
    who = "a rank" if cause.rank is None else f"rank {cause.rank}"
    who += f" on {cause.host}" if cause.host else ""
    if cause.kind == "exception" and cause.error:
        return f"{who} raised {cause.error}"
    error = f" ({cause.error})" if cause.error else ""
    return f"{who} {_ENDINGS.get(cause.kind, 'ended first')}{error}"


def steps_of_plan(report: Figures) -> str | None:
    """Say how far the run is, such as "50 of 1,000 steps", and where a restart would begin.

    Give None if no plan is left.
    """
    total, left = report.progress.total_steps, report.progress.remaining_steps
    if not (total and left):
        return None
    text = f"{report.steps:,} of {counted(total, 'step')}"
    if left > total - report.steps:
        origin = "the start" if left == total else f"the save of step {total - left:,}"
        text += f", with {left:,} to go from {origin}"
    return text


def rank_changes(attempts: Sequence[AttemptFigures]) -> list[str]:
    """Describe each change in the number of ranks, such as "resumed on 1 rank after 2, at step 40"."""
    known = [
        (each.world_size, each.start_step)
        for each in attempts
        if each.world_size and each.start_step is not None
    ]
    return [
        f"resumed on {counted(after, 'rank')} after {before:,}, at step {step:,}"
        for (before, _), (after, step) in pairwise(known)
        if before != after
    ]
