"""The Trainer's settings that rates and advice depend on."""

from __future__ import annotations

from collections.abc import Callable, Sized
from typing import Any

from .._training import flop_formula, loader_settings, torch_float32_precision

_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float64": "fp64"}


def describe_job(trainer: Any) -> dict[str, Any]:
    args, state, loader = trainer.args, trainer.state, trainer.callback_handler.train_dataloader
    found: dict[str, Any] = {
        **_describe_ranks(trainer),
        "accumulate_grad_batches": args.gradient_accumulation_steps,
        "total_steps": state.max_steps,
        "ignore_data_skip": args.ignore_data_skip,
        "checkpoint_every_n_train_steps": state.save_steps if args.save_strategy == "steps" else None,
        "checkpoint_every_n_epochs": 1 if args.save_strategy == "epoch" else None,
        "val_check_interval": state.eval_steps if args.eval_strategy == "steps" else None,
        "check_val_every_n_epoch": 1 if args.eval_strategy == "epoch" else None,
        **loader_settings(loader),
        "batch_size": getattr(trainer, "_train_batch_size", None),  # a trainer with its own loop has none
        "generator": _generator(trainer),
    }
    # With any other dataset, a resume skips indices and reads nothing.
    if found.get("iterable_dataset") and not args.ignore_data_skip:
        steps_per_epoch = state.max_steps
        if isinstance(loader.dataset, Sized) and isinstance(trainer.train_dataset, Sized):
            steps_per_epoch = -(-len(loader) // args.gradient_accumulation_steps)
        steps = state.global_step % max(1, steps_per_epoch)
        found["replayed_batches"] = steps * args.gradient_accumulation_steps or None
    return found


def describe_stage(trainer: Any, loader: Any) -> dict[str, Any]:
    """Give the settings of one pass of `evaluate` or `predict` over `loader`."""
    from transformers.trainer_utils import has_length

    return {
        **_describe_ranks(trainer),
        "total_steps": len(loader) if has_length(loader) else None,
        **loader_settings(loader),
        "batch_size": trainer.args.eval_batch_size,
    }


def _describe_ranks(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    return {
        "strategy": trainer.accelerator.distributed_type.value.lower() if args.world_size > 1 else None,
        "devices": max(args.world_size, args.n_gpu, len(_mapped_devices(trainer.model))),
        "data_parallel_size": data_parallel_size(trainer),
    }


def _generator(trainer: Any) -> str | None:
    """Name what generates the rollouts of a TRL trainer."""
    if (use_vllm := getattr(trainer, "use_vllm", None)) is None:
        return None
    return (
        "rollout_func" if getattr(trainer, "rollout_func", None) else "vllm" if use_vllm else "transformers"
    )


def data_parallel_size(trainer: Any) -> int:
    """Give the number of different batches that the job runs at once.

    Ranks that share a batch, as in tensor or context parallelism, count once.
    """
    names = ("get_tp_size", "get_cp_size", "get_sp_size")
    size: int = trainer.args.world_size
    for name in names:
        size //= getattr(trainer, name, lambda: 1)()
    return max(1, size)


def sequence_shards(trainer: Any) -> int:
    """Give the number of ranks that each sequence is cut across before the step sees it.

    DeepSpeed's loader cuts each sequence before the step sees it. Context parallelism cuts later.
    """
    return int(getattr(trainer, "get_sp_size", lambda: 1)())


def trl_classes(trainer: Any) -> list[type]:
    """Give those of the trainer's classes that are TRL's, the most specific first."""
    return [kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]


def formula_for(trainer: Any, note: Callable[[str], None]) -> Callable[[Any], Any] | None:
    """Give a function from a batch to its FLOPs, where a step is one plain pass through the whole model."""
    from_trl = [kind.__name__ for kind in trl_classes(trainer)]
    others = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
    objection = ""
    if any(model is not None for model in others) or from_trl[:1] not in ([], ["SFTTrainer"]):
        objection = "this trainer runs more than one pass for a batch"
    elif data_parallel_size(trainer) != trainer.args.world_size:
        objection = "ranks share the model's layers"
    return flop_formula(trainer.accelerator.unwrap_model(trainer.model), objection, note)


def _mapped_devices(model: Any) -> set[Any]:
    """Give the devices that `device_map` has spread the model over."""
    return set((getattr(model, "hf_device_map", None) or {}).values()) - {"cpu", "disk"}


def precision_of(trainer: Any) -> str | None:
    """The precision of the matrix products, which decides the device's peak."""
    if (mixed := trainer.accelerator.mixed_precision) in ("bf16", "fp16", "fp8"):
        return str(mixed)
    dtype = str(next((p.dtype for p in trainer.model.parameters() if p.is_floating_point()), ""))
    return torch_float32_precision() if dtype == "torch.float32" else _PRECISIONS.get(dtype)
