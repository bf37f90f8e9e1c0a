"""The trainers on a real GPU: weights, counts and losses."""

import statistics

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from telemetry_callbacks import lightning
from telemetry_callbacks.transformers import TelemetryCallback
from tests.support.accounting import report
from tests.training.real_gpu.models import DEVICE, LENGTH, OPTIONS, VOCABULARY, texts, tokens_in, weights_of

pytestmark = pytest.mark.gpu
STEPS, ROWS = 60, 8


class Words(pl.LightningModule):
    def __init__(self, mode):
        super().__init__()
        self.network = torch.nn.Sequential(
            torch.nn.Linear(LENGTH, 512), torch.nn.GELU(), torch.nn.Linear(512, 1)
        )
        self.losses = []
        if mode:
            self.network.compile(mode=mode)

    def training_step(self, batch, batch_idx):
        loss = (self.network(batch["input_ids"] / VOCABULARY) - 1).float().square().mean()
        self.losses.append(loss.detach().clone())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


@pytest.mark.parametrize(
    ("precision", "mode"), [("32-true", None), ("16-mixed", None), ("bf16-mixed", "reduce-overhead")]
)
def test_lightning_trains_the_same_and_is_counted_exactly(precision, mode):
    rows = texts(STEPS * ROWS)

    def fit(*callbacks):
        torch.manual_seed(0)
        model = Words(mode)
        pl.Trainer(
            accelerator=DEVICE,
            devices=1,
            precision=precision,
            max_epochs=1,
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        ).fit(model, DataLoader(rows, ROWS, pin_memory=True))
        return model

    watched = fit(lightning.TelemetryCallback(**OPTIONS))
    assert torch.equal(weights_of(watched), weights_of(fit()))
    throughput = report()["throughput"]
    assert (throughput["samples"], throughput["tokens"]) == (len(rows), tokens_in(rows))
    last_window = statistics.mean(map(float, watched.losses[-10:]))
    assert report()["model"]["last_loss"] == pytest.approx(last_window, rel=1e-4)


WIDTH, DEPTH = 512, 2


def llama_trainer(rows, callbacks, attention="sdpa", **arguments):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": DEPTH}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_attention_heads=8, attn_implementation=attention, use_cache=False, **sizes
    )
    arguments = transformers.TrainingArguments(
        "saved",
        num_train_epochs=1,
        per_device_train_batch_size=ROWS,
        logging_steps=10,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **arguments,
    )
    model = transformers.LlamaForCausalLM(config)
    return transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)


@pytest.mark.parametrize(
    "arguments",
    [{"bf16": True}, {"fp16": True, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}],
    ids=["bf16", "fp16"],
)
def test_hugging_face_trains_the_same_and_is_counted_exactly(arguments):
    rows = texts(STEPS * ROWS)
    # The fused kernels for attention add up their gradients in any order.
    watched, bare = (
        llama_trainer(rows, callbacks, "eager", **arguments)
        for callbacks in ([TelemetryCallback(**OPTIONS)], [])
    )
    watched.train(), bare.train()
    assert torch.equal(weights_of(watched.model), weights_of(bare.model))
    throughput = report()["throughput"]
    assert (throughput["samples"], throughput["tokens"]) == (len(rows), tokens_in(rows))
    logged = [entry["loss"] for entry in watched.state.log_history if "loss" in entry]
    assert report()["model"]["last_loss"] == pytest.approx(logged[-1], rel=1e-3)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_flops_are_counted_through_the_fused_attention_kernels(checkpointing):
    callback = TelemetryCallback(**OPTIONS, flops_per_batch="auto")
    llama_trainer(texts(STEPS * ROWS), [callback], bf16=True, gradient_checkpointing=checkpointing).train()
    multiplied = DEPTH * (4 + 6) * WIDTH**2 + WIDTH * VOCABULARY
    for_a_row = LENGTH * (6 * multiplied + 12 * DEPTH * WIDTH * LENGTH)
    throughput = report()["throughput"]
    counted = throughput["tflops_per_second_per_device"] * 1e12 / throughput["samples_per_second"]
    assert counted == pytest.approx(for_a_row, rel=0.02)
    assert 0 < throughput["mfu"] < 1


def test_a_prediction_is_a_stage_with_its_samples():
    rows = texts(10 * ROWS)
    trainer = llama_trainer(rows, [TelemetryCallback(**OPTIONS)], bf16=True)
    trainer.train()
    trainer.predict(rows[: 5 * ROWS])
    assert [(each["stage"], each["samples"]) for each in report()["stages"]] == [("predict", 5 * ROWS)]
