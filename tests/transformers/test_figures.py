"""Steps, samples, tokens, FLOPs and learning figures, against the Trainer's own and against real counts."""

import math

import pytest
import torch
import transformers
from pytest import approx
from torch.utils.flop_counter import FlopCounterMode

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.probes.flop_layers import MIXTURE_TYPES, MODEL_TYPES, flop_formula
from telemetry_callbacks._platform.probes.flops import TorchFlopCount
from telemetry_callbacks.transformers import TelemetryCallback
from tests.support.accounting import Keeping, quiet, report
from tests.support.transformers_jobs import LENGTH, Rows, sample, tiny_model, trainer

SMALL = {
    "vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0,
    "num_key_value_heads": 1, "intermediate_size": 24, "head_dim": 8, "rotary_dim": 4, "embedding_size": 12,
    "max_position_embeddings": 32, "word_embed_proj_dim": 16, "ffn_dim": 24, "hidden_dim": 24, "d_ff": 24,
    "d_kv": 8, "num_decoder_layers": 2, "decoder_layers": 2, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "decoder_vocab_size": 50, "decoder_start_token_id": 0,
    "attention_types": [[["global"], 2]], "moe_intermediate_size": 8, "shared_expert_intermediate_size": 12,
    "num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2,
}  # fmt: skip


def small(model_type, kind=None, **settings):
    defaults = transformers.AutoConfig.for_model(model_type)
    known = {name: value for name, value in SMALL.items() if hasattr(defaults, name)}
    if model_type in ("falcon", "gpt_bigcode"):
        known = {
            name: value for name, value in known.items() if name not in ("head_dim", "num_key_value_heads")
        }
    config = transformers.AutoConfig.for_model(model_type, **known | settings)
    if config.is_encoder_decoder:
        kind, config.decoder_start_token_id = transformers.AutoModelForSeq2SeqLM, 0
    elif kind is None:
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        kind = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    return kind.from_config(config, attn_implementation="eager").train()


def counted(model, batch):
    with FlopCounterMode(display=False) as counter:
        model(**batch).loss.backward()
    return counter.get_total_flops()


def batch_of(size=3):
    return torch.utils.data.default_collate([sample(index) for index in range(size)])


def noted(words):
    return any(words in note for note in report()["notes"])


