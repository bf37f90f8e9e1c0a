import threading
import time
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.accounting import Keeping, assert_close, exactly, quiet, report, spent
from tests.support.clocks import ScriptedDevice
from tests.support.lightning_jobs import Model, SlowDisk, loader, trainer


def callback(**options):
    return TelemetryCallback(**quiet(**options))


@pytest.mark.parametrize("profiler", [None, "simple"])
@pytest.mark.parametrize("weights_only", [False, True])
def test_planted_costs_exactly(clock, profiler, weights_only):
    saver = ModelCheckpoint("saved", every_n_train_steps=5, save_weights_only=weights_only)
    fitter = trainer(
        callback(), saver, max_epochs=2, enable_checkpointing=True, num_sanity_val_steps=1, profiler=profiler,
        val_check_interval=0.5, plugins=[SlowDisk(lambda: clock.sleep(1))],
    )  # fmt: skip
    fitter.fit(Model(clock.sleep, 0.1, 0.2), loader(10, clock.sleep, 0.05), loader(2, clock.sleep, 0.3))
    assert spent() == exactly(productive=2, data_loading=1, checkpoint_save=4, evaluation=9 * 0.5)
    figures = report()
    assert (figures["status"], figures["steps"]) == ("completed", 20)
    assert not [note for note in figures["notes"] if "Lightning" in note]
    assert figures["input"]["validation"]["blocked_avg_seconds"] == pytest.approx(0.3)
    assert figures["input"]["train"]["batches_per_sec"] == pytest.approx(1 / 0.15)
    if profiler:
        assert isinstance(fitter.profiler, SimpleProfiler)
        assert len(fitter.profiler.recorded_durations["run_training_batch"]) == 20


def test_planted_costs_with_real_sleeps():
    slept = Counter()

    def sleeper(category):
        def sleep(seconds):
            began = time.perf_counter()
            time.sleep(seconds)
            slept[category] += time.perf_counter() - began

        return sleep

    class Planted(Model):
        def validation_step(self, batch, batch_idx):
            sleeper("evaluation")(0.3)

    disk = SlowDisk(lambda: sleeper("checkpoint_save")(0.8))
    fitter = trainer(callback(), max_epochs=2, enable_checkpointing=True, plugins=[disk])
    fitter.fit(Planted(sleeper("productive"), 0.2), loader(8, sleeper("data_loading"), 0.08), loader(2))
    figures = report()
    assert_close(figures, slept)
    assert figures["seconds"]["other"] < 0.02 * figures["wall_seconds"]


def test_transfer_hooks_count_exactly_once(clock):
    class Moving(Model):
        def on_before_batch_transfer(self, batch, index):
            clock.sleep(0.01)
            return batch

        def transfer_batch_to_device(self, batch, device, index):
            clock.sleep(0.02)
            return batch

        def on_after_batch_transfer(self, batch, index):
            clock.sleep(0.04)
            return batch

    trainer(callback(), max_epochs=1).fit(Moving(clock.sleep, 1), loader(10), loader(1))
    assert spent() == exactly(productive=10, data_loading=0.7, evaluation=0.07)
    assert report()["input"]["train"]["transfer_avg_seconds"] == pytest.approx(0.07)


class Stream(IterableDataset):
    def __init__(self, clock, start=0.0, item=0.0):
        self.clock, self.start, self.item = clock, start, item

    def __iter__(self):
        self.clock.sleep(self.start)
        return self.rows()

    def rows(self):
        for _ in range(8):
            self.clock.sleep(self.item)
            yield torch.ones(4), torch.ones(1)


def test_a_loader_of_unknown_length_that_is_slow_to_start(clock):
    trainer(callback(), max_epochs=3).fit(Model(clock.sleep, 0.5), DataLoader(Stream(clock, 1, 0.1), 2))
    assert spent() == exactly(productive=6, data_loading=3 + 2.4)
    assert report()["throughput"]["samples"] == 24


def test_combined_loaders(clock):
    class Two(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["a"], batch_idx)

    both = CombinedLoader(
        {"a": loader(4, clock.sleep, 0.1), "b": loader(2, clock.sleep, 0.2)}, "max_size_cycle"
    )
    trainer(callback(), max_epochs=1).fit(Two(clock.sleep, 1), both)
    assert spent() == exactly(productive=4, data_loading=1.2)


def test_a_step_that_takes_the_iterator(clock):
    class Pulling(Model):
        def training_step(self, dataloader_iter):
            losses = [self.loss(next(dataloader_iter)[0]) for _ in range(2)]
            clock.sleep(1)
            return sum(losses)

    trainer(callback(), max_epochs=2).fit(Pulling(), loader(6, clock.sleep, 0.25))
    assert spent() == exactly(productive=6, data_loading=3)
    assert (report()["steps"], report()["throughput"]["samples"]) == (6, 24)


@pytest.mark.parametrize("ours_first", [True, False])
def test_other_callbacks_are_other_in_any_order(clock, ours_first):
    class Slow(pl.Callback):
        def on_train_batch_start(self, *_):
            clock.sleep(0.25)

        on_train_batch_end = on_train_epoch_start = on_train_batch_start

    callbacks = [callback(), Slow()][:: 1 if ours_first else -1]
    trainer(*callbacks, max_epochs=1).fit(Model(clock.sleep, 1), loader(4))
    assert spent() == exactly(productive=4, other=1.75, training_preparation=0.5)


