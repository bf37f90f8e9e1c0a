"""Four Lightning DDP ranks: how often one that is 20% slower is named, and how often a healthy one is."""

import argparse
import os

from benchmarks._fits import quieten, scratch_folder
from telemetry_callbacks import load_report
from telemetry_callbacks.lightning import TelemetryCallback
from tests.session.distributed.outcome import named
from tests.session.distributed.planted import Model, Plant, fit
from tests.support.processes import finish, start_ranks

RANKS, STEPS, WORK_SECONDS = 4, 60, 0.06
PLACES = ("data", "forward", "backward")


def plant_of(run):
    return Plant(PLACES[run % 3], (run % RANKS,), 0.2 * WORK_SECONDS)


def train(runs):
    quieten()
    for run in range(runs):
        for name, plant in ((f"slow-{run}", plant_of(run)), (f"healthy-{run}", None)):
            callback = TelemetryCallback(run_name=name, sinks=[], print_summary=False, html_report=False)
            fit(Model(plant, WORK_SECONDS, buffers=bool(run // 2 % 2)), [callback], RANKS, STEPS)


def judge(runs):
    def verdict(name):
        return named(load_report(f"telemetry/{name}").to_dict())

    right = 0
    for run in range(runs):
        plant = plant_of(run)
        truth = [(plant.ranks[0], "data" if plant.where == "data" else "compute")]
        if (found := verdict(f"slow-{run}")) == truth:
            right += 1
        else:
            print(f"{plant}: {found}")
    accused = sum(bool(verdict(f"healthy-{run}")) for run in range(runs))
    print(
        f"Right rank and cause in {right} of {runs} runs; an accusation in {accused} of {runs} healthy ones"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    count = 1 if quick else 20
    if "LOCAL_RANK" in os.environ:
        train(count)
    else:
        with scratch_folder():
            for rank in start_ranks(RANKS, "-m", "benchmarks.stragglers", *["--quick"] * quick):
                finish(rank, timeout=1800)
            judge(count)
