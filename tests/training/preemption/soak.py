"""Sends notices of preemption at random moments to random ranks: part of `make soak`.

No step may be lost, no job may hang, and the final weights must be an uninterrupted run's.
"""

import argparse
import importlib
import os
import random
import signal
import time
from pathlib import Path

from tests.support.offline import go_offline

go_offline()
os.environ.update(OMP_NUM_THREADS="1", TF_CPP_MIN_LOG_LEVEL="2")

from tests.support.accounting import report  # noqa: E402
from tests.support.forking import scratch_folder  # noqa: E402
from tests.training.preemption import jobs  # noqa: E402

# By name: the ranks, and the modules to import before forking.
JOBS = {
    "loop": (3, ["torch._dynamo"]),
    "lightning": (2, ["torch._dynamo", "tests.support.lightning_jobs"]),
    "transformers": (
        2,
        ["tests.support.transformers_jobs", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2"],
    ),
    "keras": (1, []),
}
_STEPS_A_NOTICE = 25


def notify(pids, dice):
    whom = dice.choice([pids, [dice.choice(pids)], [pids[-1]]])
    send = dice.choice([os.kill, os.killpg])
    for pid in whom:
        send(pid, signal.SIGTERM)


def soak(name, notices, seed):
    job, dice, (ranks, modules) = getattr(jobs, name), random.Random(seed), JOBS[name]
    steps, slowest = _STEPS_A_NOTICE * notices + 20, 0
    for module in modules:
        importlib.import_module(module)
    with scratch_folder():
        for _ in range(notices):
            # With workers, Keras changes the order of the batches, and so the weights, by itself.
            pids = jobs.start(job, ranks, steps, workers=dice.choice([0, 1]) and name != "keras")
            jobs.await_step(pids)
            time.sleep(dice.uniform(0, 0.25))
            notify(pids, dice)
            begun = max(jobs.steps_begun(ranks))
            assert jobs.exit_codes(pids) == [143] * ranks, jobs.logs()
            [stopped] = set(jobs.steps_begun(ranks))
            slowest = max(slowest, stopped - begun)
            assert (report()["status"], report()["steps"]) == ("preempted", stopped)
        assert jobs.exit_codes(jobs.start(job, ranks, steps)) == [0] * ranks, jobs.logs()
        figures, weights = report(), Path("weights-0").read_text()
    assert (figures["status"], figures["steps"], len(figures["attempts"])) == (
        "completed",
        steps,
        notices + 1,
    )
    assert not figures["seconds"].get("lost_progress")
    with scratch_folder():
        jobs.STEP_SECONDS, step_seconds = 0, jobs.STEP_SECONDS
        assert jobs.exit_codes(jobs.start(job, ranks, steps, {"enabled": False})) == [0] * ranks, jobs.logs()
        jobs.STEP_SECONDS = step_seconds
        assert Path("weights-0").read_text() == weights
    print(f"{name}: {notices} notices to {ranks} rank(s), same weights; at most {slowest} more steps begun")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--notices", type=int, default=25, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for each in args.jobs:
        soak(each, args.notices, args.seed)
