"""What the library adds to a step on a GPU, where launches bound it and where the device does."""

import argparse
import statistics
import sys
import time

import lightning.pytorch as pl
import torch

from benchmarks._fits import quieten, scratch_folder
from benchmarks._pairs import slowdown
from benchmarks._step_models import by_hand, perceptron
from telemetry_callbacks import Telemetry
from telemetry_callbacks.lightning import TelemetryCallback

OPTIONS = {"sinks": [], "print_summary": False, "html_report": False}
MODELS = {
    "one tiny layer": lambda: perceptron(4, 1, 4),
    "a transformer, bound by launches": lambda: by_hand(64, 12, 8, 32),
    "a transformer, bound by the device": lambda: by_hand(1024, 4, 32, 512),
}
WARM_UP_STEPS = 2


class TimedBatches:
    """Gives one batch for so many seconds, and then knows a step's time by a stopwatch."""

    def __init__(self, batch, seconds):
        self._batch, self._seconds, self.step_seconds = batch, seconds, None

    def __iter__(self):
        yield from [self._batch] * WARM_UP_STEPS
        torch.cuda.synchronize()
        began, steps = time.perf_counter(), 0
        while time.perf_counter() < began + self._seconds:
            steps += 1
            yield self._batch
        torch.cuda.synchronize()
        self.step_seconds = (time.perf_counter() - began) / steps


def plain_loop(model, batches, is_watched):
    optimizer = model.optimizer()
    with Telemetry(**OPTIONS, enabled=is_watched) as telemetry:
        for step, batch in enumerate(telemetry.track(batches)):
            with telemetry.step(step):
                optimizer.zero_grad()
                loss = model(batch)
                loss.backward()
                optimizer.step()
                telemetry.record({"loss": loss})


class Module(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        return self.model(batch)

    def configure_optimizers(self):
        return self.model.optimizer()


def lightning(model, batches, is_watched):
    pl.Trainer(
        callbacks=[TelemetryCallback(**OPTIONS)] * is_watched,
        max_epochs=1,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(model), batches)


def compare(train, name, rounds, seconds):
    model, batch = MODELS[name]()
    times = {False: [], True: []}
    for turn in range(rounds):
        for is_watched in (False, True) if turn % 2 else (True, False):
            with scratch_folder():
                train(model.cuda(), batches := TimedBatches(batch.cuda(), seconds), is_watched)
            times[is_watched].append(batches.step_seconds)
    bare, watched = statistics.median(times[False]), statistics.median(times[True])
    print(
        f"{train.__name__:10} {name:34} {bare * 1e3:6.2f} ms, {(watched - bare) * 1e6:+5.0f} µs, "
        f"{slowdown(times[True], times[False])}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of each fit")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print("This needs a CUDA device.")
        sys.exit()
    quieten()
    torch.set_float32_matmul_precision("high")
    for train in (plain_loop, lightning):
        for name in MODELS:
            compare(train, name, *((2, 0.2) if args.quick else (args.rounds, args.seconds)))
