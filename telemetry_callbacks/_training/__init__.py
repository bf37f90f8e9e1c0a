"""Serves the training thread.

It exports all that a framework's adapter may use, and `docs/architecture.md` says how to write one.
"""

from .._core.kinds import is_a
from .._core.patches import Patches, Wrapper, around, bracketed, on_error, wrap_for_good
from .._core.speed_settings import JIT_DISABLED, RUN_EAGERLY
from .._journal.storage import DEFAULT_LOG_DIR
from .._platform.probes.flop_layers import flop_formula
from .._platform.probes.flops import xla_flops
from .._platform.probes.precision import torch_float32_precision
from .._platform.probes.scalars import to_floats
from .._platform.ranks.world import World
from .._session.fit_start import FitStart
from .._session.recording.timeline import BACKWARD, COMPUTE, FORWARD, OPTIMIZER, PEERS, TRANSFER, Frame
from ..sinks._registry import FrameworkLoggers
from .amounts import BatchCounts
from .batches.loaders import CombinedLoaders
from .calls import FitCall, find_frame, find_owner
from .instrumentation import Instrumentation
from .job import Job, loader_settings
from .norms import TorchNorms
from .phases import UserPhase
from .preemption import (
    EXIT_CODE,
    CheckpointFolder,
    LastSave,
    Place,
    WeightSample,
    is_unfinished,
    shield_workers,
)
from .progress import Progress
from .results import BatchResult, StepCorrection
from .tensors import detached, snapshot
from .training import FETCH, Training

__all__ = [
    "BACKWARD",
    "COMPUTE",
    "DEFAULT_LOG_DIR",
    "EXIT_CODE",
    "FETCH",
    "FORWARD",
    "JIT_DISABLED",
    "OPTIMIZER",
    "PEERS",
    "RUN_EAGERLY",
    "TRANSFER",
    "BatchCounts",
    "BatchResult",
    "CheckpointFolder",
    "CombinedLoaders",
    "FitCall",
    "FitStart",
    "Frame",
    "FrameworkLoggers",
    "Instrumentation",
    "Job",
    "LastSave",
    "Patches",
    "Place",
    "Progress",
    "StepCorrection",
    "TorchNorms",
    "Training",
    "UserPhase",
    "WeightSample",
    "World",
    "Wrapper",
    "around",
    "bracketed",
    "detached",
    "find_frame",
    "find_owner",
    "flop_formula",
    "is_a",
    "is_unfinished",
    "loader_settings",
    "on_error",
    "shield_workers",
    "snapshot",
    "to_floats",
    "torch_float32_precision",
    "wrap_for_good",
    "xla_flops",
]
