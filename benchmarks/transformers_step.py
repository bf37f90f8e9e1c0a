"""What a callback adds to a near-empty step of Hugging Face's Trainer: the 25th percentile of 50-step blocks.

The batch has `input_ids` and an `attention_mask`, so ours counts tokens as it does for a language model.
"""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import torch
import transformers

from telemetry_callbacks.transformers import TelemetryCallback
from tests.support.processes import free_port

step_clock = time.perf_counter
BLOCK, WARM_BLOCKS = 50, 1
BATCH = {
    "input_ids": torch.ones(2, 4, dtype=torch.long),
    "attention_mask": torch.ones(2, 4, dtype=torch.long),
}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, attention_mask):
        return {"loss": self.weight * 2}


def fit(callbacks, steps):
    """Gives each block's seconds a step, and other threads' CPU seconds a step."""
    stamps = []

    def collate(indices):
        if indices[0] % BLOCK == 0:
            stamps.append((step_clock(), time.process_time() - time.thread_time()))
        return BATCH

    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        optim="sgd",
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    with contextlib.redirect_stdout(io.StringIO()):
        transformers.Trainer(Model(), arguments, collate, range(steps + 1), callbacks=callbacks).train()
    del stamps[:WARM_BLOCKS]
    blocks = [(after[0] - before[0]) / BLOCK for before, after in pairwise(stamps)]
    return blocks, (stamps[-1][1] - stamps[0][1]) / (len(blocks) * BLOCK)


def quartile(blocks):
    return statistics.quantiles(blocks, n=4)[0] * 1e6


def compare(rounds, steps, long_steps):
    """Short fits take turns. A long fit gives the threads' time, and another that of bursts of sampling."""
    from pytscope.integrations.huggingface import PytscopeCallback

    makers = {
        "no callback": list,
        "an empty callback": lambda: [transformers.TrainerCallback()],
        "pytscope": lambda: [PytscopeCallback("pytscope")],
        "ours": lambda **options: [TelemetryCallback(sinks=[], html_report=False, **options)],
    }
    blocks = defaultdict(list)
    for _ in range(rounds):
        for name, make in makers.items():
            blocks[name] += fit(make(), steps)[0]
    base = quartile(blocks.pop("no callback"))
    print(f"no callback: {base:.0f} us a step")
    for name, times in blocks.items():
        steady = makers[name](find_causes=False) if name == "ours" else makers[name]()
        added, threads = quartile(times) - base, fit(steady, long_steps)[1] * 1e6
        print(
            f"{name}: {added:+.1f} us on the step, {threads:+.1f} in threads, {added + threads:+.1f} in all"
        )
        if name == "ours":
            bursts = (fit(makers[name](), long_steps)[1] * 1e6 - threads) * long_steps / 1e3
            print(f"  and {bursts:.0f} ms in bursts of sampling, in a fit of {long_steps:,} steps")


def time_alone(rounds, steps):
    """TraceML's launcher adds its callback to every Trainer. Its aggregator process is not counted."""
    step = quartile([block for _ in range(rounds) for block in fit([], steps)[0]])
    Path(os.environ["STEP_RESULT"]).write_text(str(step))


def compare_with_traceml(quick):
    """Its patches stay for good, so processes with and without it take turns."""
    result, times = Path("step.txt").absolute(), defaultdict(list)
    for _ in range(1 if quick else 3):
        ports = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--aggregator-port", free_port()]
        traceml = [Path(sys.executable).with_name("traceml"), "run", __file__, *ports, *["--args"] * quick]
        for name, command in (("bare", [sys.executable, __file__]), ("TraceML", traceml)):
            path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
            environment = {**os.environ, "STEP_RESULT": str(result), "PYTHONPATH": path}
            result.unlink(missing_ok=True)
            command = list(map(str, [*command, *["--quick"] * quick]))
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if not result.exists():
                sys.exit(f"{name} did not run:\n{done.stdout}{done.stderr}")
            times[name].append(float(result.read_text()))
    print(f"TraceML, under its launcher: {min(times['TraceML']) - min(times['bare']):+.1f} us on the step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--traceml", action="store_true", help="also TraceML, which cannot take turns")
    args = parser.parse_args()
    quick = args.quick
    torch.set_num_threads(1)
    if "STEP_RESULT" in os.environ:
        time_alone(2 if quick else 10, 350)
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            compare(*((2, 350, 350) if quick else (40, 350, 9000)))
            if args.traceml:
                compare_with_traceml(quick)
