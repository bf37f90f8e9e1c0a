"""Samples, tokens, FLOPs, saves and losses in the jobs that people really run."""

import random

import pytest
import torch
from lightning.pytorch.callbacks import Callback
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from telemetry_callbacks import Telemetry
from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.accounting import Keeping, quiet, report
from tests.support.lightning_jobs import Model, SlowDisk, loader, trainer


class AnyBatch(Model):
    def training_step(self, batch, batch_idx):
        self.sleep(self.step_seconds)
        return self.layer(torch.ones(4)).sum()


def fit(data, model=None, *callbacks, settings=None, **options):
    settings = {"max_epochs": 1, **(settings or {})}
    trainer(TelemetryCallback(**quiet(**options)), *callbacks, **settings).fit(model or AnyBatch(), data)
    return report()


def collated(collate, batches=5, size=8, known_size=True):
    rows = list(range(batches * size))
    if known_size:
        return DataLoader(rows, size, collate_fn=collate)
    return DataLoader(rows, batch_sampler=[rows[i : i + size] for i in rows[::size]], collate_fn=collate)


def guesses(figures):
    return [note for note in figures["notes"] if "If that is wrong" in note]


def test_the_time_between_steps_is_in_the_rates(clock):
    class Slow(Callback):
        def on_train_batch_end(self, *_):
            clock.sleep(0.012)

    sink = Keeping()
    figures = fit(loader(200, size=8), Model(clock.sleep, 0.03), Slow(), sinks=[sink])
    assert figures["throughput"]["samples_per_second"] == pytest.approx(8 / 0.042, rel=0.01)
    assert sink.values("perf/samples_per_sec") == pytest.approx([8 / 0.042] * 4, rel=0.01)


@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
def test_batches_of_none_are_no_samples(clock):
    data = collated(lambda rows: None if rows[0] // 8 % 5 == 0 else torch.zeros(8, 4), 20)
    figures = fit(data, AnyBatch(clock.sleep, 0.1))
    assert (figures["steps"], figures["throughput"]["samples"]) == (16, 128)
    assert figures["seconds"]["productive"] == pytest.approx(1.6)
    assert not [note for note in figures["notes"] if "profiler" in note]


def test_a_loop_may_skip_batches_of_none():
    with Telemetry(**quiet()) as telemetry:
        batches = filter(None, telemetry.track([[1.0] * 8, None, [1.0] * 8, None]))
        for step, _ in enumerate(batches):
            with telemetry.step(step):
                pass
    assert report()["throughput"]["samples"] == 16


def image(row):
    return torch.zeros(3, 10 + row % 3, 12)


BATCHES = {
    "detection": lambda rows: ([image(r) for r in rows], [{"boxes": torch.zeros(3, 4)} for _ in rows]),
    "zipped": lambda rows: tuple(zip(*[(image(r), torch.zeros(r % 4, 5)) for r in rows], strict=True)),
    "records": lambda rows: [{"image": image(r), "id": r} for r in rows],
    "images and labels": lambda rows: ([image(r) for r in rows], list(rows)),
    "two views": lambda rows: ([torch.zeros(len(rows), 3, 4)] * 2, torch.zeros(len(rows))),
    "two inputs": lambda rows: [[torch.zeros(len(rows), 3)] * 2, [torch.zeros(len(rows), 1)] * 2],
    "texts": lambda rows: {"text": [str(r) for r in rows]},
    "nested": lambda rows: torch.nested.nested_tensor([torch.zeros(r % 8 + 1, 2) for r in rows]),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("known_size", [True, False])
@pytest.mark.parametrize("kind", BATCHES)
def test_samples_of_odd_batches(kind, known_size):
    figures = fit(collated(BATCHES[kind], known_size=known_size), tokens_per_batch=36)
    assert (figures["throughput"]["samples"], figures["throughput"]["tokens"]) == (40, 180)
    assert not (known_size and guesses(figures))
    assert not [note for note in figures["notes"] if "failed" in note]


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: (torch.zeros(35, len(rows)), torch.zeros(35, len(rows))),
        lambda rows: {"patches": torch.zeros(100, 6), "labels": torch.zeros(len(rows))},
        lambda rows: [image(row) for row in rows],
    ],
)
def test_the_loaders_batch_size_settles_which_axis_it_is(collate):
    figures = fit(DataLoader(range(43), 8, collate_fn=collate))
    assert (figures["throughput"]["samples"], guesses(figures)) == (43, [])