def test_only_the_blocking_part_of_an_asynchronous_save_counts(clock):
    may_write = threading.Event()

    class Draining(AsyncCheckpointIO):
        def teardown(self):
            clock.sleep(3)
            may_write.set()
            super().teardown()

    disk = Draining(SlowDisk(may_write.wait))
    saver = ModelCheckpoint("saved", every_n_train_steps=2, save_top_k=-1)
    trainer(callback(), saver, max_epochs=1, enable_checkpointing=True, plugins=[disk]).fit(
        Model(clock.sleep, 1), loader(6)
    )
    assert spent() == exactly(productive=6, checkpoint_save=3)


def test_throughput_is_constant_over_many_epochs(clock):
    sink = Keeping()
    fitter = trainer(callback(sinks=[sink], log_every_n_steps=7), max_epochs=200)
    fitter.fit(Model(clock.sleep, 0.4, 3), loader(2, clock.sleep, 0.1), loader(1))
    assert set(sink.values("perf/samples_per_sec")) == {4}
    assert sink.values("perf/epoch") == list(range(200))
    assert set(sink.values("perf/epoch_samples")) == {4}
    assert sink.values("perf/epoch_seconds") == pytest.approx([4] * 200)


def test_queued_device_work_is_never_data_wait(clock):
    device = ScriptedDevice(clock)
    ours = callback()

    class OnDevice(Model):
        def on_train_start(self):
            ours._training._devices.use(device)

        def training_step(self, batch, batch_idx):
            device.launch(0.02)
            return self.loss(batch)

        def backward(self, loss):
            device.launch(0.03)
            loss.backward()

        def on_train_end(self):
            assert device.syncs == 0
            device.synchronize()

    trainer(ours, max_epochs=1).fit(OnDevice(), loader(100, clock.sleep, 0.005))
    assert spent() == exactly(productive=5, data_loading=0.005)
    timers = {name: timer["max_seconds"] for name, timer in report()["timers"].items()}
    assert (timers["train/forward"], timers["train/backward"]) == pytest.approx((2, 3))


def test_recompilation_is_told_from_a_stall(clock):
    def compiler(graph, inputs):
        clock.sleep(30)
        return graph.forward

    class Compiled(Model):
        def training_step(self, batch, batch_idx):
            clock.sleep(21 if batch_idx == 15 else 1)
            return loss([part[:1] for part in batch] if batch_idx >= 12 else batch)

    model = Compiled()
    loss = torch.compile(model.loss, backend=compiler, dynamic=False)
    trainer(callback(), max_epochs=1).fit(model, loader(20))
    assert spent() == exactly(productive=20, compilation=60, stall=20)


def test_without_profiler_actions_hooks_stand_in_and_the_report_says_so(clock, monkeypatch):
    monkeypatch.setattr("telemetry_callbacks.lightning._fit.tap_profiler", lambda *_: None)
    trainer(callback(), max_epochs=1).fit(Model(clock.sleep, 1), loader(10, clock.sleep, 0.5))
    assert spent()["productive"] == 9
    assert "data_loading" not in spent()
    assert any("input wait is inside `other`" in note for note in report()["notes"])


@pytest.mark.gpu
def test_on_a_gpu_queued_work_is_productive():
    class Heavy(Model):
        def training_step(self, batch, batch_idx):
            torch.cuda._sleep(100_000_000)
            return self.loss(batch)

    trainer(callback(), accelerator="cuda", devices=1, max_epochs=1).fit(
        Heavy(), loader(40, time.sleep, 0.005)
    )
    assert spent()["data_loading"] < 0.05 * spent()["productive"]


def test_starting_the_validation_loader_is_evaluation(clock):
    class SlowToStart(list):
        def __iter__(self):
            clock.sleep(3)
            return super().__iter__()

    validation = type("Slow", (DataLoader,), {"__iter__": lambda self: iter(SlowToStart([0]))})(range(1))
    fitter = trainer(callback(), max_epochs=2, num_sanity_val_steps=1)
    fitter.fit(Model(clock.sleep, 1), loader(2), validation)
    assert spent().keys() <= {"productive", "evaluation", "training_preparation"}
    assert spent()["evaluation"] >= 9
    assert report()["input"]["validation"]["first_batch_min_seconds"] == 3


@pytest.mark.parametrize("schedule", [{0: 8, 1: 1}, {0: 1, 1: 8}, {0: 7}])
def test_a_changing_accumulation_is_no_badput(clock, schedule):
    fitter = trainer(callback(), pl.callbacks.GradientAccumulationScheduler(schedule), max_epochs=2)
    fitter.fit(Model(clock.sleep, 0.5), loader(16))
    assert spent() == exactly(productive=16)
    assert report()["throughput"]["samples_per_second"] == pytest.approx(4)


def test_resuming_where_a_validation_was_due_opens_no_evaluation(clock):
    class Dawdling(Model):
        def on_train_batch_end(self, *_):
            clock.sleep(1)

    saver = ModelCheckpoint("saved", "last", every_n_train_steps=4)
    options = {"val_check_interval": 4, "enable_checkpointing": True}
    trainer(saver, max_steps=5, **options).fit(Model(), loader(20), loader(1))
    trainer(callback(), max_steps=8, **options).fit(
        Dawdling(clock.sleep, 1, 2), loader(20), loader(1), ckpt_path="saved/last.ckpt"
    )
    assert spent()["other"] == 4
    assert report()["input"]["validation"].get("first_batch_max_seconds", 0) == 0
