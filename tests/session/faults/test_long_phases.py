"""A compile, a save or a preparation that outlasts the hang timeout is slow, and only much later a hang."""

import sys
import time
import types

import pytest

from telemetry_callbacks import Telemetry
from tests.support.accounting import Keeping, quiet, report
from tests.support.processes import finish, start_ranks
from tests.support.sinks import wait_until


def names(sink):
    return [record.values["name"] for record in sink.records if record.kind == "event"]


@pytest.mark.parametrize("phase", ["compilation", "checkpoint_save", "checkpoint_restore", "device_init"])
def test_a_long_phase_alerts_nobody_and_is_not_blamed_for_the_end(phase):
    heard, sink = [], Keeping()
    telemetry = Telemetry(**quiet(sinks=[sink], hang_timeout_seconds=0.4, on_hang=heard.append))
    with pytest.raises(KeyError), telemetry:
        with telemetry.step(0):
            pass
        with telemetry.phase(phase):
            wait_until(lambda: names(sink))
            raise KeyError
    assert names(sink)[0] == "slow_phase" and "hang" not in names(sink) and not heard
    assert report()["attempts"][0]["cause"]["kind"] == "exception"


def test_a_save_that_never_ends_is_a_hang_after_all():
    heard, began = [], time.monotonic()
    with Telemetry(**quiet(hang_timeout_seconds=0.2, on_hang=heard.append)) as telemetry:
        with telemetry.step(0):
            pass
        with telemetry.phase("checkpoint_save"):
            wait_until(lambda: heard)
    assert time.monotonic() - began >= 1.2 and "for 1.2 s, at step" in heard[0]


def test_only_the_first_step_may_hide_a_compile(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", types.ModuleType("torch_xla"))
    with Telemetry(**quiet(sinks=[sink := Keeping()], hang_timeout_seconds=0.4)) as telemetry:
        for step in range(2):
            with telemetry.step(step):
                wait_until(lambda step=step: len(names(sink)) > step)
    assert names(sink) == ["slow_phase", "hang"]


ONE_RANK_SAVES = """
import time
import torch.distributed as dist
from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet
dist.init_process_group("gloo")
dist.barrier()
with Telemetry(**quiet(hang_timeout_seconds=2.5, on_hang=print)) as telemetry:
    for step in range(5):
        with telemetry.step(step):
            dist.barrier()
        if (dist.get_rank(), step) in ((0, 1), (1, 3)):
            with telemetry.phase("checkpoint_save"):
                time.sleep(4)
"""


@pytest.mark.warm("torch")
def test_ranks_that_wait_for_anothers_save_do_not_hang():
    assert [finish(rank).stdout for rank in start_ranks(2, "-c", ONE_RANK_SAVES)] == ["", ""]
    assert [
        (event["name"], event["rank"]) for event in report()["events"] if "straggler" not in event["name"]
    ] == [
        ("slow_phase", 0),
        ("slow_phase", 1),
    ]
