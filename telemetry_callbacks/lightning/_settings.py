"""The Trainer's settings that rates and advice depend on."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from .._core.guard import Guard
from .._training import CombinedLoaders, is_a, loader_settings, torch_float32_precision
from . import _internals


def describe_job(trainer: Any) -> dict[str, Any]:
    found: dict[str, Any] = {
        **_describe_ranks(trainer),
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "total_steps": planned_steps(trainer),
        "async_checkpoints": _internals.saves_asynchronously(trainer) or None,
        **loader_settings(_first_loader(trainer.train_dataloader)),
    }
    if trainer.enable_validation:
        for name in ("val_check_interval", "check_val_every_n_epoch", "limit_val_batches"):
            found[name] = getattr(trainer, name, None)
    if (saver := trainer.checkpoint_callback) is not None:
        interval = getattr(saver, "_train_time_interval", None)
        found["checkpoint_every_n_train_steps"] = getattr(saver, "_every_n_train_steps", None) or None
        found["checkpoint_every_n_epochs"] = getattr(saver, "every_n_epochs", None) or None
        found["checkpoint_interval_seconds"] = interval.total_seconds() if interval else None
    return found


def describe_stage(trainer: Any, loaders: list[Any], batches: list[float]) -> dict[str, Any]:
    """Give the settings of a validation, test or prediction.

    `batches` has each loader's length, which may be infinite.
    """
    return {
        **_describe_ranks(trainer),
        "total_steps": sum(batches),
        **loader_settings(_first_loader(loaders)),
    }


def _describe_ranks(trainer: Any) -> dict[str, Any]:
    sampling = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    return {
        "strategy": type(trainer.strategy).__name__,
        "devices": trainer.world_size,
        "data_parallel_size": sampling.get("num_replicas", trainer.world_size),
    }


def planned_steps(trainer: Any, epoch: int = 0, step: int = 0) -> int | None:
    """Work out the fit's planned steps, given that `epoch` starts at `step`, and the rest are as long.

    Lightning's `estimated_stepping_batches` may communicate.
    """
    limits = [trainer.max_steps] if trainer.max_steps > 0 else []
    batches, epochs = trainer.num_training_batches, trainer.max_epochs
    # With manual optimisation a batch may make any number of steps.
    if epochs and epochs > 0 and type(batches) is int and trainer.lightning_module.automatic_optimization:
        schedule = _accumulation_by_first_epoch(trainer)
        for first, end in pairwise([*sorted(schedule), epochs]):
            step += max(0, min(end, epochs) - max(first, epoch)) * -(-batches // schedule[first])
        limits.append(step)
    return min(limits, default=None)


def _accumulation_by_first_epoch(trainer: Any) -> dict[int, int]:
    for callback in trainer.callbacks:
        if is_a(callback, "GradientAccumulationScheduler"):
            return {0: 1, **callback.scheduling}
    return {0: trainer.accumulate_grad_batches}


def training_loader(trainer: Any) -> Any:
    """The loader of the coming epoch. Several come in the nest in which the user gave them."""
    loaders = trainer.train_dataloader
    return CombinedLoaders(loaders) if type(loaders) in (list, tuple, dict) else loaders


def _first_loader(loaders: Any) -> Any:
    while type(loaders) in (list, tuple, dict) and loaders:
        loaders = next(iter(loaders.values() if type(loaders) is dict else loaders))
    return loaders


def precision_of(trainer: Any, guard: Guard) -> str | None:
    """The precision of the matrix products, which decides the device's peak."""
    setting = str(trainer.precision)
    for prefix, precision in (
        ("bf16", "bf16"),
        ("16", "fp16"),
        ("64", "fp64"),
        ("transformer-engine", "fp8"),
    ):
        if setting.startswith(prefix):
            return precision
    on_gpu = trainer.strategy.root_device.type == "cuda"
    model = trainer.lightning_module if on_gpu else None
    return torch_float32_precision(model, guard) if setting.startswith("32") else None
