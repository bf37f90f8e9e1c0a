"""Sends notices of preemption at seeded random moments, over launchers, receivers, workers and trainers.

Each must leave a whole checkpoint, the status `preempted` and no process. Each run must then end with the
weights of an unbroken one, having made the same validations, saves and ends of epochs. Part of `make soak`.
"""

import argparse
import collections
import contextlib
import functools
import importlib
import json
import os
import random
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.offline import go_offline

if __name__ == "__main__":
    go_offline()
    os.environ.update(OMP_NUM_THREADS="1", TF_CPP_MIN_LOG_LEVEL="2")

from tests.support.accounting import report
from tests.support.forking import scratch_folder
from tests.training.preemption import jobs, launching, running, soak_job

STEPS, NOTICES_A_RUN = 4 * jobs.EPOCH_STEPS, 4
CHECKPOINTS = {"loop": "*.pt", "lightning": "*.ckpt", "transformers": "checkpoint-*", "keras": "*.keras"}
TWO_RANKS = ("torchrun", "accelerate", "ddp", "ddp_spawn", "ddp_fork")


class Run(NamedTuple):
    trainer: str
    launcher: str
    workers: str | None
    persistent: bool = False
    early: bool = False
    is_cold: bool = False  # the launcher's ranks start Python afresh, as those of `ddp_spawn` always do

    @property
    def ranks(self):
        return 2 if self.launcher in TWO_RANKS else 1

    @property
    def arguments(self):
        given = {name: value for name in ("workers", "persistent", "early") if (value := getattr(self, name))}
        given |= {"saves": True} if self.trainer == "lightning" else {}
        return given | ({"strategy": self.launcher, "devices": 2} if self.launcher.startswith("ddp") else {})


WORKERS = {
    "none": (None,),
    "fork": ("fork",),
    "fork, persistent": ("fork", True),
    "fork, early": ("fork", True, True),
    "spawn": ("spawn",),
    "spawn, persistent": ("spawn", True),
    "spawn, early": ("spawn", True, True),
    "forkserver": ("forkserver",),
    "forkserver, persistent": ("forkserver", True),
    "forkserver, early": ("forkserver", True, True),
}
# Fifty runs. Each trainer meets each of its launchers, and each kind of worker meets several of both.
PLAN = {
    "loop": {
        "python": ["none", "fork, early", "spawn", "forkserver", "forkserver, early"],
        "torchrun": ["none", "fork", "spawn, early", "forkserver, persistent", "cold"],
        "accelerate": ["none", "fork, persistent"],
        "accelerate-alone": ["fork"],
    },
    "lightning": {
        "python": ["none", "fork", "fork, early", "spawn, persistent", "forkserver", "forkserver, early"],
        "torchrun": ["none", "fork, persistent", "fork, early"],
        "ddp": ["none", "fork", "fork, early", "spawn, early", "forkserver, persistent"],
        "ddp_spawn": ["none", "fork"],
        "ddp_fork": ["none", "fork", "fork, persistent"],
    },
    "transformers": {
        "python": ["none", "fork", "fork, early", "forkserver, persistent"],
        "torchrun": ["none", "fork, persistent"],
        "accelerate": ["none", "fork", "fork, early"],
        "accelerate-alone": ["none", "fork, persistent"],
    },
    "keras-torch": {"python": ["none", "fork", "fork"]},
    "keras-jax": {"python": ["none", "none"]},
    "keras-tensorflow": {"python": ["none", "none"]},
}


def runs_of(trainer):
    for launcher, kinds in PLAN[trainer].items():
        for kind in kinds:
            yield Run(trainer, launcher, *WORKERS.get(kind, (None,)), is_cold=kind == "cold")


def have_ended(processes, seconds=20):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_alive, processes))


def start(run, moment, measured=True):
    for path in (*Path().glob("places-*"), *Path().glob("sent"), *Path().glob("marker")):
        path.unlink()
    plan = {"trainer": run.trainer, "steps": STEPS, "arguments": run.arguments}
    Path("plan.json").write_text(json.dumps({**plan, "moment": moment, "measured": measured}))
    os.environ["TELEMETRY_PREEMPTED_FILE"] = "marker"
    return running.start(launching.launch, 1, run.launcher, run.is_cold)


