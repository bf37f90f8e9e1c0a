"""What Google's goodput format calls our logs and categories."""

from __future__ import annotations

import re

from .._core import categories as c
from .._core.text import well_formed

# Categories that travel as custom events under their own names.
_OWN_EVENTS = frozenset(
    {
        c.STARTUP,
        c.DEVICE_INIT,
        c.TRAINING_PREPARATION,
        c.COMPILATION,
        c.DATA_LOADING,
        c.STRAGGLER_WAIT,
        c.CHECKPOINT_SAVE,
        c.CHECKPOINT_RESTORE,
        c.EVALUATION,
        c.STALL,
        c.LOST_PROGRESS,
        c.OTHER,
    }
)

_BADPUT_TYPES = {
    c.DEVICE_INIT: "TPU_INITIALIZATION",
    c.TRAINING_PREPARATION: "TRAINING_PREP",
    c.COMPILATION: "PROGRAM_STARTUP",
    c.DATA_LOADING: "DATA_LOADING_SYNC",
    c.CHECKPOINT_SAVE: "UNPRODUCTIVE_CHECKPOINT_SAVE_TIME",
    c.CHECKPOINT_RESTORE: "UNPRODUCTIVE_CHECKPOINT_RESTORE_TIME",
    c.LOST_PROGRESS: "WASTED_PROGRESS_FROM_DISRUPTION",
    c.DOWNTIME: "INFRASTRUCTURE_RECOVERY_FROM_DISRUPTION",
    c.OTHER: "OTHER",
}

# Google's names for the devices that it rents out, by a pattern for the name that torch or JAX gives.
_ACCELERATOR_TYPES = {
    r"NVIDIA (A100|H100|H200|B200|GB200|GB300|VR200)\b": r"NVIDIA-\1",
    r"TPU ?v?7x": "TPU-7x",
    r"TPU v6(e| lite)": "TPU-v6e",
    r"TPU v5(e| lite)": "TPU-v5e",
    r"TPU v([45])p?$": r"TPU-v\1p",
    r"TPU v([23])$": r"TPU-v\1",
}


def accelerator_type(device: str) -> str:
    """The `accelerator_type` label in Cloud Monitoring. A device with no name there keeps its own."""
    for pattern, name in _ACCELERATOR_TYPES.items():
        if match := re.match(pattern, device):
            return match.expand(name)
    return device


def goodput_log(run_name: str) -> str:
    return f"goodput_{run_name}"


def log_path(project: str, log: str) -> str:
    """A log's full name. The client neither checks nor encodes the id."""
    allowed = re.sub(r"[^A-Za-z0-9/_.-]", "_", log).replace("/", "%2F")
    return f"projects/{project}/logs/{re.sub(r'%2?$', '', allowed[:511])}"


def event_name(category: str) -> str:
    """Give a category's name as one of Google's custom events.

    A user's phase loses its prefix, unless it would then pass for another category.
    """
    name = category.removeprefix(c.CUSTOM_PREFIX)
    if name.lower() in _OWN_EVENTS or name.startswith(c.CUSTOM_PREFIX):
        name = category
    return well_formed(name)[:256]


def event_category(name: str) -> str:
    if name.lower() in _OWN_EVENTS:
        return name.lower()
    return name if name.startswith(c.CUSTOM_PREFIX) else c.CUSTOM_PREFIX + name


def badput_source(category: str) -> str:
    """The `badput_source` label in Cloud Monitoring."""
    return _BADPUT_TYPES.get(category) or f"CUSTOM_BADPUT_EVENTS.{event_name(category).upper()}"
