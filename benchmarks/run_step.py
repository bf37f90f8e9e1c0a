"""What `run` adds to a near-empty step of a plain torch loop, beside the Lightning callback, and to a start.

Steps are timed as in `lightning_step`: short fits take turns, and a long one gives the threads' time.
"""

import argparse
import contextlib
import io
import os
import random
import re
import subprocess
import sys
import time
from collections import defaultdict
from itertools import pairwise

import torch

from benchmarks import _fits
from benchmarks._fits import BATCH, BLOCK, Model, fit, quieten, scratch_folder
from benchmarks.lightning_step import ours, quartile
from telemetry_callbacks._cli.run import startup
from telemetry_callbacks._cli.run.attach import Attachments

# Apart from the import of torch, in whose seconds it would be lost.
TIME_ATTACHING = """
import time, torch, _telemetry_autostart
began = time.thread_time()
_telemetry_autostart._watch.attach("torch", torch)
print(time.thread_time() - began)
"""


def plain_loop(steps):
    """Gives each block's seconds a step, and other threads' CPU seconds a step."""
    stamps = []

    def collate(indices):
        if indices[0] % (2 * BLOCK) == 0:
            stamps.append((_fits.step_clock(), time.process_time() - time.thread_time()))
        return BATCH

    model = Model()
    optimizer = model.configure_optimizers()
    for batch in torch.utils.data.DataLoader(range(2 * steps + 2), 2, collate_fn=collate):
        optimizer.zero_grad()
        model.training_step(batch, 0).backward()
        optimizer.step()
    del stamps[0]
    blocks = [(after[0] - before[0]) / BLOCK for before, after in pairwise(stamps)]
    return blocks, (stamps[-1][1] - stamps[0][1]) / (len(blocks) * BLOCK)


def plain_loop_under_run(steps):
    attachments = Attachments()
    with attachments.patches, contextlib.redirect_stderr(io.StringIO()):
        for name in ("torch", "telemetry_callbacks._training.telemetry"):
            attachments.attach_to(name, sys.modules[name])
        times = plain_loop(steps)
        attachments.taps.stop()
    return times


def compare_steps(rounds, long_steps):
    pairs = {
        "run, on a plain loop": (plain_loop, plain_loop_under_run),
        "the callback, on Lightning": (lambda steps: fit([], steps), lambda steps: fit(ours(), steps)),
    }
    jobs, blocks = [job for pair in pairs.values() for job in pair], defaultdict(list)
    for _ in range(rounds):
        for job in random.sample(jobs, len(jobs)):
            blocks[job].append(job(350)[0])
    for name, (bare, measured) in pairs.items():
        base, threads = quartile(blocks[bare]), measured(long_steps)[1] * 1e6
        added = quartile(blocks[measured]) - base
        print(f"{name}: {added:+.1f} us on a step of {base:.0f}, {threads:+.1f} in threads")


def compare_starts():
    """A whole start varies by more than we add, so our imports are timed by themselves."""
    folder = os.path.dirname(startup.__file__)
    variables = {**os.environ, "TELEMETRY_AUTO": "1", "PYTHONPATH": folder}
    command = [sys.executable, "-X", "importtime", "-c", "pass"]
    logs = [subprocess.run(command, env=variables, capture_output=True, text=True).stderr for _ in range(9)]
    ours = r"(\d+) \| +(?:sitecustomize|_telemetry_switch)$"
    starting = min(sum(map(int, re.findall(ours, log, re.MULTILINE))) for log in logs)
    print(f"a Python that imports no framework: {starting / 1e3:+.1f} ms")
    attaching = subprocess.check_output([sys.executable, "-c", TIME_ATTACHING], cwd=folder)
    print(f"one that imports torch and never trains: {float(attaching) * 1e3:+.1f} ms more")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--cpu-time", action="store_true", help="of the training thread, for a busy machine")
    args = parser.parse_args()
    if args.cpu_time:
        _fits.step_clock = time.thread_time
    quieten()
    os.environ["TELEMETRY_SET_SINKS"] = "none"
    with scratch_folder():
        compare_steps(*((2, 350) if args.quick else (args.rounds, 9000)))
    compare_starts()
