"""`compare --fail-if-slower 5` on real Lightning fits: identical ones, and ones with a planted 10%.

In one job the step computes on the CPU, so its pace is the host's. In the other it waits, as for a device.
Every baseline is compared with every other fit, so the cases are not independent.
"""

import argparse
import logging
import os
import time
from collections import Counter

import lightning.pytorch as pl

from benchmarks._fits import Model, fit, operations_for, quieten, scratch_folder
from telemetry_callbacks import load_report
from telemetry_callbacks._report.comparison.figures import compare
from telemetry_callbacks._report.comparison.gate import Gate
from telemetry_callbacks.lightning import TelemetryCallback

LIMIT_PERCENT, PLANTED = 5, 0.1
STEPS, COMPUTE_SECONDS, WAIT_SECONDS = 300, 0.002, 0.008


class Waiting(Model):
    def training_step(self, batch, batch_idx):
        time.sleep(WAIT_SECONDS)
        return super().training_step(batch, batch_idx)


class Slower(pl.Callback):
    """Works on for a share of the time since its last call, whatever the machine's speed is just then."""

    def __init__(self, share):
        self.share, self.ended = share, None

    def on_before_optimizer_step(self, *_):
        now = time.perf_counter()
        until = now + self.share * (now - (self.ended or now))
        while time.perf_counter() < until:
            pass
        self.ended = time.perf_counter()


def train(model, identical):
    """Every fourth fit is a planted one."""
    for number in range(-1, identical * 4 // 3):
        kind = "warm-up" if number < 0 else "planted" if number % 4 == 3 else "same"
        telemetry = TelemetryCallback(
            run_name=f"{kind}/{number:03d}", sinks=[], print_summary=False, html_report=False
        )
        fit([telemetry, Slower(PLANTED if kind == "planted" else 0)], STEPS, model)


def outcomes(baselines, runs):
    cases = ((group, run) for group in baselines for run in runs if run not in group)
    return Counter(compare(group, run, Gate(LIMIT_PERCENT)).gate.outcome for group, run in cases)


def judge():
    same, planted = (
        [load_report(f"telemetry/{kind}/{name}") for name in sorted(os.listdir(f"telemetry/{kind}"))]
        for kind in ("same", "planted")
    )
    print(f"{len(same)} identical fits and {len(planted)} planted ones, of {STEPS} steps")
    for size in (1, 3, 5):
        baselines = [same[first : first + size] for first in range(0, len(same) - size + 1, size)]
        for name, runs in (("identical", same), (f"{PLANTED:.0%} slower", planted)):
            counts = outcomes(baselines, runs)
            told = ", ".join(f"{counts[each]:,} {each}" for each in ("passed", "failed", "inconclusive"))
            print(f"{size} baseline(s), {name}: {told}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    quieten()
    logging.getLogger("telemetry_callbacks").setLevel(logging.ERROR)
    for job, model in {"computes": Model(operations_for(COMPUTE_SECONDS)), "waits": Waiting()}.items():
        with scratch_folder():
            train(model, 6 if quick else 24)
            print(f"A step that {job}: ", end="")
            judge()
