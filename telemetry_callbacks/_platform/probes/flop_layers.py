"""A Hugging Face model's FLOPs from the shapes of its layers: one forward and backward pass of a batch."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

# Plain transformers, whose every layer meets every position once. The tests count each for real.
MODEL_TYPES = frozenset({
    "bart", "bert", "bloom", "camembert", "cohere", "distilbert", "electra", "falcon", "gemma", "gemma2",
    "gemma3_text", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "granite", "llama", "marian",
    "mbart", "mistral", "modernbert", "mt5", "olmo", "olmo2", "opt", "pegasus", "phi", "phi3", "qwen2",
    "qwen3", "roberta", "smollm3", "stablelm", "starcoder2", "t5", "xlm-roberta",
})  # fmt: skip
# The same with mixtures of experts, of which each position meets `num_experts_per_tok`.
MIXTURE_TYPES = frozenset({"gpt_oss", "granitemoe", "mixtral", "olmoe", "phimoe", "qwen2_moe", "qwen3_moe"})
# What feeds an attention layer, with any adapter's layers inside it.
_PROJECTION = re.compile(
    r"(?P<attention>.*)\.(?P<name>[qkv](_proj|_lin)?|query|key|value|c_attn|qkv_proj|query_key_value|Wqkv)(\.|$)"
)
_CROSS_ATTENTION = ("EncDecAttention", "encoder_attn")
# Poolers see one position of a sample, and an adapter's `original_module` is not run.
_NO_PRODUCT = re.compile(r"pooler|classifier\.dense|pre_classifier|original_module|norm$")
_SIZE_NAMES = (("in_features", "out_features"), ("nx", "nf"), ("infeatures", "outfeatures"))
# ModernBERT's `sliding_window` is half of its `local_attention`, which therefore comes first.
_WINDOW_NAMES = ("local_attention", "sliding_window", "window_size")
_INPUTS, _TARGETS = 0, 1  # the sequence that a layer works on; only an encoder-decoder has the second


def flop_formula(model: Any, objection: str, note: Callable[[str], None]) -> Callable[[Any], Any] | None:
    """Give a function from a batch to its FLOPs, or None if the caller has an `objection` or we have one.

    A note says what the figure rests on, or why there is none.
    """
    if not (why := objection or _why_unknown(model)):
        flops = _ModelFlops(model)
        if not (why := flops.objection):
            note(
                "FLOPs come from the model's layers, for one forward and one backward pass of each batch, "
                "padding included. If your step does more, set flops_per_batch."
            )
            return flops.of
    note(f'There are no FLOPs, as {why}. Set flops_per_batch="auto" to count a real step.')
    return None


def _why_unknown(model: Any) -> str:
    config = getattr(model, "config", None)
    is_known = getattr(config, "model_type", None) in MODEL_TYPES | MIXTURE_TYPES
    if not is_known or getattr(config, "add_cross_attention", None):
        return "there is no formula for this kind of model"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or adapter.use_dora or getattr(adapter, "target_parameters", None):
            return "plain LoRA is the only adapter with a formula"
    return ""


class _ModelFlops:
    """Adds up the cost of a model's layers once, so that a batch's FLOPs follow from its shape.

    A product costs its forward pass once more for each gradient that it needs: of weight and of input.
    """

    def __init__(self, model: Any) -> None:
        config = self._config = model.config
        self.objection = ""
        self._has_targets = bool(config.is_encoder_decoder)
        self._packs = "flash" in str(getattr(config, "_attn_implementation", ""))
        self._has_experts = False
        self._per_position = [0.0, 0.0]
        # By the sequences of query and key, and by the window; None is full attention.
        self._per_pair: Counter[tuple[int, int, int | None]] = Counter()
        self._add_layers(model)
        if not self._per_pair or self._has_experts != (config.model_type in MIXTURE_TYPES):
            self.objection = "the model's layers have been replaced by others"

    def of(self, batch: Any) -> Any:
        """The FLOPs of a batch, perhaps as a tensor. None for one that does not show its lengths."""
        shape: Any = getattr(batch.get("input_ids"), "shape", ()) if isinstance(batch, Mapping) else ()
        if len(shape) != 2:
            return None
        samples, lengths = shape[0], [shape[1], 0]
        if self._has_targets:
            targets: Any = getattr(batch.get("decoder_input_ids", batch.get("labels")), "shape", ())
            if len(targets) != 2:
                return None
            lengths[_TARGETS] = targets[1]
        is_packed = self._packs and "position_ids" in batch and "attention_mask" not in batch
        flops = samples * (self._per_position[0] * lengths[0] + self._per_position[1] * lengths[1])
        for (query, key, window), cost in self._per_pair.items():
            if is_packed and not self._has_targets:
                flops += float(cost) * _packed_pairs(batch["position_ids"], window)
            else:
                flops += cost * samples * lengths[query] * min(lengths[key], window or lengths[key])
        return flops

    def _add_layers(self, model: Any) -> None:
        config = self._config
        head = getattr(config, "head_dim", None) or getattr(config, "d_kv", None)
        width = head * config.num_attention_heads if head else config.hidden_size
        # Gradients flow back only as far as the first layer that is trained. Layers are listed in order.
        flows = model.get_input_embeddings().weight.requires_grad
        flows_into: dict[str, bool] = {}
        flows_through: dict[str, bool] = {}
        for name, layer in model.named_modules():
            is_trained = any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
            if weights := self._weights_met(name, layer):
                sequence, needs_input_gradient = self._sequence_of(name), flows
                if found := _PROJECTION.match(name):
                    attention = found["attention"]
                    needs_input_gradient = flows_into.setdefault(attention, flows)
                    flows_through[attention] = flows or is_trained
                    if attention.endswith(_CROSS_ATTENTION) and found["name"][0] in "kv":
                        sequence = _INPUTS
                # A quantised layer has no `weight`, and its bias alone can be trained.
                learns = getattr(getattr(layer, "weight", None), "requires_grad", None)
                learns = is_trained and not hasattr(layer, "qweight") if learns is None else learns
                passes = 1 + learns + (needs_input_gradient or "lora_B" in name)
                self._per_position[sequence] += 2 * weights * passes
            # A block lists its first norm after the attention that it feeds.
            first_norm = getattr(getattr(layer, "input_layernorm", None), "weight", None)
            flows |= is_trained or getattr(first_norm, "requires_grad", False)
        for attention, has_backward in flows_through.items():
            query = self._sequence_of(attention)
            key = _INPUTS if attention.endswith(_CROSS_ATTENTION) else query
            window = _window_of(config, attention, model.get_submodule(attention))
            self._per_pair[query, key, window] += 4 * width * (3 if has_backward else 1)

    def _weights_met(self, name: str, layer: Any) -> float:
        """How many of the layer's own weights each position is multiplied with."""
        own = dict(chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False)))
        is_wrapper = not own and any(layer.children())  # an adapter's has the attributes of what it wraps
        if is_wrapper or hasattr(layer, "embedding_dim") or _NO_PRODUCT.search(name):
            return 0
        config = self._config
        chosen = getattr(config, "num_experts_per_tok", 0)
        for inputs, outputs in _SIZE_NAMES:
            if weights := float(getattr(layer, inputs, 0) * getattr(layer, outputs, 0)):
                if not re.search(r"\.experts\.\d+\.", name):
                    return weights
                self._has_experts = True
                return weights * chosen / int(getattr(config, "num_experts", 0) or config.num_local_experts)
        # DeepSpeed leaves a sharded parameter empty, and keeps its shape beside it.
        shapes = {key: getattr(tensor, "ds_shape", tensor.shape) for key, tensor in own.items()}
        if chosen and (stacks := [shape for shape in shapes.values() if len(shape) == 3]):
            self._has_experts = True
            return float(chosen * sum(shape[1] * shape[2] for shape in stacks))
        if chosen and name.endswith((".gate", ".router")) and len(shapes.get("weight", ())) == 2:
            return float(math.prod(shapes["weight"]))
        if any("weight" in key and len(shape) > 1 for key, shape in shapes.items()):
            self.objection = f"a layer of the kind {type(layer).__name__} does not show its size"
        return 0

    def _sequence_of(self, layer: str) -> int:
        return _TARGETS if self._has_targets and "encoder" not in layer.split(".") else _INPUTS


def _window_of(config: Any, name: str, attention: Any) -> int | None:
    """How many positions a query sees in the attention layer called `name`, or None for all."""
    window = next(filter(None, (getattr(config, key, None) for key in _WINDOW_NAMES)), None)
    number = re.search(r"\.(\d+)\.", name)
    if window is None or number is None:
        return None
    if kinds := getattr(config, "layer_types", None) or getattr(config, "attention_layers", None):
        is_local = kinds[int(number[1])] in ("sliding_attention", "local")
    elif every := getattr(config, "global_attn_every_n_layers", None):
        is_local = int(number[1]) % every != 0
    else:
        is_local = getattr(attention, "sliding_window", getattr(config, "use_sliding_window", True))
    return int(window) if is_local else None


def _packed_pairs(positions: Any, window: int | None) -> Any:
    """The pairs of query and key in packed sequences, each of which attends only to itself."""
    # n squared is the sum of the first n odd numbers. Past the window, each position adds one window.
    if window is None:
        return 2 * positions.sum() + positions.numel()
    return (2 * positions + 1).masked_fill(positions >= window, window).sum()
