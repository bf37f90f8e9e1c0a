"""Reads the process-wide settings of torch, JAX and TensorFlow that bear on speed."""

from __future__ import annotations

import os
import sys

from ..._core import speed_settings as names
from ..._core.records import Setting
from .precision import uses_tf32

_FIRST_WITH_TF32 = 8  # Ampere's compute capability


def speed_settings(gpu_index: int | None) -> dict[str, Setting]:
    """Give the settings that bear on speed and are on, for a job on that CUDA device or on none.

    Any thread may call it.
    """
    found: dict[str, bool] = {}
    torch = sys.modules.get("torch")
    # Another thread may be in the middle of the import.
    if torch is not None and hasattr(torch, "are_deterministic_algorithms_enabled"):
        found[names.ANOMALY_DETECTION] = is_detecting_anomalies()
        found[names.DETERMINISTIC] = torch.are_deterministic_algorithms_enabled()
    if config := getattr(sys.modules.get("jax"), "config", None):
        found[names.JIT_DISABLED] = bool(config.jax_disable_jit)
    if torch is None or gpu_index is None:
        return {name: True for name, is_on in found.items() if is_on}
    found[names.LAUNCH_BLOCKING] = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
    found[names.CUDNN_BENCHMARK] = torch.backends.cudnn.benchmark
    found[names.DETERMINISTIC] |= torch.backends.cudnn.deterministic
    settings: dict[str, Setting] = {name: True for name, is_on in found.items() if is_on}
    if not torch.version.hip and torch.cuda.get_device_properties(gpu_index).major >= _FIRST_WITH_TF32:
        settings[names.MATMUL_TF32] = uses_tf32("matmul")
    return settings


def is_detecting_anomalies() -> bool:
    """Whether torch's anomaly detection is on now, with its check for NaN.

    Torch's compiler turns it on without that check while it traces a backward pass. The check is asked about
    twice, since the compiler can begin or end between two questions.
    """
    torch = sys.modules.get("torch")
    checks_for_nan = getattr(torch, "is_anomaly_check_nan_enabled", bool)
    return bool(checks_for_nan() and getattr(torch, "is_anomaly_enabled", bool)() and checks_for_nan())


def uses_other_accelerator() -> bool:
    """Whether torch has work on a device other than CUDA's, such as Apple's or a TPU."""
    if "torch_xla" in sys.modules:
        return True
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "xpu"):
        return False
    on_apple = torch.backends.mps.is_available() and torch.mps.current_allocated_memory() > 0
    return bool(on_apple or torch.xpu.is_initialized())
