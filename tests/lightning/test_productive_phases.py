"""An RL loop written in Lightning, with its rollouts in a hook, in the loader or in the step."""

import pytest
import torch

from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.accounting import exactly, quiet, report, spent
from tests.support.lightning_jobs import Model, loader, trainer


@pytest.mark.parametrize("place", ["hook", "loader", "step"])
def test_a_rollout_is_productive_wherever_it_runs(clock, place):
    telemetry = TelemetryCallback(**quiet())

    def collect(here):
        if here == place:
            with telemetry.phase("rollout", productive=True):
                clock.sleep(5)

    class Experience(torch.utils.data.IterableDataset):
        def __iter__(self):
            collect("loader")
            yield from loader(6)

    class Agent(Model):
        def on_train_epoch_start(self):
            collect("hook")

        def training_step(self, batch, batch_idx):
            if batch_idx == 0:
                collect("step")
            clock.sleep(0.1)
            return self.loss(batch)

    trainer(telemetry, max_epochs=3).fit(Agent(), torch.utils.data.DataLoader(Experience(), batch_size=None))
    assert spent() == exactly(productive=16.8)
    assert report()["timers"]["train/rollout"]["max_seconds"] == pytest.approx(15)
