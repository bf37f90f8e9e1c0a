"""Stages on two ranks, under torchrun. Rank 1's input is slow where a run is named "slow"."""

import os
import time

import torch

from telemetry_callbacks import lightning, transformers
from tests.support import lightning_jobs, transformers_jobs
from tests.support.accounting import QUIET

RANK = int(os.environ["RANK"])


class Predicting(lightning_jobs.Model):
    def predict_step(self, batch, batch_idx):
        time.sleep(0.02)
        return self.layer(batch[0])


def lightning_trainer(name, **options):
    callback = lightning.TelemetryCallback(**QUIET, run_name=name, log_every_n_steps=10)
    return lightning_jobs.trainer(callback, devices=2, strategy="ddp", **options)


def rows(count, size, on_item=lambda: None):
    return torch.utils.data.DataLoader(lightning_jobs.Rows(count, on_item), size)


lightning_trainer("slow").predict(Predicting(), rows(120, 2, lambda: time.sleep(0.015 * RANK)))
# Rank 0 gets one batch more than rank 1, or a larger last one.
lightning_trainer("one-more").predict(Predicting(), rows(8 * 20 + 1, 4))
lightning_trainer("larger-last").predict(Predicting(), rows(8 * 20 + 3, 4))

job, model = lightning_trainer("beside", max_epochs=1), Predicting()
job.validate(model, rows(24, 2))
job.fit(model, rows(40, 2))
job.predict(model, rows(16, 2))

callback = transformers.TelemetryCallback(**QUIET, run_name="padded")
transformers_jobs.trainer(callback, ddp_backend="gloo").predict(transformers_jobs.Rows(21))
torch.distributed.destroy_process_group()
