"""The `runs` command on 2,000 runs that were never listed before, and on ten times as many."""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from telemetry_callbacks import Telemetry
from telemetry_callbacks._core import clock as _clock
from tests.support.accounting import quiet
from tests.support.clocks import ScriptedClock
from tests.support.loops import Crash, batches, new_process

# Of every twenty runs: how many, their attempts as (first step, last step), and how the last one ends.
KINDS = {
    "short": (6, [(0, 500)], "completed"),
    "long": (8, [(0, 20_000)], "completed"),
    "restarted": (3, [(0, 2_300), (2_000, 4_100), (4_000, 6_000)], "completed"),
    "failed": (1, [(0, 1_500)], "failed"),
    "killed": (2, [(0, 5_000)], "killed"),
}


def attempt(log_dir, name, first, last, ending, epoch):
    """A real fit on a scripted clock, in a child process so that it can really die."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    _clock.current = clock = ScriptedClock(epoch=epoch)
    new_process(clock, 20)
    dice, labels = random.Random(first), {"team": name}
    options = quiet(run_name=name, log_dir=log_dir, labels=labels, total_steps=last, cost_per_device_hour=2.5)
    with contextlib.suppress(Crash), Telemetry(**options) as telemetry:
        for step, _ in enumerate(telemetry.track(batches(clock, last - first, 0.04)), first):
            with telemetry.step(step):
                clock.sleep(dice.gauss(0.25, 0.005))
                telemetry.record({"loss": 1 / (step + 1)})
            if step % 1000 == 999:
                with telemetry.phase("checkpoint_save"):
                    clock.sleep(20)
        if ending == "killed":
            time.sleep(1.5)
            os._exit(137)
        if ending == "failed":
            raise Crash
    os._exit(0)


def make_models(log_dir):
    for name, (_, attempts, ending) in KINDS.items():
        for index, (first, last) in enumerate(attempts, 1):
            attempt(
                log_dir,
                name,
                first,
                last,
                ending if index == len(attempts) else "failed",
                1.7e9 + 900 * index,
            )
    return [Path(log_dir, name) for name, (count, _, _) in KINDS.items() for _ in range(count)]


def add_runs(models, log_dir, indices):
    """Journals are hard links, to spare the disk. Whatever a listing may store goes into the new folder."""
    for index in indices:
        folder = Path(log_dir, f"project-{index % 7}", f"run-{index}")
        shutil.copytree(models[index % len(models)], folder, copy_function=os.link)


def listing(log_dir, count, *options):
    """The whole command, from the start of Python: seconds by the clock, and of CPU."""
    before, began = os.times(), time.perf_counter()
    command = [sys.executable, "-m", "telemetry_callbacks", "runs", log_dir, *options]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    seconds, after = time.perf_counter() - began, os.times()
    if "--json" in options:
        share = count // 20
        assert json.loads(output)["statuses"] == {
            "completed": 17 * share,
            "killed": 2 * share,
            "failed": share,
        }
    return seconds, sum(after[2:4]) - sum(before[2:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    count = 100 if parser.parse_args().quick else 2_000
    with tempfile.TemporaryDirectory() as scratch:
        models, few, many = make_models(f"{scratch}/models"), f"{scratch}/few", f"{scratch}/many"
        add_runs(models, few, range(count))
        first, cpu = listing(few, count, "--json")
        print(
            f"{count:,} runs, first listing, JSON: {first:.2f} s ({cpu:.2f} s of CPU); target 5 s for 2,000"
        )
        seconds, cpu = listing(few, count, "--by", "team", "--html", f"{scratch}/runs.html")
        print(f"{count:,} runs, table and page: {seconds:.2f} s ({cpu:.2f} s of CPU); target 5 s for 2,000")
        add_runs(models, many, range(10 * count))
        seconds, cpu = listing(many, 10 * count, "--json")
        print(
            f"{10 * count:,} runs, first listing, JSON: {seconds:.2f} s ({cpu:.2f} s of CPU), "
            f"{seconds / first:.1f} times as long; target 12"
        )


if __name__ == "__main__":
    main()
