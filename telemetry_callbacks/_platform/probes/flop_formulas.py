"""FLOPs of one torch operator: torch's own formulas, with gaps filled and recomputation taken out."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

_PRODUCT = re.compile(
    r"(^|_)((add|b|badd)?b?mm|\w*gemm|matmul|(tri)?linear|conv(\dd|olution)?|attention|attn|fmha|rnn)(_|$)"
)
_NO_PRODUCT = re.compile(r"upsample|flatten_weight")


def is_product(name: str) -> bool:
    """Whether an operator's name suggests the kind of work that FLOP counts are made of."""
    return bool(_PRODUCT.search(name)) and not _NO_PRODUCT.search(name)


def operator_flops(packet: Any, args: Any, kwargs: Any, out: Any) -> float | None:
    """Give the FLOPs of one call of a torch operator, or None where there is no formula."""
    from torch.utils.flop_counter import flop_registry

    namespace, _, name = str(packet).partition(".")
    if namespace == "aten" and name in _OWN:
        return _OWN[name](args, out)
    if namespace == "transformers" and name.startswith("grouped_mm_fallback"):
        return _grouped_product(args, out) * (2 if name.endswith("backward") else 1)
    if packet not in flop_registry:
        return None
    kwargs = {key: value for key, value in kwargs.items() if key != "out"}
    flops = float(flop_registry[packet](*args, **kwargs, out_val=out))
    if namespace == "aten" and name.endswith("attention_backward"):
        # torch counts the scores that a fused kernel works out again; a model's FLOPs do not.
        key_width, value_width = args[1].shape[-1], args[3].shape[-1]
        flops = flops * 2 * (key_width + value_width) / (3 * key_width + 2 * value_width)
    return flops


def _attention(query: Any, key: Any, value: Any) -> float:
    return float(2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _convolution_backward(args: Any, out: Any) -> float:
    # torch's formula overcounts the weight gradient of a grouped convolution.
    gradient, inputs, weight, transposed, wanted = args[0], args[1], args[2], args[7], args[10]
    swept = inputs if transposed else gradient
    return float(2 * weight.numel() * swept.shape[0] * math.prod(swept.shape[2:]) * sum(wanted[:2]))


def _recurrent(inputs: Any, weights: Any) -> float:
    return float(2 * math.prod(inputs.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2))


def _whole_product(args: Any, out: Any) -> float:
    # These arrive in one piece only from inside a tensor subclass.
    return float(2 * out.numel() * args[0].shape[-1])


def _added_product(args: Any, out: Any) -> float:
    return float(2 * args[1].numel() * args[2].shape[-1])


def _grouped_product(args: Any, out: Any) -> float:
    """Give the FLOPs of a grouped product, as in a mixture of experts.

    The groups divide a two-dimensional operand between them.
    """
    left, right = args[:2]
    groups = left.shape[0] if left.dim() == right.dim() == 3 else 1
    return float(2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1])


_OWN: dict[str, Callable[[Any, Any], float]] = {
    "linear": _whole_product,
    "matmul": _whole_product,
    "dot": lambda args, out: 2 * args[0].numel(),
    "mv": lambda args, out: 2 * args[0].numel(),
    "addmv": lambda args, out: 2 * args[1].numel(),
    "addmm_": _added_product,
    "addbmm": _added_product,
    "baddbmm_": _added_product,
    "_addmm_activation": _added_product,
    "_grouped_mm": _grouped_product,
    "_scaled_grouped_mm": _grouped_product,
    "convolution_backward": _convolution_backward,
    "_scaled_dot_product_flash_attention_for_cpu": lambda args, out: _attention(*args[:3]),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda args, out: 2 * _attention(*args[1:4]),
    "mkldnn_rnn_layer": lambda args, out: _recurrent(args[0], args[1:3]),
    "mkldnn_rnn_layer_backward": lambda args, out: 2 * _recurrent(args[0], args[1:3]),
    "_cudnn_rnn": lambda args, out: _recurrent(args[0], args[1]),
    "_cudnn_rnn_backward": lambda args, out: 2 * _recurrent(args[0], args[1]),
}
