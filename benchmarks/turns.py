"""What callbacks add to near-empty steps, by a method that a busy machine spoils little.

Each contestant trains in a fork of its own, and they take turns on one core every 50 steps. The figure is
the median difference in the training thread's processor time between blocks of the same turn. Other threads
are not counted: `lightning_step` and `transformers_step` give theirs.
"""

import argparse
import multiprocessing
import os
import statistics
import time

from lightning.pytorch.callbacks import ThroughputMonitor
from pytscope.integrations import huggingface as pytscope_for_transformers
from pytscope.integrations import lightning as pytscope_for_lightning

from benchmarks import _fits, stages, transformers_step
from telemetry_callbacks import lightning as ours_for_lightning
from telemetry_callbacks import transformers as ours_for_transformers

FORK = multiprocessing.get_context("fork")
WARM_BLOCKS = 4
# Waiting for a turn would look like a slow loader, and start a burst of sampling.
OPTIONS = {"sinks": [], "html_report": False, "print_summary": False, "find_causes": False}

JOBS = {
    "a Lightning step": (
        _fits.fit,
        {
            "ThroughputMonitor": lambda: ThroughputMonitor(lambda batch: len(batch[0])),
            "pytscope": lambda: pytscope_for_lightning.PytscopeCallback("pytscope"),
            "ours": lambda: ours_for_lightning.TelemetryCallback(**OPTIONS),
        },
    ),
    "a predicted batch": (stages.predict, {"ours": lambda: ours_for_lightning.TelemetryCallback(**OPTIONS)}),
    "a Hugging Face step": (
        transformers_step.fit,
        {
            "pytscope": lambda: pytscope_for_transformers.PytscopeCallback("pytscope"),
            "ours": lambda: ours_for_transformers.TelemetryCallback(**OPTIONS),
        },
    ),
}


def train_in_turns(job, make_callback, blocks, pipe):
    began = time.thread_time()

    def end_turn():
        nonlocal began
        pipe.send(time.thread_time() - began)
        pipe.recv()
        began = time.thread_time()
        return time.perf_counter()

    # The jobs' loaders read this clock at the start of each block.
    _fits.step_clock = transformers_step.step_clock = end_turn
    with _fits.scratch_folder():
        job([make_callback()] if make_callback else [], blocks * _fits.BLOCK)


def microseconds_a_step(job, makers, blocks):
    """For each of `makers`, one figure for each block."""
    pipes, forks, times = {}, [], {name: [] for name in makers}
    for name, make in makers.items():
        pipes[name], theirs = FORK.Pipe()
        forks.append(FORK.Process(target=train_in_turns, args=(job, make, blocks, theirs)))
        forks[-1].start()
        theirs.close()
        pipes[name].recv()
    for _ in range(blocks):
        for name, pipe in pipes.items():
            pipe.send(None)
            times[name].append(pipe.recv() / _fits.BLOCK * 1e6)
    for pipe, fork in zip(pipes.values(), forks, strict=True):
        pipe.send(None)
        fork.join()
    return {name: each[WARM_BLOCKS:] for name, each in times.items()}


def compare(title, job, makers, rounds, blocks):
    """Forks differ by a few microseconds for good, so there are several rounds of them."""
    results = [microseconds_a_step(job, {"none": None, **makers}, blocks) for _ in range(rounds)]
    print(f"{title}: {statistics.median(step for times in results for step in times['none']):.0f} us")
    for name in makers:
        added = [
            statistics.median(own - bare for own, bare in zip(times[name], times["none"], strict=True))
            for times in results
        ]
        print(f"  {name}: {statistics.median(added):+.1f} us ({min(added):.0f} to {max(added):.0f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    rounds, blocks = (1, 6) if parser.parse_args().quick else (5, 30)
    _fits.quieten()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for title, (job, makers) in JOBS.items():
        compare(title, job, makers, rounds, blocks)


if __name__ == "__main__":
    main()
