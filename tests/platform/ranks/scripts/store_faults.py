"""One rank of a job that uses the mailbox and the timers while something goes wrong.

Usage: store_faults.py {torch,jax} SCENARIO. Ranks pace each other through files in the working folder.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.ranks.mailbox import Mailbox
from telemetry_callbacks._platform.ranks.stores import store_available
from telemetry_callbacks._platform.ranks.world import detect_world
from telemetry_callbacks._platform.timers import Timers
from tests.support.stores import eventually

engine, scenario = sys.argv[1:]
rank, size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
if engine == "torch":
    import torch.distributed as dist

    dist.init_process_group("gloo", rank=rank, world_size=size)
else:
    import jax

    jax.distributed.initialize(f"127.0.0.1:{os.environ['MASTER_PORT']}", size, rank)

world = detect_world()
assert (world.rank, world.size, store_available()) == (rank, size, True)
mailbox = Mailbox(world, "fit", Guard())
patient, hasty = Timers(log_option="all"), Timers(timeout_seconds=0.5)


def wait_for(name):
    eventually(Path(name).exists, 120)


def pass_barriers(timers, count=20):
    for _ in range(count):
        with timers("step", barrier=True):
            mailbox.send(bytes(1500))


def greet():
    if rank == 0:
        mailbox.announce(b"run")
        assert eventually(mailbox.received, 120) == [(1, b"hello")]
    else:
        assert eventually(mailbox.announcement, 120) == b"run"
        mailbox.send(b"hello")


def healthy():
    # Different numbers of groups, different orders of names, and a name that one rank alone has.
    timers = [Timers(log_option="all") for _ in range(rank + 1)][-1]
    for name in ("a", "b", "only one") if rank else ("b", "a"):
        timers(name).set_elapsed({"a": 1, "b": 10, "only one": 100}[name] * (rank + 1))
    with patient("slow", barrier=True):
        time.sleep(0.5 * rank)
    assert patient("slow").elapsed() > 0.25
    assert (patient("slow").barrier_wait_time() > 0.25) == (rank == 0)
    patient("alone").set_barrier_group([1] if engine == "jax" else dist.new_group([1]))
    if rank == 1:
        with patient("alone", barrier=True):
            pass
        mailbox.send(b"last")
        mailbox.close(30)
    timers.log()
    if engine == "torch":
        dist.destroy_process_group()
    mailbox.close(30)


def made_again():
    global mailbox
    pass_barriers(patient)
    mailbox.close(30)
    dist.destroy_process_group()
    Path(f"destroyed{rank}").touch()
    wait_for(f"destroyed{1 - rank}")
    dist.init_process_group("gloo", rank=rank, world_size=size)
    # This one stays open, to lose rank zero later.
    mailbox = Mailbox(world, "fit in the new group", Guard())
    greet()
    patient("again").set_elapsed(rank + 1)
    patient.log(["again"])


def late_then_killed():
    if rank == 1:
        wait_for("went on")
    with hasty("step", barrier=True):
        pass
    Path("went on").touch()
    for _ in range(5):
        with patient("step", barrier=True):
            time.sleep(0.1)
    patient("back").set_elapsed(rank + 1)
    patient.get_all_timers_string([])
    time.sleep(0.3)
    patient.get_all_timers_string([])
    time.sleep(0.3)
    patient.log(["back"], rank=0)
    if engine == "torch":
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with hasty("after", barrier=True):
            pass
        pass_barriers(patient)
        mailbox.close(1)


def zero_frozen():
    if rank == 0:
        Path("freezing").touch()
        os.kill(os.getpid(), signal.SIGSTOP)
        return
    wait_for("frozen")
    pass_barriers(hasty, 1)
    pass_barriers(patient)
    patient.log()
    mailbox.close(0.2)
    Mailbox(world, "a fit that starts during the freeze", Guard()).close(0.2)
    Path("survived").touch()
    if engine == "jax":
        wait_for("thawed")
        return

    class Finalising:
        """Holds the interpreter in its last moments, while the test lets rank zero answer."""

        def __del__(self, write=os.write, sleep=time.sleep):
            write(1, b"finalising\n")
            sleep(1)

    sys.held_to_the_end = Finalising()


def zero_gone():
    if rank == 0:
        return
    wait_for("gone")
    pass_barriers(patient)
    eventually(lambda: mailbox.broken)
    second = Mailbox(world, "second fit", Guard())
    eventually(lambda: second.broken)
    patient.log()
    assert not second._thread.join(10) and threading.active_count() <= 2


greet()
if engine == "jax":
    assert not sys.modules["jax._src.xla_bridge"].backends_are_initialized()
pass_barriers(patient, 1)
patient.get_all_timers_string()
for part in scenario.split("+"):
    globals()[part]()
sys.exit(7)
