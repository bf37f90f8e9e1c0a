"""Whatever happened to a run, its findings are one plan."""

import math
import random
import re

import pytest

from tests.report.histories import EVALUATION, SAVE, Attempt, history

INTERVAL = re.compile(
    r"(?:every_n_train_steps=|save_freq=|save_steps=|every )([\d,]+)(?:\)| steps?)?, in place"
)
CHANGES_LEARNING = re.compile(
    "larger batch|batch larger|bf16|bfloat16|learning rate|like length|ignore_data_skip|Validating less|pack "
)


def random_history(seed):
    pick = random.Random(seed)
    every, step = pick.choice([5, 20, 60, 1000]), pick.choice([0.02, 0.3, 20])
    stops = [(SAVE, every, step * pick.choice([0.1, 5, 40])), (EVALUATION, 25, step * pick.choice([0, 9]))]
    shared = {
        "step": step,
        "stops": stops,
        "fetch": step * pick.choice([0, 0.7]),
        "startup": pick.choice([0, 50]),
        "nan_from": pick.choice([math.inf, math.inf, pick.randint(1, 150)]),
    }
    attempts, start, bad_step = [], 0, pick.choice([math.inf, pick.randint(5, 120)])
    for _ in range(pick.randint(1, 6)):
        end = min(bad_step, start + pick.randint(0, 90))
        status = pick.choice(["failed", "failed", "killed", "preempted", "completed", "interrupted"])
        attempts.append(Attempt(start, end, status, gap=pick.choice([0, 3, 400]), **shared))
        latest = max(start, end // every * every)
        start = pick.choice([latest] * 5 + [0, max(0, latest - 3 * every)])
    settings = {
        "num_workers": pick.choice([0, 4]),
        "iterable_dataset": pick.random() < 0.5,
        "save_on_preemption": pick.random() < 0.3,
        "async_checkpoints": pick.random() < 0.3,
        "restarted_by": pick.choice([None, "slurm"]),
    }
    framework = pick.choice(["lightning", "keras", "transformers", "loop"])
    return history(*attempts, framework=framework, **settings)


@pytest.mark.parametrize("seeds", [range(first, first + 100) for first in range(0, 400, 100)], ids=str)
def test_findings_neither_disagree_nor_promise_a_second_twice(seeds):
    seen = set()
    for seed in seeds:
        report = random_history(seed)
        figures = report.to_dict()
        check_seconds(figures, seed)
        check_advice(figures, seed)
        assert max(map(len, str(report).splitlines())) <= 100, seed
        seen |= {finding["category"] for finding in figures["findings"]}
    assert seen >= {
        "divergence",
        "crash_loop",
        "no_checkpoint",
        "unsaved_work",
        "lost_progress",
        SAVE,
        EVALUATION,
    }


def check_seconds(figures, seed):
    worth = {finding["category"]: finding["seconds"] or 0 for finding in figures["findings"]}
    assert len(worth) == len(figures["findings"]) and min(worth.values(), default=0) >= 0, seed
    assert "divergence" not in list(worth)[1:], seed
    for category, seconds in figures["seconds"].items():
        assert worth.get(category, 0) <= seconds + 1e-3, seed
    # Steps that were kept and had a finite loss are nobody's to promise, but for a last attempt's in a loop.
    last, useful = figures["attempts"][-1], figures["seconds"]["productive"]
    for finding in figures["findings"]:
        if finding["category"] == "crash_loop" and "is in" in finding["title"]:
            useful -= last["seconds"]["productive"]
        elif finding["category"] == "unsaved_work":
            useful -= finding["seconds"]
        elif finding["category"] == "divergence":
            useful *= min(1, max(0, finding["start_step"] - 1) / max(1, figures["steps"]))
    if "divergence" in worth and "crash_loop" in worth:
        useful = 0
    assert sum(worth.values()) <= figures["wall_seconds"] - useful + 1e-3, seed


def check_advice(figures, seed):
    text = " ".join(finding["advice"] for finding in figures["findings"])
    intervals = {int(steps.replace(",", "")) for steps in INTERVAL.findall(text)}
    present, best = figures["checkpoints"]["interval_steps"], figures["checkpoints"]["advice"]
    assert len(intervals) <= 1, seed
    for steps in intervals:
        assert steps <= max(attempt["end_step"] for attempt in figures["attempts"]) / 2 or steps == 1, seed
        assert not best or steps == best["interval_steps"], seed
        assert ("Do not save less often" if steps > present else "more often would cost more") not in text, (
            seed
        )
    for finding in figures["findings"]:
        assert not CHANGES_LEARNING.search(finding["advice"]) or "model learns" in finding["advice"], seed
        if figures["settings"]["iterable_dataset"] and "num_workers" in finding["advice"]:
            assert "sharded first" in finding["advice"], seed
    for setting, needless in [
        ("restarted_by", "--requeue"),
        ("save_on_preemption", "then loses nothing"),
        ("async_checkpoints", "background"),
    ]:
        assert not (figures["settings"][setting] and needless in text), seed
    assert not (figures["checkpoints"]["saves"] and "No save was seen" in text), seed
