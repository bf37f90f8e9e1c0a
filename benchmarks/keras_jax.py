"""Keras on JAX with a slow loader that overlaps compute: the callback's cost, as a ratio of step times.

Fits with and without it take turns. A third kind, whose only callback overrides the batch-end hook, shows
what losing asynchronous dispatch would cost.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

from benchmarks._pairs import slowdown
from telemetry_callbacks.keras import TelemetryCallback

WIDTH, ROWS, WARM_UP, BLOCK = 700, 512, 10, 50
BATCH = (np.ones((ROWS, WIDTH), "float32"),) * 2


class Synchronous(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        pass


def step_seconds(model, callbacks, steps: int, fetch_seconds: float) -> list[float]:
    """The mean step of each block, from the loader's own stamps, so that starting and closing stay out."""
    stamps = []

    def batches():
        for _ in range(WARM_UP + steps + 1):
            stamps.append(time.perf_counter())
            time.sleep(fetch_seconds)
            yield BATCH

    model.fit(batches(), callbacks=callbacks, verbose=0, shuffle=False)
    block = min(BLOCK, steps)
    return [(stamps[at + block] - stamps[at]) / block for at in range(WARM_UP, WARM_UP + steps, block)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    rounds, steps = (1, 10) if args.quick else (args.rounds, 50)
    model = keras.Sequential([keras.Input((WIDTH,)), *(keras.layers.Dense(WIDTH) for _ in range(3))])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    compute = min(step_seconds(model, [Synchronous()], steps, 0))
    # Just above the compute, so that the loader sets the pace and any time on the training thread shows.
    fetch = 1.2 * compute
    with tempfile.TemporaryDirectory() as folder:
        options = {"log_dir": folder, "sinks": [], "print_summary": False, "html_report": False}
        kinds = {
            "none": list,
            "ours": lambda: [TelemetryCallback(**options)],
            # Each of these short fits holds the first burst of sampling, which a long job has once.
            "steady": lambda: [TelemetryCallback(find_causes=False, **options)],
        }
        times = {name: [] for name in kinds}
        for turn in range(rounds):
            for name in reversed(kinds) if turn % 2 else kinds:
                times[name].append(statistics.mean(step_seconds(model, kinds[name](), steps, fetch)))
    base = statistics.mean(times["none"])
    synchronous = statistics.mean(step_seconds(model, [Synchronous()], steps, fetch))
    print(f"compute {compute * 1e3:.1f} ms, fetch {fetch * 1e3:.1f} ms; a step alone {base * 1e3:.2f} ms")
    print(f"TelemetryCallback: {slowdown(times['ours'], times['none'])}")
    print(f"The same between bursts of sampling: {slowdown(times['steady'], times['none'])}")
    print(f"A batch-end hook: {synchronous / base - 1:+.0%}")


if __name__ == "__main__":
    main()
