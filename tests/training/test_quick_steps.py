"""What is done differently when steps come faster than anything reads them."""

import itertools
import math

import pytest
import torch

from telemetry_callbacks import Telemetry
from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.accounting import Keeping, quiet
from tests.support.lightning_jobs import Model, loader, trainer
from tests.support.sinks import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def windows_of(sink):
    return [record.values for record in sink.records if "learning/loss" in record.values]


def test_recorded_tensors_of_any_kind_keep_their_means():
    sink, total = Keeping(), torch.zeros((), requires_grad=True)
    with Telemetry(**quiet(sinks=[sink], log_every_n_steps=300)) as telemetry:
        for step in range(900):
            with telemetry.step(step), torch.inference_mode(step % 7 == 0):
                values = {"loss": total + step, "half": torch.tensor([step % 2], dtype=torch.bfloat16)}
                telemetry.record(values | {"pair": torch.ones(2), "turn": torch.tensor(1j)})
    windows = windows_of(sink)
    assert [window["learning/loss"] for window in windows] == [149.5, 449.5, 749.5]
    assert [window["half"] for window in windows] == [0.5] * 3
    assert not {"pair", "turn"} & set().union(*windows)


def test_a_trainers_losses_keep_their_means():
    class Counting(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * 0 + batch_idx

    sink = Keeping()
    ours = TelemetryCallback(**quiet(sinks=[sink], log_every_n_steps=200))
    trainer(ours, max_epochs=1).fit(Counting(), loader(600))
    assert [window["learning/loss"] for window in windows_of(sink)] == [99.5, 299.5, 499.5]


class Gathering(Keeping):
    def _may_gather_figures(self):
        return True


def test_figures_gather_in_an_older_job_but_alerts_and_checkpoints_wait_for_nothing(monkeypatch):
    monkeypatch.setattr("telemetry_callbacks._session.live_run.unhurried_pause", lambda age: 1000.0)
    patient, prompt, steps = Gathering(), Keeping(), itertools.count()

    def train_a_window(telemetry, loss=1.0):
        seen = len(windows_of(prompt))
        for step in itertools.islice(steps, 2):
            with telemetry.step(step):
                telemetry.record({"loss": loss})
        with telemetry.phase("pause"):  # a loop's window ends only when it goes on
            wait_until(lambda: len(windows_of(prompt)) > seen)

    options = quiet(sinks=[patient, prompt], log_every_n_steps=2, upload_interval_seconds=4000)
    with Telemetry(**options) as telemetry:
        for _ in range(4):
            train_a_window(telemetry)
        assert len(windows_of(patient)) < 4
        telemetry.state_dict()
        wait_until(lambda: len(windows_of(patient)) == 4)
        train_a_window(telemetry, math.nan)
        wait_until(lambda: any(record.kind == "event" for record in patient.records))
        train_a_window(telemetry)
    assert [record.step for record in patient.records] == [record.step for record in prompt.records]
