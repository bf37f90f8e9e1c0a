"""A Lightning fit with slow input, accumulation, validation and checkpoints. Arguments: port, crash step."""

import os
import sys
import time
from functools import partial

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from telemetry_callbacks.lightning import TelemetryCallback
from telemetry_callbacks.sinks import CloudLoggingSink
from tests.support.google_fakes import RESOURCE, logging_client

PORT, CRASH_STEP = map(int, sys.argv[1:])


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.015)
        return torch.ones(2)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        if self.global_step == CRASH_STEP:
            raise RuntimeError("crash")
        time.sleep(0.04)
        return self.layer(batch).mean()

    def validation_step(self, batch, index):
        time.sleep(0.05)

    def on_save_checkpoint(self, checkpoint):
        time.sleep(0.2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


sink = CloudLoggingSink(client=partial(logging_client, PORT), resource=RESOURCE)
trainer = lightning.Trainer(
    callbacks=[
        ModelCheckpoint("checkpoints", filename="latest", enable_version_counter=False),
        TelemetryCallback(run_name="job", sinks=[sink], html_report=False, print_summary=False),
    ],
    accelerator="cpu",
    max_epochs=3,
    accumulate_grad_batches=2,
    limit_val_batches=2,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
loader = torch.utils.data.DataLoader(SlowData())
saved = "checkpoints/latest.ckpt"
trainer.fit(Model(), loader, loader, ckpt_path=saved if os.path.exists(saved) else None)
