import copy
import csv
import pickle
import threading

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.plugins import MixedPrecision

from telemetry_callbacks import load_report
from telemetry_callbacks._core import metrics
from telemetry_callbacks.lightning import TelemetryCallback
from telemetry_callbacks.sinks import CloudLoggingSink
from tests.support.accounting import Keeping, exactly, quiet, report, spent
from tests.support.google_fakes import FakeLogging, logging_client
from tests.support.lightning_jobs import Model, Rows, loader, trainer
from tests.support.readback import tensorboard_scalars, wandb_history


def fit(model, data, validation=None, options=None, **trainer_options):
    sink = Keeping()
    ours = TelemetryCallback(**quiet(**{"sinks": [sink], "log_every_n_steps": 1, **(options or {})}))
    trainer(ours, **{"max_epochs": 1, **trainer_options}).fit(model, data, validation)
    return sink


class Linear(Model):
    """The loss is 2, and each of the five parameters has the gradient 1."""

    def training_step(self, batch, batch_idx):
        self.sleep(1)
        total = sum(parameter.sum() for parameter in self.parameters())
        return total - total.detach() + 2


def test_accumulation(clock):
    sink = fit(Linear(clock.sleep), loader(10), accumulate_grad_batches=4)
    assert sink.series("perf/total_samples") == [(1, 8), (2, 16), (3, 20)]
    assert sink.values("learning/loss") == [2, 2, 2]
    assert sink.values("perf/step_time_seconds") == [4, 4, 2]


def test_the_rate_that_was_used_and_the_norms(clock):
    class Scheduled(Linear):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}
            ]

    model = Scheduled(clock.sleep)
    sink = fit(model, loader(7), options={"log_every_n_steps": 5}, gradient_clip_val=0.5)
    assert sink.series("learning/current_learning_rate") == [(5, 0.5**4), (7, 0.5**6)]
    assert sink.values("learning/raw_grad_norm") == pytest.approx([5**0.5] * 2)
    weights = torch.cat([parameter.flatten() for parameter in model.parameters()])
    assert sink.series("learning/param_norm")[-1] == (7, pytest.approx(weights.norm().item()))
    assert sink.values("learning/parameter_count") == [5, 5]


@pytest.mark.parametrize("fused", [False, True])
def test_mixed_precision_gives_unscaled_figures(clock, fused):
    class Scaled(Linear):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), fused=fused)

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    sink = fit(Scaled(clock.sleep), loader(2), plugins=[plugin])
    assert sink.values("learning/raw_grad_norm") == pytest.approx([5**0.5] * 2)
    assert sink.values("learning/loss") == pytest.approx([2, 2])


def test_two_optimizers(clock):
    class Pair(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                clock.sleep(1)
                optimizer.zero_grad()
                self.manual_backward(self.layer.weight.sum() + 7 * self.layer.bias.sum())
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([self.layer.weight], lr=0.1), torch.optim.SGD([self.layer.bias], lr=0.2)]

    sink = fit(Pair(), loader(6), options={"log_every_n_steps": 5})
    assert sink.series("perf/total_samples") == [(6, 6), (10, 10), (12, 12)]
    assert sink.values("learning/raw_grad_norm") == [2, 2, 2]
    assert sink.values("learning/loss") == []
    assert spent() == exactly(productive=12)
    assert report()["timers"]["train/forward"]["max_seconds"] == 12


