"""What a running job hears about its pace."""

import logging
import time

import pytest

from tests.report.runs import job, worth
from tests.support.accounting import Keeping, quiet, report


def alerts(sink, name):
    return [record for record in sink.records if record.kind == "event" and record.values["name"] == name]


@pytest.mark.parametrize(("ratio", "window"), [(1.06, 50), (1.2, 50), (2, 15)])
def test_a_slowdown_is_announced_once_within_two_windows(clock, caplog, ratio, window):
    sink = Keeping()
    with caplog.at_level(logging.WARNING, "telemetry_callbacks"):
        step = lambda index: 0.3 * (ratio if index >= 304 else 1)  # noqa: E731
        offline = job(clock, steps=700, step=step, log_every_n_steps=window, sinks=[sink])
    [alert] = alerts(sink, "slowdown")
    assert 304 < alert.step <= 304 + 2 * window and "since step 304" in alert.values["message"]
    assert caplog.text.count("Slowdown") == 1
    assert sink.records[-1].values["report"]["findings"] == offline["findings"] != []


@pytest.mark.parametrize(("fetch", "count"), [(0.2, 1), (0.02, 0)])
def test_starved_input_is_announced_once(clock, fetch, count):
    sink = Keeping()
    job(clock, steps=600, fetch=fetch, log_every_n_steps=10, sinks=[sink])
    messages = [alert.values["message"] for alert in alerts(sink, "starved_input")]
    assert len(messages) == count and all("67%" in message for message in messages)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lightning_job_whose_optimizer_refreshes_a_preconditioner():
    """Real work on batches of varying length, against a stopwatch."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("lightning")
    from telemetry_callbacks.lightning import TelemetryCallback
    from tests.support.lightning_jobs import Model, trainer

    dice, refreshes, ends = torch.Generator().manual_seed(0), [], []
    lengths = torch.randint(64, 256, (200,), generator=dice).tolist()
    batches = [torch.randn(4, length, 256, generator=dice) for length in lengths]
    statistics = torch.randn(1100, 1100, generator=dice)

    class Preconditioned(torch.optim.SGD):
        def step(self, closure=None):
            loss = super().step(closure)
            if len(ends) % 20 == 19:
                began = time.perf_counter()
                torch.linalg.eigh(statistics)
                refreshes.append(time.perf_counter() - began)
            return loss

    class Uneven(Model):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Sequential(
                torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 1)
            )

        def loss(self, batch):
            return self.layer(batch).square().mean()

        def on_train_batch_end(self, *_):
            ends.append(time.perf_counter())

        def configure_optimizers(self):
            return Preconditioned(self.parameters(), lr=0.01)

    callback = TelemetryCallback(**quiet(tokens_per_batch=lambda batch: batch.shape[0] * batch.shape[1]))
    trainer(callback, max_epochs=1).fit(Uneven(), torch.utils.data.DataLoader(batches, batch_size=None))
    figures = report()
    assert worth(figures)["periodic_steps"] == pytest.approx(sum(refreshes), rel=0.2)
    assert any("every 20 steps" in finding["title"] for finding in figures["findings"])
    assert "stall" not in figures["seconds"]
    stopwatch = 4 * sum(lengths[1:]) / (ends[-1] - ends[0])
    assert figures["throughput"]["tokens_per_second"] == pytest.approx(stopwatch, rel=0.05)
