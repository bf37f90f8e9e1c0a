"""The rank that ended an attempt is named, and not the error that it then caused on rank zero."""

import os
import socket
import subprocess
import sys
import time

import pytest

from telemetry_callbacks._journal.runs import process_identity
from telemetry_callbacks._session.peers import Hello
from telemetry_callbacks._session.roll_call import RollCall
from tests.support.accounting import journals, report
from tests.support.processes import free_port, run_python

pytestmark = pytest.mark.warm("torch", launches=True)

# The kernel frees one of the two files after it has closed the pipe, whichever way it goes through them.
SLOW_TO_DIE = """
import os, time
os.posix_fallocate(os.memfd_create("before"), 0, 64 << 20)
pipe = os.dup(1)
os.close(1)
os.open(os.devnull, os.O_WRONLY)
os.posix_fallocate(os.memfd_create("after"), 0, 64 << 20)
os.write(pipe, b".")
time.sleep(60)
"""


def torchrun(*args):
    launch = ("--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    return run_python(
        "-m", "torch.distributed.run", *launch, "-m", "tests.session.distributed.failing_fit", *args, expect=1
    )


@pytest.mark.parametrize(
    ("how", "folders", "status", "kind", "error"),
    [
        ("memory", "shared", "failed", "out_of_memory", "OutOfMemoryError"),
        ("error", "apart", "failed", "exception", "KeyError"),
        ("kill", "shared", None, "killed", None),
        ("kill", "apart", None, "killed", None),
    ],
)
def test_rank_one_fails_first(how, folders, status, kind, error):
    torchrun(how, folders)
    figures = report()
    [attempt] = figures["attempts"]
    assert attempt["cause"] == {"rank": 1, "host": socket.gethostname(), "error": error, "kind": kind}
    assert attempt["status"] in ([status] if status else ["failed", "killed"])
    assert not any("save_on_preemption" in finding["advice"] for finding in figures["findings"])
    assert "secret" not in journals()[0].read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create")
@pytest.mark.parametrize("can_hear", [True, False])
def test_a_killed_rank_is_named_while_the_kernel_still_clears_it_away(can_hear):
    roll, host = RollCall(2), socket.gethostname()
    with subprocess.Popen([sys.executable, "-c", SLOW_TO_DIE], stdout=subprocess.PIPE) as rank:
        rank.stdout.read(1)
        pids = os.getpid(), rank.pid
        hellos = {number: Hello(host, "", pid, process_identity(pid)) for number, pid in enumerate(pids)}
        rank.kill()
        rank.stdout.read()  # its peers learn of the death from a closed connection
        roll.open()
        gone = roll.conclude(hellos, (), can_hear)
    while roll.is_open:
        time.sleep(0.01)
        gone += roll.conclude(hellos, (), can_hear)
    assert [(exit.rank, exit.kind) for exit in gone] == [(1, "killed")]


def test_a_hang_in_different_collectives_names_both():
    torchrun("differ")
    [verdict] = [event["message"] for event in report()["events"] if event["name"] == "hang_ranks"]
    assert "all_reduce" in verdict and "broadcast" in verdict and "differ" in verdict
    assert report()["attempts"][0]["cause"]["kind"] == "hang"