@pytest.mark.parametrize("size", [1, 2])
def test_a_pair_of_fields_is_no_batch_of_two(size):
    assert fit(DataLoader([(torch.zeros(4), torch.zeros(4))] * 5, size))["throughput"]["samples"] == 5


def test_a_guess_is_called_one():
    assert guesses(fit(collated(lambda rows: torch.zeros(2 * len(rows), 4))))


@pytest.mark.parametrize("combine", [list, lambda loaders: dict(zip("ab", loaders, strict=True))])
def test_combined_loaders_add_up(combine):
    figures = fit(combine([loader(5, size=8), loader(5, size=4)]))
    assert (figures["throughput"]["samples"], guesses(figures)) == (60, [])


def padded(rows):
    mask = (torch.arange(10) <= torch.tensor(rows)[:, None] % 8).long()
    return {"input_ids": torch.ones_like(mask), "attention_mask": mask}


@pytest.mark.parametrize("accumulation", [1, 2])
def test_tokens_and_padding_come_from_the_mask(clock, accumulation):
    settings = {"accumulate_grad_batches": accumulation}
    figures = fit(collated(padded, 40), AnyBatch(clock.sleep, 1.0), settings=settings)
    assert figures["throughput"]["tokens"] == 40 * 36
    assert figures["throughput"]["padding_fraction"] == pytest.approx(0.55)
    assert "padding" in [finding["category"] for finding in figures["findings"]]


def test_without_a_mask_tokens_are_the_ids():
    figures = fit(collated(lambda rows: ({"input_ids": torch.ones(8, 10)}, torch.zeros(8))))
    assert (figures["throughput"]["tokens"], figures["throughput"]["padding_fraction"]) == (400, None)


class Attending(Model):
    def loss(self, batch):
        hidden = self.layer(batch[0]).expand(-1, -1, 16)
        other = self.layer(batch[-1]).expand(-1, -1, 16)
        return (hidden @ other.transpose(1, 2)).sum()


def flops_of(batches, monkeypatch):
    from telemetry_callbacks._platform.probes.flops import TorchFlopCount

    truth, counts, start = [], [], TorchFlopCount.start
    for batch in batches:
        with FlopCounterMode(display=False) as counter:
            Attending().loss(batch).backward()
        truth.append(counter.get_total_flops())
    monkeypatch.setattr(TorchFlopCount, "start", lambda self: (counts.append(1), start(self)))
    sink = Keeping()
    data = DataLoader(batches, None)
    figures = fit(data, Attending(), flops_per_batch="auto", log_every_n_steps=1, sinks=[sink])
    assert len(counts) <= 12
    return truth, dict(sink.series("perf/per_device_tflops")), figures


@pytest.mark.parametrize("order", [list, sorted, lambda lengths: sorted(lengths, reverse=True)])
def test_automatic_flops_follow_the_shapes(order, monkeypatch):
    draw = random.Random(1)
    lengths = order([draw.randint(4, 200) for _ in range(60)])
    batches = [[torch.ones(draw.randint(2, 4), length, 4)] for length in lengths]
    truth, seen, _ = flops_of(batches, monkeypatch)
    assert [seen[step + 1] * 1e12 for step in range(60)] == pytest.approx(truth, rel=0.01)


