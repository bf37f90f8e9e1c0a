"""Hand-written loops on the scripted clock."""

import json

import pytest

from telemetry_callbacks import Telemetry
from telemetry_callbacks._session.process import Process
from tests.support.accounting import journals, quiet


class Crash(Exception):
    pass


def new_process(clock, age=0.0):
    """The next attempt counts `age` seconds of start-up, as a process's first fit does."""
    clock.sleep(age)
    clock.age, Process.fits = age, 0


def batches(clock, count, seconds=0.0, size=4):
    for _ in range(count):
        clock.sleep(seconds)
        yield [0.0] * size


def train(clock, steps, start=0, fetch=0.0, error=None, **options):
    """One attempt. `steps` lists each step's length."""
    telemetry = Telemetry(**quiet(**options))
    try:
        with telemetry:
            for index, _ in enumerate(telemetry.track(batches(clock, len(steps), fetch))):
                with telemetry.step(start + index):
                    clock.sleep(steps[index])
            if error is not None:
                raise error
    except (Crash, KeyboardInterrupt):
        if error is None:
            pytest.fail("the loop raised")
    return telemetry


def make_killed(name="run"):
    """Turn the latest attempt's end into its last heartbeat, and its process into one that is gone."""
    path = journals(name)[-1]
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    lines[0]["process"] += "0"
    lines = [line | {"type": "beat"} if line["type"] == "end" else line for line in lines]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
