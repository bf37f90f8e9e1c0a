"""Starts jobs in forks of a process that has the imports, and reads back what they left."""

import faulthandler
import os
import signal
import time
from pathlib import Path

from tests.support.forking import exit_code, fork, scratch_folder
from tests.support.processes import free_port
from tests.training.preemption import jobs


def start(job, ranks, *args, **options):
    """Gives the pids. Each rank leads a process group, as under torchrun."""
    port = free_port()

    def run(number):
        os.setsid()
        log = os.open(f"log-{number}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.register(signal.SIGQUIT, log, chain=True)
        if ranks > 1:
            place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": ranks, "MASTER_PORT": port}
            place |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": ranks}
            os.environ.update({name: str(value) for name, value in place.items()})
        job(*args, **options)

    for path in Path().glob("step-*"):
        path.unlink()
    return [fork(run, number) for number in range(ranks)]


def steps_begun(ranks):
    """By rank; None before its first."""
    paths = [Path(f"step-{number}") for number in range(ranks)]
    return [int(path.read_text()) + 1 if path.exists() else None for path in paths]


def await_step(pids, least=0, ranks=None):
    wait_for(pids[0], lambda: all(step and step > least for step in steps_begun(ranks or len(pids))))


def wait_for(pid, condition):
    """Fails if the process ends first."""
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, logs()
        assert not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT), logs()
        time.sleep(0.005)


def exit_codes(pids):
    return [exit_code(pid, 120) for pid in pids]


def ends(pids, *codes):
    assert (found := exit_codes(pids)) == list(codes), f"{found}\n{logs()}"


def logs():
    return "\n".join(path.read_text()[-6000:] for path in sorted(Path().glob("log-*")))


def saved():
    return sorted(path.name for path in jobs.FOLDER.glob("*"))


def outcome():
    """The final weights, and what the attempts did between them."""
    return Path("weights").read_text(), Path("events").read_text().splitlines() if Path(
        "events"
    ).exists() else []


def unbroken(job, ranks, steps, **arguments):
    """The outcome of the same job with no telemetry and no notice."""
    with scratch_folder():
        ends(start(job, ranks, steps, {"enabled": False}, jobs.nothing, **arguments), *[0] * ranks)
        return outcome()
