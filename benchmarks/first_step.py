"""What the callback adds to the first step of a process's first Lightning fit, with default options.

Each fit is a fork of this process. As training starts, a full pass of Python's collector is made to be a
few thousand objects away, fewer in each round. The processor time is that of all threads. It bounds what
they can take from the step, and a busy machine does not spoil it.
"""

import argparse
import gc
import importlib
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import lightning.pytorch as pl

from benchmarks._fits import Model, fit, operations_for, quieten, scratch_folder
from telemetry_callbacks.lightning import TelemetryCallback

STEP_SECONDS = 0.05
OBJECTS_TO_A_PASS = 8_400


class Reading(NamedTuple):
    wall_seconds: float  # both without the step's own operations
    processor_seconds: float
    full_collections: int


class WatchedModel(Model):
    """Takes a reading as each step starts."""

    def __init__(self, operations):
        super().__init__(operations)
        self.readings = []

    def on_train_batch_start(self, batch, batch_idx):
        collections = gc.get_stats()[-1]["collections"]
        worked = sum(self.worked)
        self.readings.append(Reading(time.perf_counter() - worked, time.process_time() - worked, collections))


class NearAFullCollection(pl.Callback):
    def __init__(self, objects):
        self.objects, self.kept = objects, []

    def on_train_start(self, trainer, module):
        gc.collect()
        gc.disable()
        self.kept.append([set() for _ in range(len(gc.get_objects()) // 2)])  # enough to be worth a pass
        while gc.get_count()[2] < gc.get_threshold()[2]:
            gc.collect(1)
        gc.enable()
        self.kept.append([set() for _ in range(self.objects)])


def first_step(with_callback, operations, objects):
    model = WatchedModel(operations)
    callbacks = [NearAFullCollection(objects), *([TelemetryCallback(html_report=False)] * with_callback)]
    with scratch_folder():
        fit(callbacks, 2, model, block=1)
    return Reading(*(after - before for before, after in zip(*model.readings[:2], strict=True)))


def in_a_fork(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(first_step, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rounds", type=int, default=24)
    args = parser.parse_args()
    quieten()
    operations = operations_for(STEP_SECONDS)
    with scratch_folder():
        fit([], 2, block=1)  # so that no fork repeats what Lightning imports in a fit
    importlib.import_module("tensorboard.summary.writer.record_writer")  # or else the pass would come in this
    gc.unfreeze()  # the benchmarks hide large imports from the collector, and a user does not
    readings = {"no callback": [], "ours": []}
    for turn in range(1 if args.quick else args.rounds):
        for name, each in readings.items():
            each.append(in_a_fork(name == "ours", operations, OBJECTS_TO_A_PASS * turn // args.rounds))
    for name, each in readings.items():
        print(f"{name}: a full collection in {sum(one.full_collections > 0 for one in each)} of {len(each)}")
        for clock in ("wall_seconds", "processor_seconds"):
            base = statistics.median(getattr(reading, clock) for reading in readings["no callback"])
            added = [(getattr(reading, clock) - base) * 1e3 for reading in each]
            print(
                f"  {clock.partition('_')[0]} time: {statistics.median(added):+.0f} ms in the median, "
                f"{max(added):+.0f} ms at worst"
            )


if __name__ == "__main__":
    main()