def places(rank):
    path = Path(f"places-{rank}")
    return [line.split(" ", 1) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def notify(run, launcher, receiver, dice):
    """Gives the processes that the job had. Under torchrun each rank has a process group of its own."""
    family = [psutil.Process(launcher), *psutil.Process(launcher).children(recursive=True)]
    if receiver == "group":
        pids = [launcher] + [int(places(rank)[0][0]) for rank in range(run.ranks)]
        for group in dice.sample(groups := sorted(set(map(os.getpgid, pids))), len(groups)):
            os.killpg(group, signal.SIGTERM)
    else:
        os.kill(
            launcher if receiver == "launcher" else int(places(dice.randrange(run.ranks))[0][0]),
            signal.SIGTERM,
        )
    Path("sent").touch()
    return family


def preempt(run, receiver, dice):
    """One attempt with one notice. Gives where the job was."""
    moment = dice.randint(1, 24)
    [pid] = start(run, moment)
    running.wait_for(pid, lambda: len(places(0)) >= moment and all(map(places, range(run.ranks))))
    time.sleep(dice.uniform(0, 0.15))
    place = places(0)[-1][1]
    family = notify(run, pid, receiver, dice)
    [code] = running.exit_codes([pid])
    assert have_ended(family), running.logs()
    # torchrun and Accelerate turn the ranks' code into 1, unless Accelerate has had the signal itself.
    assert code in ((1, 143) if run.launcher.startswith(("torchrun", "accelerate")) else (143,)), (
        running.logs()
    )
    figures, checkpoint = report(), jobs.latest(CHECKPOINTS[run.trainer.partition("-")[0]])
    assert figures["status"] == "preempted" and Path("marker").exists(), running.logs()
    assert checkpoint and int("".join(filter(str.isdigit, checkpoint.name))) == figures["steps"], (
        running.logs()
    )
    assert not [name for name in running.saved() if name.startswith((".", "replaced"))], running.saved()
    return place


@functools.cache
def unbroken(trainer, ranks, has_workers):
    launcher = "python" if ranks == 1 else "torchrun"
    with scratch_folder():
        running.ends(start(Run(trainer, launcher, "fork" if has_workers else None), None, measured=False), 0)
        return running.outcome()


def soak(run, notices, dice, tally):
    soak_job.job_of(run.trainer)
    for module in ("torch._dynamo", "torch.distributed.run"):
        importlib.import_module(module)
    if run.trainer == "transformers":
        importlib.import_module("transformers.trainer")
        importlib.import_module("transformers.models.gpt2.modeling_gpt2")
    if run.trainer.startswith("keras"):
        importlib.import_module("tensorflow")  # which Keras imports in a fit, to look at the data
    if run.launcher.startswith("accelerate"):
        importlib.import_module("accelerate.commands.launch")
    receivers = ["group", "launcher", "rank"]
    with scratch_folder():
        for receiver in (dice.sample(receivers, 3) + dice.choices(receivers, k=notices))[:notices]:
            tally.update([f"in {preempt(run, receiver, dice)}", f"to the {receiver}"])
        running.ends(start(run, None), 0)
        figures, (weights, events) = report(), running.outcome()
    assert (figures["status"], figures["steps"], len(figures["attempts"])) == (
        "completed",
        STEPS,
        notices + 1,
    )
    assert not figures["seconds"].get("lost_progress"), (figures["seconds"], figures["attempts"])
    is_keras = run.trainer.startswith("keras")
    expected_weights, expected_events = unbroken(run.trainer, run.ranks, is_keras and bool(run.workers))
    assert weights == expected_weights
    # Keras cannot go on inside an epoch, so its validations move.
    assert is_keras or events == expected_events, (events, expected_events)


def sample(run, notices=2):
    soak(run, notices, random.Random(0), collections.Counter())


def main(trainer, seed, part, notices):
    if trainer.startswith("keras"):
        os.environ["KERAS_BACKEND"] = trainer.partition("-")[2]
    runs, tally = list(enumerate(runs_of(trainer)))[part][: 1 if notices else None], collections.Counter()
    notices, met = notices or NOTICES_A_RUN, 0
    for number, run in runs:
        print(f"{number}: {run}", flush=True)
        try:
            soak(run, notices, random.Random(f"{trainer} {seed} {number}"), tally)
            met += notices
        except (AssertionError, TimeoutError):
            traceback.print_exc()
            for child in psutil.Process().children(recursive=True):
                child.kill()
    print(f"{trainer}: {met} of {notices * len(runs)} notices were met; {dict(sorted(tally.items()))}")
    sys.exit(met < notices * len(runs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", nargs="?", choices=list(PLAN))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", default=":", help="a slice of the trainer's runs, such as 2:5")
    parser.add_argument("--notices", type=int, help="make only the first run, with this many")
    args = parser.parse_args()
    if args.trainer:
        main(
            args.trainer,
            args.seed,
            slice(*[int(n) if n else None for n in args.runs.split(":")]),
            args.notices,
        )
    else:
        for name in PLAN:  # a process can load only one backend of Keras
            subprocess.run([sys.executable, "-m", __spec__.name, name, *sys.argv[1:]], check=True)
