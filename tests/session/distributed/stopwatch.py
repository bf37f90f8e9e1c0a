"""Planted sleeps as they really went, and the waits between ranks that follow from them."""

import json
import os
import time
from collections import Counter
from pathlib import Path
from statistics import mean, median_low

import pytest

_slept = Counter()  # by "step kind"


def sleep(seconds, step, kind="compute"):
    began = time.perf_counter()
    time.sleep(seconds)
    _slept[f"{step} {kind}"] += time.perf_counter() - began


def save(run):
    """Leave this rank's sleeps since the last call, under the run's name."""
    Path(f"slept-{run}-{os.environ['RANK']}.json").write_text(json.dumps(_slept))
    _slept.clear()


class Slept:
    def __init__(self, folder, run):
        self._ranks = [json.loads(path.read_text()) for path in sorted(folder.glob(f"slept-{run}-?.json"))]
        self.steps = min(1 + max(int(key.split()[0]) for key in rank) for rank in self._ranks)

    def _by_step(self, kinds=("data", "compute")):
        return [
            [sum(rank.get(f"{step} {kind}", 0) for kind in kinds) for rank in self._ranks]
            for step in range(self.steps)
        ]

    def lag(self, rank, steps=None):
        """Behind the middle rank, in all steps or the first so many."""
        return self.near(sum(max(0, times[rank] - median_low(times)) for times in self._by_step()[:steps]))

    def wait(self):
        """For the slowest rank, as a mean over the ranks."""
        return self.near(sum(max(times) - mean(times) for times in self._by_step()))

    def data(self):
        return self.near(sum(map(mean, self._by_step(["data"]))))

    def near(self, seconds):
        """Outside its sleeps, a rank on a busy machine waits some milliseconds a step for a core."""
        return pytest.approx(seconds, abs=0.05 * seconds + 0.003 * self.steps)
