"""Hand-written loops on gloo, one process a rank. The arguments name the jobs to run, in order."""

import itertools
import json
import os
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from telemetry_callbacks import Telemetry
from telemetry_callbacks._core import clock
from telemetry_callbacks.sinks import Sink
from tests.session.distributed import stopwatch

RANK = int(os.environ["RANK"])
seen = {}


class Keeping(Sink):
    def __init__(self, name):
        self.records = seen.setdefault(name, [])

    def write(self, records):
        self.records += [
            {"kind": record.kind, "step": record.step, **record.labels, **record.values}
            for record in records
            if record.kind in ("event", "system")
        ]


def telemetry(name, **options):
    quiet = {"sinks": [Keeping(name)], "print_summary": False, "html_report": False, "log_every_n_steps": 10}
    return Telemetry(run_name=name, **quiet | options)


def reduce():
    dist.all_reduce(torch.ones(1))


def train(job, steps=20, fetch=None, work=None, collective=reduce):
    """`fetch` and `work` give a step's seconds on top."""

    def batches():
        for step in range(steps):
            stopwatch.sleep(fetch(step) if fetch else 0, step, "data")
            yield step

    with job:
        for step in job.track(batches()):
            with job.step(step):
                stopwatch.sleep(0.04 + (work(step) if work else 0), step)
                collective()
    stopwatch.save(Path(job.run_dir).name)
    return job


def slow(*ranks, seconds=0.03, at=None):
    return lambda step: seconds if RANK in ranks and at in (None, step) else 0


def untimed_reduce():
    """As on JAX, where no wait can be seen."""
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()


def four_ranks():
    train(telemetry("healthy"))
    train(telemetry("loader"), 30, fetch=slow(2))
    train(telemetry("two-slow"), fetch=slow(1), work=slow(3))
    train(telemetry("one-off"), 10, work=slow(3, seconds=1.5, at=6))
    train(telemetry("untimed"), fetch=slow(2), collective=untimed_reduce)


def user_barrier():
    job, steps = telemetry("user-barrier"), itertools.count()

    def collective():
        with job.timers("x", barrier=True):
            stopwatch.sleep(slow(1)(0), next(steps))
        untimed_reduce()

    train(job, collective=collective)


class Layers(torch.nn.Sequential):
    def forward(self, inputs):
        # Inside DDP, Dynamo compiles only code that is not torch's own.
        return super().forward(inputs)


def ddp():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    for name, enabled, steps in (("ddp", True, 20), ("compiled-off", False, 4), ("compiled", True, 4)):
        torch.manual_seed(0)
        torch.compiler.reset()
        graphs.clear()
        layers = Layers(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
        model = DistributedDataParallel(layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if name != "ddp":
            model = torch.compile(model, backend=backend)
        with telemetry(name, enabled=enabled) as job:
            for step in range(steps):
                with job.step(step):
                    loss = model(torch.randn(8, 4) + RANK).square().mean()
                    stopwatch.sleep(0.04 + slow(1)(step), step)
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
        stopwatch.save(name)
        hooks = sum(len(parameter._backward_hooks or ()) for parameter in layers.parameters())
        seen[name] = [[parameter.tolist() for parameter in layers.parameters()], len(graphs), hooks]


def wrong_clock():
    class Wrong(clock.Clock):
        offset = 10.0

        def wall(self):
            return super().wall() + self.offset

    def jump_back(step):
        Wrong.offset = 10.0 if step < 5 else -10.0
        return 0

    right = clock.current
    clock.current = Wrong() if RANK == 1 else right
    dist.barrier()
    began = time.monotonic()
    train(telemetry("wrong-clock"), 10, work=jump_back)
    seen["wrong-clock-seconds"] = time.monotonic() - began
    clock.current = right


def late_start():
    dist.barrier()
    stopwatch.sleep(2 if RANK == 0 else 0, 0)
    stopwatch.save("before-late-start")
    train(telemetry("late-start"), 5)


def blocked_sink():
    class Blocked(Sink):
        def open(self, run):
            threading.Event().wait()

        def write(self, records):
            pass

    train(telemetry("blocked-sink", sinks=[Blocked()], close_timeout_seconds=2), 12)


def hang_options(name):
    return {"hang_timeout_seconds": 1.5, "on_hang": seen.setdefault(f"{name}-calls", []).append}


def stuck_in_loader(step):
    time.sleep(slow(2, seconds=3.5, at=3)(step))
    return 0


def hangs():
    dist.barrier()
    train(telemetry("hang", **hang_options("hang")), 6, fetch=stuck_in_loader)
    # With no collective, the others run on.
    options = hang_options("lone-hang")
    train(
        telemetry("lone-hang", **options), 5 if RANK == 2 else 150, stuck_in_loader, collective=lambda: None
    )


def freeze(victim, name):
    """Until the test thaws it."""

    def work(step):
        if (RANK, step) == (victim, 12):
            os.kill(os.getpid(), signal.SIGSTOP)
        return 0

    dist.barrier()
    train(telemetry(name, **hang_options(name) | {"on_hang": Path(f"{name}-{RANK}").write_text}), work=work)


def frozen_peer():
    freeze(1, "frozen-peer")


def frozen_zero():
    freeze(0, "frozen-zero")


def lose(victim, how, collective=reduce):
    """A rank is lost for good. The others end with their own exit codes."""

    def work(step):
        if step == 16 and how == signal.SIGKILL:
            time.sleep(1.2)  # for the journals
        if (RANK, step) == (victim, 16):
            os.kill(os.getpid(), how)
        return 0

    job = telemetry("lost", log_every_n_steps=50, close_timeout_seconds=3, barrier_timeout_seconds=1)
    try:
        train(job, fetch=slow(1), work=work, collective=collective)
    except RuntimeError:
        sys.exit(7)
    with job.timers("after", barrier=True):
        pass


def killed_peer():
    lose(1, signal.SIGKILL)


def killed_zero():
    lose(0, signal.SIGKILL)


def zero_frozen_for_good():
    lose(0, signal.SIGSTOP, lambda: None)


def peer_frozen_for_good():
    lose(1, signal.SIGSTOP, lambda: None)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    socket.gethostname = lambda: f"node{RANK // 2}"
    os.environ["LOCAL_RANK"] = str(RANK % 2)
    dist.barrier()
    for job_name in sys.argv[1:]:
        globals()[job_name]()
    Path(f"seen-{RANK}.json").write_text(json.dumps(seen))
