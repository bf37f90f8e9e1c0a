"""Productive parts on the simulated device, whose work ends long after the host has queued it."""

import pytest
import torch

from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet, report
from tests.support.simulated_cuda import simulate


@pytest.mark.parametrize("level", [0, 2])
def test_each_part_gets_the_work_that_it_queued(clock, level):
    with simulate(), Telemetry(**quiet(timer_log_level=level)) as telemetry:
        loss, launch = torch.ones((), device="cuda"), torch.cuda.current_stream().launch
        for step in range(16):
            if step % 4 == 0:
                with telemetry.phase("rollout", productive=True):
                    launch(2)
                with telemetry.phase("reward/model", productive=True):
                    launch(0.5)
                with telemetry.phase("reward/rules", productive=True):
                    clock.sleep(0.25)  # while the device is still busy, so it costs nothing
            with telemetry.step(step):
                launch(0.1)
                telemetry.record({"loss": loss})
        torch.cuda.synchronize()
    figures = report()
    timers = {name: timer["max_seconds"] for name, timer in figures["timers"].items()}
    assert (timers["train/rollout"], timers["train/reward"]) == pytest.approx((8, 2), abs=0.01)
    assert timers.get("train/reward/rules", 0) < 0.01
    assert figures["seconds"]["productive"] == pytest.approx(11.6, abs=0.01)
