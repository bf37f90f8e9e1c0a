"""Stages on two ranks."""

from pathlib import Path

import pytest

from tests.session.distributed.outcome import named
from tests.support.accounting import report
from tests.support.processes import finish, start_ranks

pytestmark = pytest.mark.warm("trainers")


def test_stages_on_two_ranks():
    for rank in start_ranks(2, "-m", "tests.session.distributed.stages", env={"TORCHELASTIC_RUN_ID": "none"}):
        finish(rank)
    slow = report("slow")
    assert (slow["stage"], slow["world_size"], slow["steps"], named(slow)) == (
        "predict",
        2,
        30,
        [(1, "data")],
    )
    counts = {name: report(name)["throughput"]["samples"] for name in ("one-more", "larger-last", "padded")}
    assert counts == {"one-more": 161, "larger-last": 163, "padded": 21}
    beside = report("beside")
    assert (beside["steps"], beside["runs_in_folder"]) == (10, 1)
    assert [(each["stage"], each["samples"]) for each in beside["stages"]] == [
        ("validate", 24),
        ("predict", 16),
    ]
    for folder in ("", "stages/validate", "stages/predict"):
        assert len(list(Path("telemetry/beside", folder).glob("journal/*/*.jsonl"))) == 2
