"""The last whole save is the step that Lightning's own checkpoint holds."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint

from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.accounting import quiet, report
from tests.support.lightning_jobs import Model, SlowDisk, loader, trainer
from tests.support.loops import Crash


@pytest.mark.parametrize(
    ("saver", "accumulated", "saved"),
    [
        (lambda: ModelCheckpoint("saves", every_n_train_steps=15), 1, 15),
        (lambda: ModelCheckpoint("saves", every_n_train_steps=15), 2, 15),
        (lambda: ModelCheckpoint("saves"), 1, 20),
        (lambda: OnExceptionCheckpoint("saves"), 1, 27),
    ],
)
def test_a_fit_that_fails_at_step_27(clock, saver, accumulated, saved):
    def crash(trainer, *_):
        if trainer.global_step == 27:
            raise Crash

    callbacks = TelemetryCallback(**quiet()), saver(), LambdaCallback(on_train_batch_start=crash)
    options = {"enable_checkpointing": True, "accumulate_grad_batches": accumulated, "max_steps": 40}
    with pytest.raises(Crash):
        job = trainer(*callbacks, plugins=[SlowDisk(lambda: clock.sleep(0.5))], **options)
        job.fit(Model(clock.sleep, step=1 / accumulated), loader(10 * accumulated))
    figures = report()
    [checkpoint] = Path("saves").iterdir()
    assert figures["checkpoints"]["last_step"] == torch.load(checkpoint)["global_step"] == saved
    assert figures["progress"]["remaining_steps"] == 40 - saved
    worth = {finding["category"]: finding["seconds"] for finding in figures["findings"]}
    assert worth.get("unsaved_work", 0) == pytest.approx(27 - saved)
