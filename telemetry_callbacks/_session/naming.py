"""Decides which run an attempt belongs to, and names new runs."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import sys
import time
from dataclasses import dataclass, replace

from .._core.records import FIT, Start
from .._core.text import is_plain
from .._journal import runs, storage
from .._journal.reader import Outline
from .containers import in_kubernetes, workload_name
from .launches import launch_folder

NAME_VARIABLE = "TELEMETRY_RUN_NAME"
# Each scheduler's id for a job, which a retry keeps, then what tells apart the tasks that share that id.
_SCHEDULERS = {
    "slurm": ("SLURM_JOB_ID",),
    "jobset": ("JOBSET_NAME",),
    "pbs": ("PBS_JOBID",),
    "lsf": ("LSB_JOBID", "LSB_JOBINDEX"),
    "batch": ("AWS_BATCH_JOB_ID",),
    "sagemaker": ("TRAINING_JOB_NAME",),
    "vertex": ("CLOUD_ML_JOB_ID", "CLOUD_ML_TRIAL_ID"),
    "torchrun": ("TORCHELASTIC_RUN_ID",),  # last, since on one node it is new at each launch
}
_LAUNCH_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE")
_LAUNCH_PREFIX, _POD_PREFIX = "job-", "k8s-"
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
SAVED_WEIGHTS = "saved"  # a folder in the run's, with a file named after the key of each save
_MOST_RUNS_SEARCHED = 500


@dataclass(frozen=True)
class Identity:
    """What is known of an attempt's run. Of `name`, `family` and `fresh`, the first that is set decides."""

    name: str | None  # from the option, a checkpoint or the environment
    family: str | None  # a job that may hold several runs: "slurm-7", "slurm-7-2", ...
    fresh: str
    fingerprint: str  # equal for the attempts of one run in a family
    resuming: bool = False
    saved_step: int | None = None  # of the checkpoint, if the name comes from that alone
    weights_key: str | None = None  # of a resumed model whose checkpoint has no room for a name

    @property
    def likely_name(self) -> str:
        """The run's name as far as it can be told without a look at the log folder."""
        return self.name or self.family or self.fresh


def name_problem(name: str) -> str | None:
    parts = re.split(r"[/\\]", name)
    if not name.strip() or any(part in ("", ".", "..") for part in parts):
        return "cannot be empty or absolute, or have a part that is empty, '.' or '..'"
    if not is_plain(name) or "::" in name or re.match(r"[A-Za-z]:[/\\]", name):
        return "cannot hold a control character, '::' or a drive letter"
    if any(len(part.encode()) > 240 for part in parts):
        return "cannot be over 240 bytes long"
    return None


def usable(name: object) -> str | None:
    """Make a name from outside the options safe to use, or give None if it is no name."""
    if not isinstance(name, str) or not name.strip():
        return None
    return re.sub(r"[^A-Za-z0-9_-]+", "-", name)[:100] if name_problem(name) else name


def scheduler_job(may_use_pod: bool = False) -> str | None:
    """Give a name for the job that this process belongs to, which stays the same in its retries."""
    workload = workload_name() if may_use_pod else None
    for scheduler, variables in _SCHEDULERS.items():
        job, *tasks = (os.environ.get(variable, "") for variable in variables)
        is_drawn = scheduler == "torchrun" and _UUID.fullmatch(job)
        if job and job != "none" and not (workload and is_drawn):
            # AWS Batch adds "#" and the node's index. A task is set off by "_", as "-2" means a second fit.
            job = "_".join([job.partition("#")[0], *(task for task in tasks if task not in ("", "0"))])
            job = re.sub(r"[^A-Za-z0-9_-]+", "-", job.replace(":", "_"))
            return f"{scheduler}-{job[:100]}"
    return workload and f"{_POD_PREFIX}{workload}"


def restarter() -> str | None:
    """What has started this job again, or stands ready to."""
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        return "torchrun"
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        return "slurm"
    if os.environ.get("AWS_BATCH_JOB_ATTEMPT", "1") != "1":
        return "aws_batch"
    return "kubernetes" if in_kubernetes() else None


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:12]


def command_fingerprint(fit_number: int) -> str:
    """Give a hash of the command line, which itself may hold secrets."""
    return digest(sys.argv, fit_number)


def fresh_name(now: float, token: str) -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S', time.localtime(now))}-{token[:4]}"


def launch_name(fit_number: int, stage: str) -> str:
    """Make a name from the launcher's address, so that ranks with no store all arrive at the same one."""
    cluster = re.sub(r'"task"\s*:\s*\{[^}]*\}', "", os.environ.get("TF_CONFIG", ""))
    launch = [os.environ.get(variable) for variable in _LAUNCH_VARIABLES]
    return f"{_LAUNCH_PREFIX}{digest(launch, cluster, sys.argv[:1], fit_number, stage)}"


