"""What a callback adds to a near-empty Lightning step: the 25th percentile of 50-step blocks.

Short fits take turns, as the machine's speed drifts. Threads work by fits and starts, so a long fit gives
their time. Bursts of sampling do not grow with the steps, and are told apart.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.profilers import PassThroughProfiler

from benchmarks._fits import fit, quieten, scratch_folder
from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.processes import free_port


class UsersProfiler(PassThroughProfiler):
    """Does nothing either, but the callback cannot know that, and so passes every call on."""


class OnlyTheSaving(pl.Callback):
    """Takes the short cut through Lightning's idle profiler that ours takes, and does nothing else."""

    def setup(self, trainer, module, stage):
        nothing = contextlib.nullcontext()
        trainer.profiler.profile = lambda action_name: nothing


def ours(**options):
    return [TelemetryCallback(sinks=[], **options)]


def contestants():
    """By name: what it is compared with, and what gives its callbacks and the Trainer's options."""
    from pytscope.integrations.lightning import PytscopeCallback

    bare, profiled = "no callback", "a user's profiler"
    return {
        bare: (bare, lambda: ([], {})),
        "an empty callback": (bare, lambda: ([pl.Callback()], {})),
        "ThroughputMonitor": (bare, lambda: ([ThroughputMonitor(lambda batch: len(batch[0]))], {})),
        "pytscope": (bare, lambda: ([PytscopeCallback("pytscope")], {})),
        "ours": (bare, lambda: (ours(), {})),
        "the saving alone": (bare, lambda: ([OnlyTheSaving()], {})),
        profiled: (bare, lambda: ([], {"profiler": UsersProfiler()})),
        "ours, over a user's profiler": (profiled, lambda: (ours(), {"profiler": UsersProfiler()})),
    }


def quartile(rounds):
    return statistics.quantiles([block for blocks in rounds for block in blocks], n=4)[0] * 1e6


def compare(rounds, steps, long_steps):
    """The error is from drawing rounds again at random."""
    kinds, blocks, dice = contestants(), defaultdict(list), random.Random(0)
    for _ in range(rounds):
        for name in dice.sample(list(kinds), len(kinds)):
            callbacks, options = kinds[name][1]()
            blocks[name].append(fit(callbacks, steps, **options)[0])
    draws = [dice.choices(range(rounds), k=rounds) for _ in range(200)]
    print(f"no callback: {quartile(blocks['no callback']):.0f} us a step")
    for name, (base, make) in list(kinds.items())[1:]:
        added = quartile(blocks[name]) - quartile(blocks[base])
        error = statistics.stdev(
            quartile([blocks[name][i] for i in draw]) - quartile([blocks[base][i] for i in draw])
            for draw in draws
        )
        callbacks, options = make()
        steady = ours(find_causes=False) if name.startswith("ours") else callbacks
        threads = fit(steady, long_steps, **options)[1] * 1e6
        print(
            f"{name}: {added:+.1f} us on the step (error {error:.1f}), "
            f"{threads:+.1f} in threads, {added + threads:+.1f} in all"
        )
        if name == "ours":
            bursts = (fit(callbacks, long_steps)[1] * 1e6 - threads) * long_steps / 1e3
            print(f"  and {bursts:.0f} ms in bursts of sampling, in a fit of {long_steps:,} steps")


def under_traceml(rounds, steps):
    """Its patches stay for good, so the fits without it come first. Its aggregator process is not counted."""
    from traceml_ai.integrations import lightning as traceml

    base = quartile([fit([], steps)[0] for _ in range(rounds)])
    traceml.init()
    added = quartile([fit([traceml.TraceMLCallback()], steps)[0] for _ in range(rounds)]) - base
    line = f"TraceML, under its launcher: {added:+.1f} us on the step"
    Path(os.environ["TRACEML_RESULT"]).write_text(line)


def launch_traceml(folder, quick):
    result = Path(folder, "traceml.txt")
    ports = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--aggregator-port", free_port()]
    command = [
        Path(sys.executable).with_name("traceml"),
        "run",
        __file__,
        *ports,
        *["--args", "--quick"] * quick,
    ]
    environment = {**os.environ, "TRACEML_RESULT": str(result)}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    print(result.read_text() if result.exists() else f"TraceML did not run:\n{done.stdout}{done.stderr}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rounds", type=int, default=80)
    parser.add_argument("--steps", type=int, default=350, help="of each short fit")
    parser.add_argument("--traceml", action="store_true", help="also TraceML, which cannot take turns")
    args = parser.parse_args()
    quieten()
    if "TRACEML_RESULT" in os.environ:
        under_traceml(2 if args.quick else 30, 350)
    else:
        with scratch_folder() as folder:
            compare(*((2, 350, 350) if args.quick else (args.rounds, args.steps, 9000)))
            if args.traceml:
                launch_traceml(folder, args.quick)
