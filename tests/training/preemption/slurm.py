"""Submits examples/slurm.sbatch, and follows the early signal, the save, the requeue and the resume.

`make slurm` runs it inside `slurm_cluster.sh`. It is also the job's script, when given a trainer's name.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.accounting import report
from tests.support.forking import scratch_folder
from tests.support.offline import ROOT, go_offline
from tests.training.preemption import jobs, running, soak_job

STEPS = 400
SCRIPT = ["-m", "tests.training.preemption.slurm"]
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--local-addr=127.0.0.1",
    "--master-port=29400",
]
# By trainer: the number of Slurm's tasks, and the launcher's arguments.
SUBMISSIONS = {"lightning": (2, []), "loop": (1, TORCHRUN)}


def train(trainer):
    """The first attempt is slow enough to meet its time limit."""
    os.environ.setdefault("RANK", os.environ["SLURM_PROCID"])
    os.environ.setdefault("WORLD_SIZE", os.environ["SLURM_NTASKS"])

    def slowly(place, step):
        jobs.stepping(place, step)
        time.sleep(0.2)

    at = jobs.nothing if "SLURM_RESTART_COUNT" in os.environ else slowly
    soak_job.job_of(trainer)(STEPS, {**jobs.OPTIONS, "run_name": None}, at, workers="fork", persistent=True)


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def wait_for(job, text):
    deadline = time.monotonic() + 240
    while text not in (state := slurm("scontrol", "show", "job", job)):
        assert time.monotonic() < deadline and "JobState=FAILED" not in state, state + output(job)
        time.sleep(0.5)


def output(job):
    return Path(f"slurm-{job}.out").read_text()


def check(trainer):
    tasks, launcher = SUBMISSIONS[trainer]
    command = [ROOT / "examples" / "slurm.sbatch", sys.executable, *launcher, *SCRIPT, trainer]
    job = slurm("sbatch", "--parsable", f"--ntasks-per-node={tasks}", *command)
    while not Path("step-1").exists():
        wait_for(job, "JobState=RUNNING")
        time.sleep(0.5)
    # In place of waiting four hours: Slurm now finds the limit less than 120 s away.
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    wait_for(job, "JobState=PENDING")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=240")
    wait_for(job, "JobState=COMPLETED")
    figures = report(f"slurm-{job}")
    first, second = figures["attempts"]
    assert (first["status"], second["status"], figures["steps"]) == ("preempted", "completed", STEPS), output(
        job
    )
    assert 0 < first["end_step"] == second["start_step"] and not list(Path().glob("preempted-*"))
    assert "may go unsaved" not in output(job)
    assert running.outcome() == running.unbroken(soak_job.job_of(trainer), 2, STEPS)
    print(f"{trainer}: saved at step {first['end_step']}, requeued, and ended with an unbroken run's weights")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1])
    else:
        go_offline()
        os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
        for name in SUBMISSIONS:
            with scratch_folder():
                check(name)
