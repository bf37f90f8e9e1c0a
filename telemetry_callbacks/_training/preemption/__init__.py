"""`save_on_preemption`, `should_stop` and `request_stop`: the only parts that act on the job."""

from .checkpoint_folder import CheckpointFolder, is_unfinished
from .stopping import EXIT_CODE, LastSave, Place, Preemption
from .weight_sample import WeightSample
from .worker_shield import shield_workers

__all__ = [
    "EXIT_CODE",
    "CheckpointFolder",
    "LastSave",
    "Place",
    "Preemption",
    "WeightSample",
    "is_unfinished",
    "shield_workers",
]
