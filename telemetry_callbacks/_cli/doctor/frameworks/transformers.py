"""Runs the doctor's job with Hugging Face's `Trainer`."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from ....transformers import TelemetryCallback
from ..bench import BATCH_SIZE, PlantedJob
from .torch import find_device, make_batch, make_network, weights_of

__all__ = ["find_device", "train"]


class _Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, job: PlantedJob) -> None:
        super().__init__()
        self.job, self.network = job, make_network()

    def forward(self, features: Any) -> Any:
        self.job.compute()
        return {"loss": self.network(features).square().mean()}


def train(job: PlantedJob) -> bytes:
    model, batch = _Model(job), make_batch(job)

    def collate(_: Any) -> Any:
        job.fetch()
        return {"features": batch}

    class Trainer(transformers.Trainer):  # type: ignore[misc]
        """A trainer whose save takes the planted time."""

        def save_model(self, *args: Any, **kwargs: Any) -> None:
            job.save()
            super().save_model(*args, **kwargs)

    arguments = transformers.TrainingArguments(
        output_dir="doctor",
        use_cpu=job.bench.device.cuda_index is None,
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=1,
        optim="sgd",
        save_strategy="epoch" if job.save_seconds else "no",
        logging_strategy="no",
        # The filter waits for the device in every step, and the batch is there already.
        logging_nan_inf_filter=False,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
    )
    callbacks = [TelemetryCallback(**job.options)] if job.is_watched else []
    Trainer(model, arguments, collate, range(job.steps * BATCH_SIZE), callbacks=callbacks).train()
    return weights_of(model)
