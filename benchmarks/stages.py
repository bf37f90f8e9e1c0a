"""What the callback adds to a predicted batch beside a training step, and a stage against a stopwatch."""

import argparse
import contextlib
import io
import json
import statistics
import time
from collections import Counter, defaultdict
from itertools import pairwise

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import BasePredictionWriter

from benchmarks._fits import BLOCK, Model, StampingLoader, fit, quieten, scratch_folder
from telemetry_callbacks.lightning import TelemetryCallback

TRAINER = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
stopwatch = Counter()


class Predicting(Model):
    def predict_step(self, batch, batch_idx):
        return self.weight * 2


def predict(callbacks, steps):
    """Gives each block's seconds a batch, as `fit` does for steps."""
    loader = StampingLoader(steps, BLOCK)
    with contextlib.redirect_stdout(io.StringIO()):
        pl.Trainer(callbacks=callbacks, **TRAINER).predict(Predicting(), loader, return_predictions=False)
    return [(after[0] - before[0]) / BLOCK for before, after in pairwise(loader.stamps[1:])]


def compare_costs(rounds, steps):
    jobs = {"predicted batch": predict, "training step": lambda *args: fit(*args)[0]}
    blocks = defaultdict(list)
    for _ in range(rounds):
        for name, job in jobs.items():
            blocks[name, "bare"] += job([], steps)
            blocks[name, "ours"] += job([TelemetryCallback(sinks=[], print_summary=False)], steps)
    quartiles = {key: statistics.quantiles(times, n=4)[0] * 1e6 for key, times in blocks.items()}
    added = {name: quartiles[name, "ours"] - quartiles[name, "bare"] for name in jobs}
    for name in jobs:
        print(f"{name}: {quartiles[name, 'bare']:.0f} us, to which the callback adds {added[name]:.1f}")
    print(f"ratio: {added['predicted batch'] / added['training step']:.2f}")


@contextlib.contextmanager
def timed(category):
    began = time.perf_counter()
    yield
    stopwatch[category] += time.perf_counter() - began


class Encoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)

    def predict_step(self, batch, batch_idx):
        with timed("productive"):
            return self.layer(batch).mean(1)


class Inputs(torch.utils.data.Dataset):
    """Makes a whole batch at once, so that the stopwatch sees all of a fetch."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        with timed("data_loading"):
            return torch.randn(32, 128, 128).sort().values


class Writer(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        with timed("writing_results"), open("predictions.jsonl", "a") as file:
            file.writelines(json.dumps(row) + "\n" for row in prediction.tolist())


def against_the_stopwatch(batches):
    telemetry = TelemetryCallback(sinks=[], print_summary=False, log_dir="alone")
    loader = torch.utils.data.DataLoader(Inputs(batches), batch_size=None)
    began = time.perf_counter()
    pl.Trainer(callbacks=[telemetry, Writer()], **TRAINER).predict(
        Encoder(), loader, return_predictions=False
    )
    wall, seconds = time.perf_counter() - began, telemetry.report().to_dict()["seconds"]
    seconds["productive"] += seconds.get("compilation", 0)  # the stopwatch does not tell warm-up apart
    for category, truth in stopwatch.items():
        error = (seconds[category] - truth) / wall
        print(
            f"{category}: {seconds[category]:.2f} s against {truth:.2f} s, off by {error:+.2%} of the stage"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    quieten()
    with scratch_folder():
        compare_costs(2 if args.quick else 20, 350)
        against_the_stopwatch(20 if args.quick else 150)
