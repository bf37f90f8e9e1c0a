"""Tells whether a model's 32-bit products run in TF32 or in FP32."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

from ..._core.guard import Guard

# Base classes in torch and Keras, by the setting that governs their products.
_LAYER_KINDS = {
    **dict.fromkeys(("Conv1d", "Conv2d", "Conv3d"), "conv"),
    **dict.fromkeys(("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"), "conv"),
    **dict.fromkeys(("BaseConv", "BaseConvTranspose", "BaseDepthwiseConv", "BaseSeparableConv"), "conv"),
    **dict.fromkeys(("RNNBase", "LSTM", "GRU"), "rnn"),
    **dict.fromkeys(("Linear", "MultiheadAttention", "Dense", "EinsumDense"), "matmul"),
}
# A vision transformer has one convolution among some fifty layers, and VGG three linear ones in sixteen.
_TF32_SHARE = 0.25


def torch_float32_precision(model: Any = None, guard: Guard | None = None) -> str:
    """Give "tf32" or "fp32": the precision in which a model's 32-bit products run.

    By default cuDNN runs convolutions and recurrent layers in TF32, and matrix products stay in FP32.

    A model that has both is given the faster one, unless few of its layers use it. `guard` is told so.
    """
    layers: Counter[str] = Counter()
    # Keras does not tell torch of the layers that it keeps in lists.
    walk = getattr(model, "_flatten_layers", None) or getattr(model, "modules", tuple)
    for layer in walk():
        names = (base.__name__ for base in type(layer).__mro__)
        if kind := next((_LAYER_KINDS[name] for name in names if name in _LAYER_KINDS), None):
            layers[kind] += 1
    if not layers:
        return "tf32" if uses_tf32("matmul") else "fp32"
    fast = sum(count for kind, count in layers.items() if uses_tf32(kind))
    precision = "tf32" if fast >= _TF32_SHARE * layers.total() else "fp32"
    if guard is not None and 0 < fast < layers.total():
        guard.note(
            f"{fast} of the model's {layers.total()} layers with products run in TF32 and the rest in FP32. "
            f"MFU is measured against the {precision.upper()} peak unless peak_flops_per_second is set."
        )
    return precision


def uses_tf32(kind: str) -> bool:
    backends = sys.modules["torch"].backends
    if kind != "matmul" and not backends.cudnn.enabled:
        kind = "matmul"
    older = backends.cuda.matmul if kind == "matmul" else backends.cudnn
    # The older flag raises once the newer setting has been used.
    newer = getattr(older if kind == "matmul" else getattr(older, kind, None), "fp32_precision", None)
    return bool(older.allow_tf32 if newer is None else newer == "tf32")
