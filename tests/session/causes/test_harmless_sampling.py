"""A job that relies on reference counts runs as it would alone, whoever reads its threads' stacks."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._session.causes import frames, loader_workers
from telemetry_callbacks._session.causes.burst import CauseBurst
from telemetry_callbacks._session.causes.scheduler import BurstScheduler
from telemetry_callbacks._session.causes.stacks import Stacks
from telemetry_callbacks._session.hangs import _stacks
from telemetry_callbacks._session.recording.timeline import Timeline
from telemetry_callbacks._training.calls import FitCall
from tests.support.processes import run_python


class Counted:
    """Notes each instance that is alive, and a job asserts that none outlives its function."""

    def __init__(self, alive):
        self.alive = alive
        alive.append(None)

    def __del__(self):
        self.alive.pop()


def use_and_drop(alive, path, depth=3):
    mine = Counted(alive)  # noqa: F841
    if depth:
        return use_and_drop(alive, path, depth - 1)
    return json.dump(list(range(30)), open(path, "w"))


def late_deaths(until, path="written.json"):
    """Runs the job, and gives how often a local was still alive, or a file not yet flushed."""
    alive, late = [], 0
    while not until():
        use_and_drop(alive, path)
        late += bool(alive) or not os.path.getsize(path)
    return late


@pytest.fixture(autouse=True)
def dropped_files_are_no_fault(recwarn):
    """`recwarn` would keep each dropped file alive in its ResourceWarning."""
    import warnings

    warnings.simplefilter("ignore", ResourceWarning)


def test_no_local_outlives_its_function_through_1000_bursts(monkeypatch):
    monkeypatch.setattr("telemetry_callbacks._session.causes.scheduler.ALLOWANCE_NS", float("inf"))
    timeline, guard = Timeline(time.perf_counter_ns), Guard()
    scheduler, bursts, late_elsewhere = BurstScheduler(timeline, True, guard), [], []

    def sample():
        for _ in range(1000):
            bursts.append(CauseBurst(timeline, Stacks(), 0.002, True, guard))
            scheduler.start(bursts[-1])
            while bursts[-1].ended_ns is None:
                time.sleep(0.001)

    driver = threading.Thread(target=sample)
    producer = threading.Thread(
        target=lambda: late_elsewhere.append(late_deaths(lambda: not driver.is_alive(), "other.json"))
    )
    interval = sys.getswitchinterval()
    sys.setswitchinterval(0.0002)  # so that the driver gets its turns quickly
    try:
        driver.start()
        producer.start()
        late = late_deaths(lambda: not driver.is_alive())
        producer.join()
    finally:
        scheduler.close()
        sys.setswitchinterval(interval)
    assert (late, late_elsewhere, len(bursts)) == (0, [0], 1000)
    assert sum(span.what.line.name == "use_and_drop" for span in timeline.spans if span.what.line) > 300
    assert gc.isenabled()


@pytest.mark.parametrize("reader", ["the hang report", "the watch on a fit's call"])
def test_nor_while_stacks_are_read_for_another_reason(reader):
    read = _stacks if reader == "the hang report" else FitCall(sys._getframe()).find_abandonment
    thread = threading.Thread(target=lambda: [read() for _ in range(1000)])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        thread.start()
        assert late_deaths(lambda: not thread.is_alive()) == 0
    finally:
        sys.setswitchinterval(interval)


def test_no_python_code_runs_while_a_frame_is_held():
    """An audit hook or a finalizer would let the job run. In a child, as an audit hook stays for good."""
    script = """
import gc, sys, threading
from telemetry_callbacks._session.causes import frames

class Cycle:
    def __init__(self):
        self.me = self
    def __del__(self):
        seen.append("finalizer" if reading.threads and not reading.stacks[me] else "harmless")

seen, me = [], threading.get_ident()
sys.addaudithook(lambda event, arguments: seen.append(event))
gc.set_threshold(1)
for _ in range(200):
    reading = frames.StackReading([me])
    Cycle()
    frames.run_at_once(reading.action)
    assert reading.stacks[me][0][0].co_name == "run_at_once"
print(sorted(set(seen) - {"harmless"}))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "['sys._current_frames']"


def test_a_disabled_collector_stays_disabled():
    gc.disable()
    try:
        assert frames.all_stacks()[threading.get_ident()] and not gc.isenabled()
    finally:
        gc.enable()


class Writing:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        end = time.monotonic() + 0.02
        return late_deaths(lambda: time.monotonic() > end)


def test_nor_in_a_loaders_worker():
    from torch.utils.data import DataLoader

    timeline, guard = Timeline(time.perf_counter_ns), Guard()
    scheduler, burst = BurstScheduler(timeline, True, guard), CauseBurst(timeline, Stacks(), 60, True, guard)
    burst.interval = 0.0005
    scheduler.start(burst)
    try:
        assert sum(DataLoader(Writing(), None, num_workers=1)) == 0
    finally:
        scheduler.close()
    assert any(line.name == "use_and_drop" for line, _ in burst.produced)


def test_a_late_worker_writes_into_no_file_of_the_jobs():
    workers = loader_workers.LoaderWorkers(0.01, 1, lambda: True, Guard())
    order = workers._order
    assert loader_workers._send(order, b'[[["line","f","a.py",1],5]]\n') and workers.take()[0][1] == 5
    workers.close()
    with open("precious", "w") as file:
        assert order.path.endswith(f"/{file.fileno()}")
        assert not loader_workers._send(order, b"[]\n")
    assert Path("precious").read_text() == ""


def test_a_kill_in_a_burst_leaves_no_temporary_file(tmp_path):
    script = """
import os, sys, time
from telemetry_callbacks import Telemetry

def batches():
    while True:
        time.sleep(0.02)
        links = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
        if any(link.startswith(os.environ["TMPDIR"]) for link in links):
            time.sleep(0.1)
            os.kill(os.getpid(), 9)
        yield 0

with Telemetry(sinks=[]) as telemetry:
    for step, _ in zip(range(1000), telemetry.track(batches())):
        with telemetry.step(step):
            pass
"""
    (folder := tmp_path / "temporary").mkdir()
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(folder)})
    assert (done.returncode, list(folder.iterdir())) == (-signal.SIGKILL, [])


DELETES_ARRAYS = """
import time, jax
from telemetry_callbacks import Telemetry
update = jax.jit(lambda weights: ([each * 0.999 + 1 for each in weights], weights[0].sum()))
weights = [jax.numpy.ones(64) for _ in range(100)]
update(weights)
for _ in range(4):
    with Telemetry(sinks=[], html_report=False, print_summary=False) as telemetry:
        step, until = 0, time.monotonic() + 1.2
        while time.monotonic() < until:
            with telemetry.step(step):
                new, loss = jax.block_until_ready(update(weights))
                telemetry.record({"loss": loss})
                jax.tree.map(lambda each: each.delete(), [weights, loss])
            step, weights = step + 1, new
    print(telemetry.report().to_dict()["step_breakdown"]["host_seconds"])
"""


def test_a_job_that_deletes_its_jax_arrays_survives_the_survey():
    assert any(line != "None" for line in run_python("-c", DELETES_ARRAYS).stdout.split())
