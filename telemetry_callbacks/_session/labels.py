"""Labels that a run gets unasked: its scheduler's job, account and partition, and its tuner's trial.

Only the variables named here are read, and no tuner is imported.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Mapping

from .._core.guard import Guard
from .._core.text import well_formed

_MAX_LENGTH = 200

# For each system, the variable behind each label. A system is in use if its first variable is set.
_SCHEDULERS = (
    {"job": "SLURM_JOB_ID", "account": "SLURM_JOB_ACCOUNT", "partition": "SLURM_JOB_PARTITION"},
    {"job": "PBS_JOBID", "account": "PBS_ACCOUNT", "partition": "PBS_QUEUE"},
    {"job": "LSB_JOBID", "account": "LSB_PROJECT_NAME", "partition": "LSB_QUEUE"},
    {"job": "AWS_BATCH_JOB_ID", "partition": "AWS_BATCH_JQ_NAME"},
    {"job": "TRAINING_JOB_NAME"},  # SageMaker
    {"job": "CLOUD_ML_JOB_ID"},  # Vertex AI
    {"job": "JOBSET_NAME"},
)
_TUNERS = (
    {"sweep": "WANDB_SWEEP_ID", "trial": "WANDB_RUN_ID"},
    {"trial": "NNI_TRIAL_JOB_ID", "sweep": "NNI_EXP_ID"},
    {"trial": "DET_TRIAL_ID", "sweep": "DET_EXPERIMENT_ID"},  # Determined
    {"trial": "CLOUD_ML_TRIAL_ID", "sweep": "CLOUD_ML_JOB_ID"},
    {"trial": "SLURM_ARRAY_TASK_ID", "sweep": "SLURM_ARRAY_JOB_ID"},
)


def automatic_labels(guard: Guard) -> dict[str, str]:
    """Call this on the thread that trains, because Optuna's trial is only on that thread's stack."""
    trial: Mapping[str, object] = {}
    with guard.outside("Reading the tuner's trial"):
        trial = _optuna() or _ray_tune() or _hydra()
    found = {**_from_variables(_SCHEDULERS), **(trial or _from_variables(_TUNERS))}
    return {
        name: well_formed(str(value)[:_MAX_LENGTH])
        for name, value in found.items()
        if value not in (None, "")
    }


def _from_variables(systems: tuple[dict[str, str], ...]) -> dict[str, str]:
    for variables in systems:
        if os.environ.get(next(iter(variables.values()))):
            return {label: _variable(variable) for label, variable in variables.items()}
    return {}


def _variable(name: str) -> str:
    value = os.environ.get(name, "")
    return value.partition("#")[0] if name == "AWS_BATCH_JOB_ID" else value  # without the node's index


def _optuna() -> dict[str, object]:
    if "optuna" not in sys.modules:
        return {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_run_trial" and frame.f_globals.get("__package__") == "optuna.study":
            trial = frame.f_locals["trial"]
            return {"trial": trial.number, "sweep": trial.study.study_name}
    return {}


def _ray_tune() -> dict[str, object]:
    # The public `ray.tune.get_context()` warns when it is used outside a trial.
    sessions = sys.modules.get("ray.train._internal.session")
    session = sessions.get_session() if sessions else None
    if session is None or session.trial_info is None:
        return {}
    return {"trial": session.trial_id, "sweep": session.experiment_name}


def _hydra() -> dict[str, object]:
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return {}
    config = module.HydraConfig.get()
    if "num" not in config.job:  # a single run, not one of a sweep
        return {}
    return {"trial": config.job.num, "sweep": config.job.name}