@pytest.mark.parametrize("model_type", sorted(MODEL_TYPES))
def test_the_formula_is_torchs_own_count(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this version does not have it")
    model, batch = small(model_type), batch_of()
    if model.config.is_encoder_decoder:
        batch["labels"] = batch["labels"][:, :5].contiguous()
    assert flop_formula(model, "", print)(batch) == approx(counted(model, batch), rel=0.005)


@pytest.mark.parametrize("model_type", sorted(MIXTURE_TYPES))
def test_a_mixture_of_experts_costs_what_its_chosen_experts_do(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this version does not have it")
    model, batch = small(model_type), batch_of()
    watched = TorchFlopCount(Guard())  # flops_per_batch="auto", with the experts in one grouped product
    watched.start()
    model(**batch).loss.backward()
    automatic = watched.stop()
    model.config._experts_implementation = "eager"  # one expert after another, which torch can count
    truth = counted(model, batch)
    assert flop_formula(model, "", print)(batch) == approx(truth, rel=0.005)
    # That router is a custom autograd function, which might hide a product, so "auto" gives no figure.
    assert automatic == (None if model_type == "phimoe" else approx(truth, rel=0.005))


@pytest.mark.parametrize(
    ("model_type", "settings", "local_layers"),
    [
        ("mistral", {"sliding_window": 3}, 2),
        ("gemma2", {"sliding_window": 3}, 1),
        ("modernbert", {"local_attention": 3}, 1),
        ("gpt_neo", {"window_size": 3, "attention_types": [[["global", "local"], 1]]}, 1),
        ("qwen2", {"sliding_window": 3, "use_sliding_window": False}, 0),
        ("qwen2", {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1}, 1),
    ],
)
def test_a_local_layer_pays_only_for_its_window(model_type, settings, local_layers):
    model, batch = small(model_type, **settings), batch_of()
    # The eager kernel works out every pair and masks most. A pair costs 12 FLOPs for each of 16 dimensions.
    masked = local_layers * 3 * LENGTH * (LENGTH - 3) * 12 * 16
    assert flop_formula(model, "", print)(batch) == approx(counted(model, batch) - masked, rel=0.002)


def test_packed_sequences_with_a_window_cost_what_they_would_apart():
    model, lengths = small("gemma2", sliding_window=3), (2, 7, 3, 5)
    model.config._attn_implementation_internal = "flash_attention_2"
    flops = flop_formula(model, "", print)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    apart = sum(flops({"input_ids": torch.ones(1, length)}) for length in lengths)
    assert float(flops({"input_ids": positions, "position_ids": positions})) == approx(apart)


@pytest.mark.parametrize("shows_size", [True, False])
def test_a_quantised_layer_counts_as_frozen_or_leaves_no_figure(shows_size):
    peft, notes = pytest.importorskip("peft", exc_type=ImportError), []
    model = peft.get_peft_model(small("llama"), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    plain = flop_formula(model, "", print)(batch_of())
    for name, layer in list(model.named_modules()):
        if type(layer) is torch.nn.Linear and "lora" not in name:
            packed = torch.nn.Module()  # as GPTQ's: eight weights in each number
            packed.register_buffer("qweight", torch.zeros(layer.in_features // 8, layer.out_features).int())
            if shows_size:
                packed.in_features, packed.out_features = layer.in_features, layer.out_features
            model.set_submodule(name, packed)
    flops = flop_formula(model, "", notes.append)
    assert flops(batch_of()) == plain if shows_size else (flops is None and "its size" in notes[0])


@pytest.mark.parametrize("way", ["lora", "lora on all", "frozen below", "classifier"])
def test_the_formula_follows_what_is_trained(way):
    model, batch = small("llama"), batch_of()
    if way == "classifier":
        model = small("bert", transformers.AutoModelForSequenceClassification)
        batch["labels"] = torch.tensor([0, 1, 0])
    elif way == "frozen below":
        model.model.embed_tokens.requires_grad_(False)
        model.model.layers[0].requires_grad_(False)
    else:
        peft = pytest.importorskip("peft", exc_type=ImportError)
        targets = ["q_proj", "v_proj"] if way == "lora" else "all-linear"
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))
    assert flop_formula(model, "", print)(batch) == approx(counted(model, batch), rel=0.03)


def test_tokens_padding_and_flops_need_no_option():
    sink, model = Keeping(), small("gpt2")
    telemetry = TelemetryCallback(**quiet(sinks=[sink]))
    trainer(telemetry, model=model, data=Rows(21), num_train_epochs=1, gradient_accumulation_steps=4).train()
    figures = report()
    tokens = sum(int(sample(index)["attention_mask"].sum()) for index in range(21))
    throughput = figures["throughput"]
    assert (throughput["samples"], throughput["tokens"]) == (21, tokens)
    assert throughput["padding_fraction"] == approx(1 - tokens / (21 * LENGTH))
    flops = throughput["end_to_end_tflops_per_second_per_device"] * 1e12 * figures["wall_seconds"]
    assert flops == approx(counted(model, batch_of(21)), rel=0.005)
    assert figures["progress"]["total_steps"] == figures["steps"] == 3
    assert noted("FLOPs come from the model's layers")


@pytest.mark.parametrize("option", [None, "auto", 1e6])
def test_a_plain_module_has_flops_only_on_request(option):
    class Plain(torch.nn.Linear):
        def forward(self, input_ids, attention_mask, labels):
            return {"loss": super().forward(input_ids.float()).square().mean()}

    sink = Keeping()
    telemetry = TelemetryCallback(**quiet(sinks=[sink], flops_per_batch=option))
    trainer(telemetry, model=Plain(LENGTH, 3), max_steps=4).train()
    expected = {None: [], "auto": [2 * 2 * 2 * LENGTH * 3], 1e6: [1e6]}[option]
    assert [flops * 1e12 for flops in sink.values("perf/per_device_tflops")] == approx(expected)
    assert noted("no formula") == (option is None)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_loss_rate_and_gradient_norm_are_the_trainers_own(accumulation):
    sink = Keeping()
    job = trainer(
        TelemetryCallback(**quiet(sinks=[sink], log_every_n_steps=2)),
        data=Rows(36),
        max_steps=6,
        gradient_accumulation_steps=accumulation,
        logging_strategy="steps",
        logging_steps=1,
    )
    job.train()
    logs = {row["step"]: row for row in job.state.log_history if "loss" in row}
    means = {step: (logs[step - 1]["loss"] + logs[step]["loss"]) / 2 for step in (2, 4, 6)}
    assert dict(sink.series("learning/loss")) == approx(means, abs=1e-4)
    assert dict(sink.series("learning/raw_grad_norm")) == approx({s: logs[s]["grad_norm"] for s in means})
    # A linear schedule, of which the first step has the full rate.
    assert dict(sink.series("learning/current_learning_rate")) == approx({s: (7 - s) / 6000 for s in means})
    norm = math.sqrt(sum(float(p.detach().square().sum()) for p in job.model.parameters()))
    assert sink.series("learning/param_norm")[-1] == (6, approx(norm))
    assert not sink.series("loss") and not sink.series("train_runtime")


def test_a_nan_that_the_trainers_logs_hide_is_found():
    model, passes = tiny_model(), iter(range(100))

    def spoil(module, inputs, output):
        output["loss"] = output["loss"] * (math.nan if next(passes) >= 5 else 1)

    model.register_forward_hook(spoil)
    job = trainer(TelemetryCallback(**quiet(log_every_n_steps=5)), model=model, max_steps=30)
    assert math.isfinite(job.train().training_loss)
    assert report()["findings"][0]["category"] == "divergence"


def test_trls_sft_trainer():
    trl = pytest.importorskip("trl", exc_type=ImportError)
    import datasets
    import tokenizers

    from tests.support.transformers_jobs import ARGUMENTS

    words = {str(number): number for number in range(50)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="2"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="0", eos_token="1")
    texts = [" ".join(["7"] * (2 + index % 5)) + " 1" for index in range(12)]
    sink = Keeping()
    more = {"bf16": False, "num_train_epochs": 1, "logging_strategy": "steps", "logging_steps": 3}
    job = trl.SFTTrainer(
        model=small("llama"),
        args=trl.SFTConfig(**ARGUMENTS | more),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        processing_class=tokenizer,
        callbacks=[TelemetryCallback(**quiet(sinks=[sink], log_every_n_steps=3))],
    )
    job.train()
    figures, logs = report(), [row for row in job.state.log_history if "loss" in row]
    assert (figures["status"], figures["steps"], figures["throughput"]["samples"]) == ("completed", 6, 12)
    assert figures["throughput"]["tokens"] == logs[-1]["num_tokens"] == sum(len(t.split()) for t in texts)
    assert sink.values("learning/loss") == approx([row["loss"] for row in logs], abs=1e-4)
    assert sink.values("mean_token_accuracy") == approx([row["mean_token_accuracy"] for row in logs])
    assert figures["throughput"]["tflops_per_second_per_device"] > 0


def test_a_trainer_with_a_second_model_gets_no_formula():
    job = trainer(TelemetryCallback(**quiet()), max_steps=2)
    job.teacher_model = tiny_model()
    job.train()
    assert report()["throughput"]["tflops_per_second_per_device"] is None and noted("more than one pass")
