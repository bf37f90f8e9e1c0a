"""Trainers that we do not know get right figures, or a plain statement of what is missing."""

import torch
import transformers
from pytest import approx, mark

from telemetry_callbacks import load_report
from telemetry_callbacks.transformers import TelemetryCallback
from tests.support.accounting import exactly, quiet, report, spent
from tests.support.transformers_jobs import tiny_model, trainer


def summary():
    return " ".join(str(load_report("telemetry/run")).split())


def test_an_overridden_step_that_generates_now_and_then(clock):
    class Distilling(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            if self.state.global_step % 7 == 2:
                model.eval().generate(inputs["input_ids"][:, :2], max_new_tokens=2, min_new_tokens=2)
            return super().training_step(model, inputs, *args)

    model = tiny_model(lambda: clock.sleep(0.1), lambda: clock.sleep(1))
    trainer(TelemetryCallback(**quiet()), model=model, kind=Distilling, max_steps=14).train()
    assert spent() == exactly(productive=5.4)
    assert report()["timers"]["train/rollout"]["max_seconds"] == approx(4)
    assert "Distilling overrides training_step" in summary()


@mark.parametrize("fetched", [2, 8])
def test_a_trainer_that_fetches_more_than_it_trains_on_gets_no_sure_count(fetched):
    class Slicing(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, fetched)

        def _prepare_inputs(self, inputs):
            return {name: rows[:2] for name, rows in inputs.items()}

    trainer(TelemetryCallback(**quiet()), kind=Slicing, max_steps=4).train()
    assert report()["throughput"]["guessed"] == ([] if fetched == 2 else ["samples", "tokens"])
    assert ("Slicing fetches 8 rows for a batch of 2" in summary()) is (fetched == 8)


def test_work_in_an_overridden_fetch_is_owned_up_to():
    class Prefetching(transformers.Trainer):
        def get_batch_samples(self, *args):
            return super().get_batch_samples(*args)

    trainer(TelemetryCallback(**quiet()), kind=Prefetching, max_steps=2).train()
    assert "Prefetching overrides get_batch_samples" in summary()


def test_a_loop_of_its_own_that_tells_only_of_each_steps_end(clock):
    """As TRL's PPO does, in the releases that have it."""

    class OwnLoop(transformers.Trainer):
        def train(self):
            hooks, self.state.max_steps = self.callback_handler, 6
            hooks.on_train_begin(self.args, self.state, self.control)
            for _ in range(6):
                self.model.eval().generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=1)
                clock.sleep(0.5)
                self.state.global_step += 1
                hooks.on_step_end(self.args, self.state, self.control)
                self._save_checkpoint(self.model, None)
            hooks.on_train_end(self.args, self.state, self.control)

        def _save_checkpoint(self, *_):
            clock.sleep(0.25)

    model = tiny_model(on_evaluating=lambda: clock.sleep(1))
    trainer(TelemetryCallback(**quiet()), model=model, kind=OwnLoop).train()
    figures = report()
    assert spent() == exactly(productive=9, checkpoint_save=1.5)
    assert figures["timers"]["train/rollout"]["max_seconds"] == approx(6)
    assert (figures["steps"], figures["throughput"]["samples"]) == (6, None)
    assert "OwnLoop does not call training_step" in summary() and "Goodput at most" in summary()
