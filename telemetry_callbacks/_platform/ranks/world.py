"""Which rank this process is, from whatever launched it."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass
from typing import Any

_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


@dataclass(frozen=True)
class World:
    """This process's rank, the number of ranks, and its rank on its host."""

    rank: int = 0
    size: int = 1
    local_rank: int | None = None


def detect_world() -> World:
    """Find this process's rank, from the frameworks that are already loaded and then the environment.

    It imports and starts nothing.
    """
    for source in (_from_torch, _from_jax, _from_torchrun, _from_tf_config):
        rank, size = source()
        if rank is not None and size is not None and 0 <= rank < size:
            return World(rank, size, _local_rank())
    return World()


def torch_distributed() -> Any:
    """`torch.distributed` if it has a process group, else None."""
    distributed = sys.modules.get("torch.distributed")
    # Absent from builds without distributed support, and while another thread is still importing it.
    is_initialized = getattr(distributed, "is_initialized", None)
    return distributed if is_initialized is not None and is_initialized() else None


def jax_distributed() -> Any:
    """JAX's private record of `jax.distributed.initialize` if that was called, else None.

    The public `jax.process_index()` would start a backend.
    """
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return state if getattr(state, "client", None) is not None else None


def _from_torch() -> tuple[int | None, int | None]:
    distributed = torch_distributed()
    if distributed is None:
        return None, None
    return distributed.get_rank(), distributed.get_world_size()


def _from_jax() -> tuple[int | None, int | None]:
    state = jax_distributed()
    return getattr(state, "process_id", None), getattr(state, "num_processes", None)


def _from_torchrun() -> tuple[int | None, int | None]:
    return _number("RANK"), _number("WORLD_SIZE")


def _from_tf_config() -> tuple[int | None, int | None]:
    if "TF_CONFIG" not in os.environ:
        return None, None
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        # Parameter servers and evaluators take no training steps, so they are not ranks.
        tasks = [
            (role, index)
            for role in ("chief", "master", "worker")
            for index in range(len(config["cluster"].get(role, ())))
        ]
        return tasks.index((config["task"]["type"], int(config["task"].get("index", 0)))), len(tasks)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None, None


def _local_rank() -> int | None:
    return next((rank for rank in map(_number, _LOCAL_RANK_VARIABLES) if rank is not None), None)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None
