import threading
import time

import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.probes import device_clocks
from telemetry_callbacks._platform.probes.device_clocks import JaxClock
from tests.support.processes import run_python


class Gate:
    """An array that is ready when told."""

    def __init__(self):
        self.opened = threading.Event()

    def block_until_ready(self):
        self.opened.wait(30)


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "telemetry-jax-clock"]


def test_jax_markers_are_reached_in_order():
    jax = pytest.importorskip("jax")
    before, device, gate = watchers(), JaxClock(Guard()), Gate()
    assert (device.mark(), watchers()) == (None, before)
    deleted = jax.numpy.ones(3)
    deleted.delete()
    first = device.watch({"gone": deleted, "loss": gate, "number": 1.0})
    second = device.watch([jax.numpy.ones(3), None])
    time.sleep(0.05)
    assert (first.reached_ns(), second.reached_ns(), device.mark()) == (None, None, second)
    opened_ns = time.perf_counter_ns()
    gate.opened.set()
    device.synchronize()
    assert opened_ns <= first.reached_ns() <= second.reached_ns()
    assert device.mark() is None
    device.close()
    assert watchers() == before


def test_closing_does_not_wait_long_for_a_hung_device(monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setattr(device_clocks, "_JAX_CLOSE_SECONDS", 0.05)
    device, gate = JaxClock(Guard()), Gate()
    marker = device.watch(gate)
    device.close()
    assert marker.reached_ns() is None
    gate.opened.set()
    marker.wait()


def test_on_jax_a_barrier_waits_for_the_device_and_exit_is_clean():
    pytest.importorskip("jax")
    code = """
import sys, jax
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.probes.device_clocks import JaxClock
from telemetry_callbacks._platform.timers import Timers
work = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: y @ y, x))
x = jax.numpy.eye(512)
with Timers()("x", barrier=True):
    y = work(x)
assert y.is_ready()
device = JaxClock(Guard())
for _ in range(3):
    device.watch(work(x))
sys.exit(7)
"""
    assert "terminate" not in run_python("-c", code, expect=7).stderr
