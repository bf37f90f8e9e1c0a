"""Records and sinks for tests of the dispatcher and the destinations."""

import time

import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks.sinks import Record, RunInfo, Sink
from telemetry_callbacks.sinks._dispatcher import Dispatcher

NOW = 1_700_000_000.0


def run_info(folder="run", attempt=1, start_step=0, name="demo", run_id="one"):
    ids = {"run_id": run_id, "attempt_id": f"{run_id}-{attempt}"}
    return RunInfo(name, str(folder), attempt, start_step, 1, start_time=NOW + attempt, host="node0", **ids)


def window(step, values=None, kind="metrics"):
    return Record(kind, step, NOW + step, {"learning/loss": float(step)} if values is None else values)


def host_sample(step, rank, values):
    return Record("system", step, NOW + step, values, {"host": f"node{rank}", "rank": str(rank)})


def summary(step, status="completed", text="goodput 75%"):
    seconds = {"productive": 6.0, "data_loading": 1.5, "custom/export": 0.5}
    report = {"status": status, "goodput": 0.75, "wall_seconds": 8.0, "seconds": seconds, "attempts": [{}]}
    return Record("summary", step, NOW + step, {"report": {**report, "throughput": None}, "text": text})


def odd_values():
    import numpy as np

    torch = pytest.importorskip("torch")

    return {
        "nan": float("nan"),
        "numpy": np.float32(1.5),
        "tensor": torch.tensor(2.5),
        "vector": torch.ones(3),
        "string": "7",
        "large": "x" * 300_000,
        "none": None,
        "huge": 1e300,
        "k" * 300_000: 1.0,
        "half \ud800 a pair": 1.0,
    }


def deliver(sinks, records, run=None):
    """Send `records` through a real dispatcher, and give it back closed."""
    dispatcher = Dispatcher(sinks, Guard())
    dispatcher.start(run or run_info())
    dispatcher.publish(records)
    dispatcher.close(60)
    return dispatcher


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


class Collecting(Sink):
    def __init__(self):
        self.records = []

    def write(self, records):
        self.records += records