def test_automatic_flops_are_absent_where_no_rule_fits(monkeypatch):
    draw = random.Random(1)
    batches = [[torch.ones(2, draw.randint(4, 200), 4) for _ in range(2)] for _ in range(30)]
    truth, seen, figures = flops_of(batches, monkeypatch)
    assert len(seen) == 12
    assert {step: truth[step - 1] / 1e12 for step in seen} == pytest.approx(seen)
    assert any("no rule for their FLOPs" in note for note in figures["notes"])


def test_a_save_that_raises_has_failed(clock):
    def on_save():
        clock.sleep(1)
        if fitter.global_step == 2:
            raise OSError("full")

    class Saving(Callback):
        def on_train_batch_end(self, trainer, *_):
            try:
                trainer.save_checkpoint("saved.ckpt")
            except OSError:
                clock.sleep(1)

    fitter = trainer(TelemetryCallback(**quiet()), Saving(), max_steps=3, plugins=[SlowDisk(on_save)])
    fitter.fit(Model(clock.sleep, 0.1), loader(3))
    assert (report()["checkpoints"]["saves"], report()["checkpoints"]["failed_saves"]) == (2, 1)


def test_a_second_fit_counts_its_set_up(clock):
    import lightning.pytorch as pl

    class Data(pl.LightningDataModule):
        def setup(self, stage):
            clock.sleep(3)

        def train_dataloader(self):
            return loader(9)

    for name in ("first", "run"):
        callback = TelemetryCallback(**quiet(run_name=name))
        trainer(callback, max_epochs=1).fit(Model(clock.sleep, 0.1), datamodule=Data())
    assert report()["wall_seconds"] == pytest.approx(3.9)


class Scaled(Model):
    def __init__(self, clock, factor, how):
        super().__init__(clock.sleep, 0.1)
        self.factor, self.how, self.automatic_optimization = factor, how, how == "returned"

    def training_step(self, batch, batch_idx):
        self.sleep(0.1)
        loss = self.loss(batch)
        shown = loss * 0 + (1 + batch_idx % 3 / 10) * self.factor(batch_idx + 1)
        if self.how == "returned":
            return shown
        self.optimizers().step()
        if self.how == "recorded":
            self.trainer.callbacks[0].record({"train/loss": shown})
        else:
            self.log("g_loss", shown, on_step=self.how == "logged", on_epoch=self.how != "logged")
        return None


def events(figures):
    return [(event["name"], event["step"]) for event in figures["events"]]


@pytest.mark.parametrize("how", ["returned", "logged", "logged by epoch", "recorded"])
def test_divergence_wherever_the_loss_is_logged(clock, caplog, how):
    figures = fit(loader(300), Scaled(clock, lambda step: float("nan") if step >= 100 else 1, how))
    first = figures["findings"][0]
    assert (first["category"], first["start_step"], first["seconds"]) == (
        "divergence",
        100,
        pytest.approx(20.1),
    )
    assert figures["goodput"] == pytest.approx(1)
    assert caplog.text.count("The loss became nan in step 100") == 1


@pytest.mark.parametrize("how", ["returned", "logged", "recorded"])
def test_a_spike_is_one_event(clock, how):
    figures = fit(loader(300), Scaled(clock, lambda step: 1000 if 139 <= step < 142 else 1, how))
    assert (events(figures), figures["findings"]) == ([("loss_spike", 139)], [])


def test_a_loss_that_recovers_has_not_diverged(clock):
    figures = fit(loader(60), Scaled(clock, lambda step: float("inf") if step == 58 else 1, "returned"))
    assert (events(figures), figures["findings"]) == ([("non_finite_loss", 58), ("finite_loss", 59)], [])


def test_a_noisy_loss_has_no_spikes():
    draw = random.Random(0)
    with Telemetry(**quiet()) as telemetry:
        for step in range(5000):
            with telemetry.step(step):
                telemetry.record({"loss": draw.expovariate(1) / (1 + step / 100)})
    assert events(report()) == []
