"""The CPU share of hardware sampling at the default interval, with 8 real loader workers.

Samples are taken faster than the interval and their CPU time is divided by it, so the run is short.
"""

import argparse
import time

import torch
from torch.utils.data import DataLoader, TensorDataset

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.probes.hardware import HardwareProbe

INTERVAL_SECONDS = 10
WORKERS = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--megabytes", type=int, default=500, help="size of the dataset that workers inherit")
    options = parser.parse_args()
    samples, megabytes = (5, 10) if options.quick else (120, options.megabytes)

    dataset = TensorDataset(torch.ones(megabytes * 250, 1000))
    batches = iter(DataLoader(dataset, batch_size=8, num_workers=WORKERS))
    for _ in range(2 * WORKERS):
        next(batches)

    probe = HardwareProbe(Guard(print))
    costs, trees = [], []
    for _ in range(samples + 1):
        began = time.thread_time()
        values, _ = probe.sample()
        costs.append(time.thread_time() - began)
        trees += [value for key, value in values.items() if key == "system/process_memory_bytes"]
        next(batches)
        time.sleep(0.12)
    probe.close()

    mean = sum(costs[1:]) / samples
    print(f"{WORKERS} workers, {megabytes} MB dataset, process tree of {trees[-1] / 1e6:.0f} MB")
    print(f"CPU per sample: first {costs[0]:.3f} s, mean {mean:.3f} s, max {max(costs[1:]):.3f} s")
    print(f"Samples with the tree's memory: {len(trees)} of {len(costs)}")
    print(f"Share of one core at {INTERVAL_SECONDS} s: {mean / INTERVAL_SECONDS:.3%} (target: under 0.5%)")


if __name__ == "__main__":
    main()
