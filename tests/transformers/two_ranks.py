"""Under torchrun. In each fit, rank 1 is slow in the place that the run is named for."""

import itertools
import json
import os
from pathlib import Path

import torch

from telemetry_callbacks.transformers import TelemetryCallback
from tests.session.distributed import stopwatch
from tests.support.accounting import QUIET
from tests.support.transformers_jobs import Rows, nothing, tiny_model, trainer

RANK, STEPS = int(os.environ["RANK"]), 20


def delay(kind, calls_a_step):
    calls = itertools.count()
    return lambda: stopwatch.sleep(
        0.08 * RANK / calls_a_step, min(next(calls) // calls_a_step, STEPS - 1), kind
    )


def fit(cause, *callbacks):
    job = trainer(
        *callbacks,
        model=tiny_model(delay(cause, 2) if cause == "compute" else nothing),
        data=Rows(8 * STEPS, delay(cause, 4) if cause == "data" else nothing),
        evaluation=Rows(8),
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        eval_strategy="epoch",
        save_strategy="epoch",
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
    )
    loss = job.train().training_loss
    return loss, [parameter.sum().item() for parameter in job.model.parameters()]


results = {"bare": fit("none")}
for cause in ("data", "compute"):
    results[cause] = fit(cause, TelemetryCallback(**QUIET, run_name=cause, log_every_n_steps=10))
    stopwatch.save(cause)
Path(f"results-{RANK}.json").write_text(json.dumps(results))
torch.distributed.destroy_process_group()
