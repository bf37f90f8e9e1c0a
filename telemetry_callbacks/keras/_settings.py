"""The model's and the fit's settings that rates, advice and the run's name depend on."""

from __future__ import annotations

import hashlib
import math
import os
import sys
from collections import Counter
from typing import Any

from .._training import JIT_DISABLED, RUN_EAGERLY, is_a, loader_settings
from . import _internals

_INPUT_KINDS = {
    "ArrayDataAdapter": "array",
    "GeneratorDataAdapter": "generator",
    "GrainDatasetAdapter": "grain",
    "PyDatasetAdapter": "PyDataset",
    "TFDatasetAdapter": "tf.data",
    "TorchDataLoaderAdapter": "DataLoader",
}
_SAVERS = ("BackupAndRestore", "ModelCheckpoint", "OrbaxCheckpoint")
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}
_HASHED_WEIGHTS = 4


def backup_folder(callbacks: list[Any]) -> str | None:
    """Give the folder of a BackupAndRestore, which all attempts of its job have in common."""
    for callback in callbacks:
        if is_a(callback, "BackupAndRestore"):
            return str(os.fspath(callback.backup_dir))
    return None


def checkpoint_folder(callbacks: list[Any]) -> str | None:
    """Give the folder that a ModelCheckpoint saves into, up to any part that changes from save to save."""
    for callback in callbacks:
        if is_a(callback, "ModelCheckpoint"):
            return os.path.dirname(os.fspath(callback.filepath).partition("{")[0]) or None
    return None


def weights_key(model: Any) -> str | None:
    """Hash a few small trainable weights, which tells one save from any other at next to no cost."""
    # One that is spread over several hosts cannot be read here.
    readable = [
        weight
        for weight in reversed(model.trainable_weights)
        if getattr(weight.value, "is_fully_addressable", True) or weight.value.is_fully_replicated
    ]
    smallest = sorted(readable, key=lambda weight: math.prod(weight.shape))[:_HASHED_WEIGHTS]
    content = b"".join(weight.numpy().tobytes() for weight in smallest)
    return hashlib.sha256(content).hexdigest()[:24] if content else None


def describe_job(model: Any, call: _internals.KerasCall) -> dict[str, Any]:
    optimizer = _internals.updating_optimizer(model)
    accumulation = getattr(optimizer, "gradient_accumulation_steps", None) or 1
    found: dict[str, Any] = {
        "backend": sys.modules["keras"].config.backend(),
        "steps_per_execution": getattr(model, "steps_per_execution", None),
        "accumulate_grad_batches": accumulation,
        **_describe_input(call),
        **_describe_checkpoints(call.callbacks, accumulation),
    }
    if found["backend"] != "torch" and getattr(model, "run_eagerly", False):
        found[RUN_EAGERLY] = True
    elif found["backend"] == "jax" and not getattr(model, "jit_compile", True):
        found[JIT_DISABLED] = True
    if call.arguments.get("validation_data") is not None:
        found["validation_freq"] = call.arguments["validation_freq"]
    return found


def describe_stage(model: Any, call: _internals.KerasCall, batches: int | None) -> dict[str, Any]:
    """Give the settings of a call of `evaluate` or `predict`."""
    return {
        "backend": sys.modules["keras"].config.backend(),
        "steps_per_execution": getattr(model, "steps_per_execution", None),
        "total_steps": batches and int(batches),
        **_describe_input(call),
    }


def parameter_count(model: Any) -> int | None:
    return sum(math.prod(weight.shape) for weight in model.trainable_weights) or None


def _describe_input(call: _internals.KerasCall) -> dict[str, Any]:
    adapter, data = _internals.data_adapter(call), call.arguments.get("x")
    kind = _INPUT_KINDS.get(type(adapter).__name__)
    found = {"input_kind": kind, "batch_size": getattr(adapter, "batch_size", None) if kind else None}
    if kind == "PyDataset":
        found["num_workers"] = getattr(data, "workers", None)
    if kind == "tf.data":
        # Options wrap the dataset that they are set on.
        while type(data).__name__ == "_OptionsDataset":
            data = getattr(data, "_input_dataset", None)
        found["prefetches"] = "Prefetch" in type(data).__name__
    return found | (loader_settings(data) if kind in ("DataLoader", "PyDataset") else {})


def _describe_checkpoints(callbacks: list[Any], accumulation: int) -> dict[str, Any]:
    """Give the saving interval of the callback that a restart would resume from."""
    for name in _SAVERS:
        for callback in callbacks:
            if is_a(callback, name):
                if callback.save_freq == "epoch":
                    return {"checkpoint_every_n_epochs": 1}
                return {"checkpoint_every_n_train_steps": max(1, callback.save_freq // accumulation)}
    return {}


def precision_of(model: Any, float32: str | None) -> str | None:
    """Give the precision of the layers with most of the weights.

    A mixed model often keeps its last layer in float32.
    """
    sizes: Counter[str] = Counter()
    _count_by_dtype(model, sizes)
    dtype = sizes.most_common(1)[0][0] if +sizes else model.compute_dtype
    return float32 if dtype == "float32" else _PRECISIONS.get(dtype)


def _count_by_dtype(layer: Any, sizes: Counter[str]) -> None:
    if inner := getattr(layer, "layers", None):
        for part in inner:
            _count_by_dtype(part, sizes)
    elif hasattr(layer, "compute_dtype"):
        sizes[layer.compute_dtype] += sum(math.prod(weight.shape) for weight in layer.weights)