def test_lbfgs_and_skipped_steps(clock):
    class Odd(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

        def training_step(self, batch, batch_idx):
            clock.sleep(0.1)
            return self.loss(batch)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    sink = fit(Odd(), loader(5), max_epochs=2)
    assert [step for step, _ in sink.series("learning/raw_grad_norm")] == [1, 2, 3, 4, 5, 6]
    assert report()["throughput"]["samples"] == 12


def test_a_step_that_returns_none(clock):
    class Skipping(Linear):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx % 2 else loss

    assert fit(Skipping(clock.sleep), loader(4)).series("learning/loss") == [(1, 2), (3, 2)]
    assert report()["steps"] == 4


def test_the_builtin_timers(clock):
    class Parts(Model):
        def backward(self, loss):
            clock.sleep(2)
            loss.backward()

        def configure_gradient_clipping(self, *_, **__):
            clock.sleep(4)

    fit(Parts(clock.sleep, 1), loader(3, clock.sleep, 8))
    totals = {name: timer["max_seconds"] for name, timer in report()["timers"].items()}
    assert totals == {
        "train/step": 21,
        "train/data": 24,
        "train/forward": 3,
        "train/backward": 6,
        "train/optimizer": 12,
    }


class Logging(Model):
    def training_step(self, batch, batch_idx):
        self.log("mine", float(self.global_step), on_step=True, on_epoch=True)
        self.log("bar_only", 1.0, logger=False)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("score", float(self.global_step))


def test_logged_scalars_arrive_at_their_steps(clock):
    sink = fit(
        Logging(clock.sleep, 1),
        loader(5),
        loader(1),
        {"log_every_n_steps": 4},
        max_epochs=2,
        num_sanity_val_steps=1,
    )
    assert sink.series("mine_step") == [(4, 3), (8, 7), (10, 9)]
    assert sink.series("mine_epoch") == [(5, 2), (10, 7)]
    assert sink.series("score") == [(5, 5), (10, 10)]
    numeric = [record for record in sink.records if record.kind != "summary"]
    unknown = {key for record in numeric for key in record.values if not metrics.describe(key)}
    assert unknown == {"mine_step", "mine_epoch", "score"}


def test_flops_are_counted_from_a_real_step(clock):
    sink = fit(
        Model(clock.sleep, 1), loader(3), options={"flops_per_batch": "auto", "peak_flops_per_second": 64}
    )
    # Forward and the weight's gradient: twice 2 x 2 x 4 x 1.
    assert sink.values("perf/mfu") == [0.5] * 3


def test_values_read_back_from_three_vendors(clock, tmp_path):
    import wandb

    logger = WandbLogger(save_dir=tmp_path, offline=True)
    with FakeLogging() as server:
        cloud = CloudLoggingSink(client=lambda: logging_client(server.port))
        options = {
            "sinks": ["tensorboard", "wandb", cloud],
            "log_every_n_steps": 4,
            "close_timeout_seconds": 120,
        }
        fit(Logging(clock.sleep, 0.5), loader(10), options=options, logger=logger, log_every_n_steps=1)
        wandb.finish()
        entries = server.payloads("telemetry_run")
    key, expected = "perf/samples_per_sec", [(4, 4), (8, 4), (10, 4)]
    assert tensorboard_scalars("telemetry/run/tensorboard")[key] == expected
    rows = wandb_history(tmp_path)
    assert [(row["telemetry/step"], row[key]) for row in rows if key in row] == expected
    assert [row["mine_step"] for row in rows if "mine_step" in row] == list(range(10))
    assert [(entry["step"], entry["values"][key]) for entry in entries if key in entry["values"]] == expected


def test_the_logger_sink_gets_every_window(clock):
    logger = CSVLogger("csv")
    fit(
        Model(clock.sleep, 0.5),
        loader(7),
        options={"sinks": ["logger"], "log_every_n_steps": 5},
        logger=logger,
    )
    with open(logger.experiment.metrics_file_path) as file:
        rates = [row["perf/samples_per_sec"] for row in csv.DictReader(file)]
    assert [float(rate) for rate in rates if rate] == [4, 4]


class Dropping(Model):
    def loss(self, batch):
        return super().loss((torch.nn.functional.dropout(batch[0], 0.5), batch[1]))


@pytest.mark.parametrize("workers", [0, 2])
def test_weights_and_random_state_are_bit_identical(workers):
    def final(*callbacks):
        pl.seed_everything(1, verbose=False)
        model = Dropping()
        fitter = trainer(*callbacks, max_epochs=2, accumulate_grad_batches=2)
        data = torch.utils.data.DataLoader(Rows(24), 2, shuffle=True, num_workers=workers)
        fitter.fit(model, data, loader(2))
        return [*model.state_dict().values(), torch.get_rng_state()]

    ours = TelemetryCallback(
        log_every_n_steps=2, flops_per_batch="auto", tokens_per_batch=lambda b: b[0].ne(0).sum()
    )
    assert all(map(torch.equal, final(), final(ours)))
    assert report(ours.run_dir.rpartition("/")[2])["throughput"]["tokens"] == 2 * 24 * 4


def test_the_training_thread_reads_no_tensor_and_meets_no_barrier(monkeypatch):
    reads = []

    def spying(name):
        original = getattr(torch.Tensor, name)

        def spy(self, *args):
            if threading.current_thread() is threading.main_thread():
                reads.append(name)
            return original(self, *args)

        return spy

    for name in ("item", "__float__", "tolist", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, spying(name))
    monkeypatch.setattr(
        "telemetry_callbacks._platform.timers.TimerTap.barrier", lambda *_: reads.append("barrier")
    )

    def saving(folder):
        return ModelCheckpoint(folder, every_n_train_steps=10, save_top_k=-1)

    trainer(saving("bare"), max_epochs=1, enable_checkpointing=True).fit(Model(), loader(100))
    without, ours = list(reads), TelemetryCallback(**quiet(log_every_n_steps=50))
    trainer(ours, saving("watched"), max_epochs=1, enable_checkpointing=True).fit(Model(), loader(100))
    report = load_report(ours.run_dir).to_dict()
    assert report["checkpoints"]["saves"] == 10 and report["model"]["last_loss"] > 0
    assert reads == without * 2


def test_the_trainer_can_be_copied_during_the_fit_and_is_left_as_found():
    class Copying(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            copy.deepcopy(trainer.profiler)
            assert type(pickle.loads(pickle.dumps(trainer.profiler))) is type(trainer.profiler)
            assert pickle.loads(pickle.dumps(trainer.callbacks[0])).state_dict() == {}

    def shadows(fitter):
        parts = (fitter.profiler, fitter.strategy, fitter.fit_loop, fitter._checkpoint_connector)
        return [name for part in parts for name in vars(part) if callable(getattr(type(part), name, None))]

    fitter = trainer(TelemetryCallback(**quiet()), Copying(), max_epochs=1)
    fitter.fit(Model(), loader(2))
    assert shadows(fitter) == []
    assert not [
        thread for thread in threading.enumerate() if thread.name in ("telemetry-pump", "telemetry-journal")
    ]


def test_samples_are_counted_when_dataloader_iter_runs_out_inside_a_step():
    class Pairs(Model):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0]) + self.loss(next(dataloader_iter)[0])

    assert fit(Pairs(), loader(5), max_epochs=3).values("perf/total_samples") == [4, 8, 12, 16, 20, 24]


