"""Batch inference with the same callback. The writer is slow on purpose, and the summary says so."""

import json
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader

from telemetry_callbacks.lightning import TelemetryCallback


class Encoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 128)
        )

    def forward(self, inputs):
        return self.net(inputs)


class JsonWriter(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        with Path("embeddings.jsonl").open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in prediction.tolist())


if __name__ == "__main__":
    Path("embeddings.jsonl").unlink(missing_ok=True)
    trainer = pl.Trainer(
        logger=False, enable_progress_bar=False, callbacks=[TelemetryCallback(), JsonWriter()]
    )
    trainer.predict(Encoder(), DataLoader(torch.randn(32768, 256), batch_size=128), return_predictions=False)
