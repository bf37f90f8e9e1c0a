"""What bursts cost a job that waits for input, and what timing a callback's hooks costs a healthy one."""

import argparse
import statistics
import threading
import time

import torch

from benchmarks._fits import quieten, scratch_folder
from benchmarks._pairs import slowdown
from telemetry_callbacks import Telemetry
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._core.patches import Patches
from telemetry_callbacks._session.causes import search
from telemetry_callbacks._session.causes.burst import CauseBurst
from telemetry_callbacks._session.causes.scheduler import BurstScheduler
from telemetry_callbacks._session.causes.stacks import Stacks
from telemetry_callbacks._session.recording.timeline import Timeline
from telemetry_callbacks._training.hooks import Hooks

OPTIONS = {"sinks": [], "print_summary": False, "html_report": False}
MATRIX = torch.ones(200, 200)


def nested(depth):
    """A stack as deep as a framework's, with Python and then torch at work."""
    if depth:
        return nested(depth - 1)
    total = 0
    for number in range(40_000):
        total += number
    for _ in range(8):
        MATRIX @ MATRIX
    return total


def seconds_a_step(steps):
    began = time.perf_counter()
    for _ in range(steps):
        nested(40)
    return (time.perf_counter() - began) / steps


def while_sampling(rounds):
    """Short turns with and without a burst, since the machine's own speed drifts by more than that costs."""
    sampled, plain = [], []
    for _ in range(rounds):
        plain.append(seconds_a_step(30))
        timeline = Timeline(time.perf_counter_ns)
        scheduler = BurstScheduler(timeline, True, Guard())
        scheduler.start(CauseBurst(timeline, Stacks(), search._BURST_SECONDS, True, Guard()))
        sampled.append(seconds_a_step(30))
        scheduler.close()
    print(f"A step during a burst: {slowdown(sampled, plain)}")
    return statistics.mean(sampled) / statistics.mean(plain) - 1


def share_in_bursts(seconds):
    def batches():
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            yield [nested(40)]

    seen = []
    with scratch_folder(), Telemetry(**OPTIONS) as telemetry:
        for step, _ in enumerate(telemetry.track(batches())):
            with telemetry.step(step):
                nested(40)
            seen.append(any(thread.name == "telemetry-burst" for thread in threading.enumerate()))
    return statistics.mean(seen)


def one_hook():
    class Quick:
        def on_batch_end(self):
            pass

    hook = Hooks(Timeline(time.perf_counter_ns), Patches(), Guard()).find(Quick(), "on_batch_end", "Callback")
    began = time.perf_counter()
    for _ in range(100_000):
        hook.start()
        hook.stop()
    print(f"Timing one call of another callback's hook: {(time.perf_counter() - began) * 10:.2f} µs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    rounds, seconds = (5, 3) if parser.parse_args().quick else (200, 60)
    quieten()
    one_hook()
    cost, share = while_sampling(rounds), share_in_bursts(seconds)
    print(
        f"A sick job of {seconds} s spent {share:.0%} of its steps in bursts, which makes {cost * share:+.2%}"
    )