def test_a_raw_optimizer_gets_a_note_and_a_reused_loss_its_own_values():
    class Manual(Model):
        automatic_optimization, wrapped, total = False, True, torch.zeros(())

        def training_step(self, batch, batch_idx):
            self.optimizers(use_pl_optimizer=self.wrapped).step()
            return self.total.add_(1)

    assert fit(Manual(), loader(3)).values("learning/loss") == [1, 2, 3]
    Manual.wrapped = False
    fit(Manual(), loader(3))
    assert any("`global_step` never moved" in note for note in report()["notes"])


def test_lazy_parameters_are_counted():
    model = Model()
    model.layer = torch.nn.LazyLinear(1)
    assert fit(model, loader(2)).values("learning/parameter_count") == [5, 5]


def test_a_second_callback_stands_down(caplog):
    class Second(TelemetryCallback):
        state_key = "second"

    off = TelemetryCallback(enabled=False)
    fitter = trainer(off, TelemetryCallback(**quiet()), Second(**quiet(run_name="second")), max_epochs=1)
    fitter.fit(Model(), loader(3))
    assert report()["steps"] == 3 and "already has" in caplog.text
    assert not {"start", "stop", "profile"} & vars(fitter.profiler).keys()


def test_dynamo_traces_none_of_our_code_inside_a_compiled_step():
    sink = Keeping()
    ours = TelemetryCallback(**quiet(sinks=[sink], log_every_n_steps=5))

    class Manual(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            with ours.timers("loss"):
                loss = self.loss(batch)
            ours.record({"seen": 1.0})
            ours.state_dict()  # drains the timeline, as the worker may at any moment
            self.manual_backward(loss)
            self.optimizers().step()

    torch.compiler.reset()
    trainer(ours, max_epochs=1).fit(torch.compile(Manual(), backend="eager"), loader(10))
    torch.compiler.reset()
    assert sink.series("seen") == [(5, 1), (10, 1)]
    assert len(sink.series("learning/raw_grad_norm")) == len(sink.series("timers/loss/max_seconds")) == 2
