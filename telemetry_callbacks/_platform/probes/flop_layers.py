"""A Hugging Face model's FLOPs from the shapes of its layers: one forward and backward pass of a batch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

# Plain transformers, whose every layer meets every position once. The tests count each for real.
MODEL_TYPES = frozenset({
    "bart", "bert", "bloom", "camembert", "cohere", "distilbert", "electra", "falcon", "gemma", "gemma2",
    "gemma3_text", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "granite", "llama", "marian",
    "mbart", "mistral", "modernbert", "mt5", "olmo", "olmo2", "opt", "pegasus", "phi", "phi3", "qwen2",
    "qwen3", "roberta", "smollm3", "stablelm", "starcoder2", "t5", "xlm-roberta",
})  # fmt: skip
# What feeds an attention layer, with any adapter's layers inside it.
_PROJECTION = re.compile(
    r"(?P<attention>.*)\.(?P<name>[qkv](_proj|_lin)?|query|key|value|c_attn|qkv_proj|query_key_value|Wqkv)(\.|$)"
)
_CROSS_ATTENTION = ("EncDecAttention", "encoder_attn")
_INPUTS, _TARGETS = 0, 1  # the sequence that a layer works on; only an encoder-decoder has the second


def flop_formula(model: Any, objection: str, note: Callable[[str], None]) -> Callable[[Any], Any] | None:
    """A function of the batch, unless the caller has an `objection`. Notes what it rests on, or why not."""
    if not (why := objection or _why_unknown(model)):
        flops = _ModelFlops(model)
        if flops.has_attention:
            note(
                "FLOPs come from the model's layers, for one forward and one backward pass of each batch, "
                "padding included. If your step does more, set flops_per_batch."
            )
            return flops.of
        why = "the model's layers have been replaced by others"
    note(f'There are no FLOPs, as {why}. Set flops_per_batch="auto" to count a real step.')
    return None


def _why_unknown(model: Any) -> str:
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) not in MODEL_TYPES or getattr(config, "add_cross_attention", None):
        return "there is no formula for this kind of model"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or adapter.use_dora:
            return "plain LoRA is the only adapter with a formula"
    return ""


class _ModelFlops:
    """A product costs its forward pass once more for each gradient that it needs: of weight and of input."""

    def __init__(self, model: Any) -> None:
        config = model.config
        self._has_targets = bool(config.is_encoder_decoder)
        self._packs = "flash" in str(getattr(config, "_attn_implementation", ""))
        self._per_position = [0, 0]
        self._per_pair: Counter[tuple[int, int]] = Counter()  # by the sequences of query and key
        self._add_layers(model)
        self.has_attention = bool(self._per_pair)

    def of(self, batch: Any) -> Any:
        """None for a batch that does not show its lengths."""
        shape: Any = getattr(batch.get("input_ids"), "shape", ()) if isinstance(batch, Mapping) else ()
        if len(shape) != 2:
            return None
        samples, length = shape
        if self._has_targets:
            targets: Any = getattr(batch.get("decoder_input_ids", batch.get("labels")), "shape", ())
            if len(targets) != 2:
                return None
            lengths = (length, targets[1])
            pairs = sum(
                [cost * lengths[query] * lengths[key] for (query, key), cost in self._per_pair.items()]
            )
            return samples * (self._per_position[0] * length + self._per_position[1] * targets[1] + pairs)
        pairs = samples * length * length
        if self._packs and "position_ids" in batch and "attention_mask" not in batch:
            # Packed sequences attend each to itself, and n² is the sum of the first n odd numbers.
            pairs = 2 * batch["position_ids"].sum() + samples * length
        return self._per_position[0] * samples * length + self._per_pair[0, 0] * pairs

    def _add_layers(self, model: Any) -> None:
        config = model.config
        head = getattr(config, "head_dim", None) or getattr(config, "d_kv", None)
        width = head * config.num_attention_heads if head else config.hidden_size
        # Gradients flow back only as far as the first layer that is trained. Layers are listed in order.
        flows = model.get_input_embeddings().weight.requires_grad
        flows_into: dict[str, bool] = {}
        flows_through: dict[str, bool] = {}
        for name, layer in model.named_modules():
            is_trained = any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
            weights = getattr(layer, "in_features", 0) * getattr(layer, "out_features", 0)
            weights = weights or getattr(layer, "nx", 0) * getattr(layer, "nf", 0)
            # Adapters wrap layers in ones with the same attributes. Poolers see one position of a sample.
            is_product = weights and "weight" in dir(layer) and not hasattr(layer, "base_layer")
            if is_product and not re.search(r"pooler|classifier\.dense|pre_classifier|original_module", name):
                sequence, needs_input_gradient = self._sequence_of(name), flows
                if found := _PROJECTION.match(name):
                    attention = found["attention"]
                    needs_input_gradient = flows_into.setdefault(attention, flows)
                    flows_through[attention] = flows or is_trained
                    if attention.endswith(_CROSS_ATTENTION) and found["name"][0] in "kv":
                        sequence = _INPUTS
                passes = 1 + layer.weight.requires_grad + (needs_input_gradient or "lora_B" in name)
                self._per_position[sequence] += 2 * weights * passes
            # A block lists its first norm after the attention that it feeds.
            first_norm = getattr(getattr(layer, "input_layernorm", None), "weight", None)
            flows |= is_trained or getattr(first_norm, "requires_grad", False)
        for attention, has_backward in flows_through.items():
            query = self._sequence_of(attention)
            key = _INPUTS if attention.endswith(_CROSS_ATTENTION) else query
            self._per_pair[query, key] += 4 * width * (3 if has_backward else 1)

    def _sequence_of(self, layer: str) -> int:
        return _TARGETS if self._has_targets and "encoder" not in layer.split(".") else _INPUTS