def identify(
    given: str | None, job_folder: str | None, fit_number: int, fresh: str, resuming: bool, may_use_pod: bool
) -> Identity:
    """Gather what names an attempt's run, from the environment and the job.

    `given` is the name from the option or a checkpoint.
    """
    name = given or usable(os.environ.get(NAME_VARIABLE))
    if job_folder is not None:
        fingerprint = digest(storage.absolute(job_folder))
        family: str | None = f"backup-{fingerprint}"
    else:
        fingerprint, family = command_fingerprint(fit_number), scheduler_job(may_use_pod)
    return Identity(name, family, fresh, fingerprint, resuming and name is None and bool(family))


def with_saving_run(identity: Identity, log_dir: str, step: int) -> Identity:
    """Name a resumed attempt after the run that saved its weights, if one in the log folder did."""
    if identity.weights_key is not None and identity.name is None:
        for name in newest_names(log_dir):
            if storage.entry(storage.join(log_dir, name, SAVED_WEIGHTS, identity.weights_key)):
                return replace(identity, name=name, saved_step=step)
    return identity


def newest_names(log_dir: str) -> list[str]:
    """List the runs to search for a save. Made-up names hold the time, so the newest come first."""
    return sorted(storage.names(log_dir), reverse=True)[:_MOST_RUNS_SEARCHED]


def as_branch(identity: Identity, log_dir: str) -> Identity | None:
    """Give the identity of a new branch, if the checkpoint's run has gone on without this job.

    That run is then still running, or has completed once more. A job that has only its weights in common
    with a run, as in fine-tuning, takes back none of that run's completed steps either.
    """
    if identity.name is None or (step := identity.saved_step) is None:
        return None
    if (last := runs.newest(runs.newest_files(storage.join(log_dir, identity.name)))) is None:
        return None
    is_rollback = (last.start_step or 0) < step and identity.weights_key is None
    has_gone_on = last.ending == "completed" and step < (last.end_step or 0) and not is_rollback
    is_alive = last.ending is None and last.start.pid != os.getpid() and runs.process_is_alive(last.start)
    if not (has_gone_on or is_alive):
        return None
    return replace(identity, name=None, family=f"{identity.name.rpartition('/')[2][:50]}-branch")


def choose_name(identity: Identity, log_dir: str, start: Start) -> str:
    """Choose the name of the attempt's run.

    It reads the log folder where the attempt belongs to a family, or has a launch's name.
    """
    if identity.name is None and identity.family is None and identity.fresh.startswith(_LAUNCH_PREFIX):
        return launch_folder(identity.fresh, log_dir, start)
    if identity.name is not None and start.stage != FIT:
        # A fit under that name, in another process, stays what the name means.
        last = runs.newest(runs.newest_files(storage.join(log_dir, identity.name)))
        return f"{identity.name}/{start.stage}" if last and last.start.stage == FIT else identity.name
    if identity.name is not None or identity.family is None:
        return identity.name or identity.fresh
    taken = storage.sizes(log_dir)
    names = (identity.family if n == 1 else f"{identity.family}-{n}" for n in itertools.count(1))
    members = [name for name in taken if re.fullmatch(rf"{re.escape(identity.family)}(-\d+)?", name)]
    files = {name: storage.journal_files(storage.join(log_dir, name)) for name in members}
    latest = {name: found for name in members if (found := runs.newest(files[name]))}
    continued = [name for name, attempt in latest.items() if _may_continue(attempt, identity, start)]
    if continued:
        return max(
            continued,
            key=lambda name: (latest[name].start.fingerprint == identity.fingerprint, latest[name].last_seen),
        )
    return next(name for name in names if name not in taken and _claim(storage.join(log_dir, name)))


def _may_continue(attempt: Outline, identity: Identity, start: Start) -> bool:
    is_alive = attempt.ending is None and runs.process_is_alive(attempt.start)
    if is_alive:
        return False
    if (identity.family or "").startswith(_POD_PREFIX):
        # A workload may run several pods at once, and a pod may serve for one experiment after another.
        is_sibling = is_alive is None and attempt.last_seen > start.origin
        if is_sibling or attempt.start.fingerprint != identity.fingerprint:
            return False
    return identity.resuming or (
        attempt.ending != "completed" and attempt.start.fingerprint == identity.fingerprint
    )


def _claim(run_dir: str) -> bool:
    """Try to take a run's folder by making it.

    Of two fits that start at once, only one can make the folder.
    """
    if not storage.is_url(run_dir):
        try:
            os.makedirs(run_dir)
        except FileExistsError:
            return False
    return True
