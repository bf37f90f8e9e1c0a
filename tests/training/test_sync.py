import pytest

from telemetry_callbacks._cli import main
from telemetry_callbacks._core import clock as _clock
from telemetry_callbacks._journal.loading import open_run
from telemetry_callbacks._session.replay import replay
from tests.support.accounting import Keeping
from tests.support.loops import Crash, train
from tests.support.readback import tensorboard_scalars


@pytest.fixture
def live(clock):
    sink = Keeping()
    train(clock, [1] * 12, fetch=0.5, error=Crash(), sinks=[sink], log_every_n_steps=5)
    clock.sleep(4)
    train(clock, [1] * 10, start=10, sinks=[sink], log_every_n_steps=5)
    return sink


def test_a_replay_sends_what_the_live_job_sent(live):
    later = Keeping()
    outcome = replay(open_run(live.runs[0].folder, _clock.current.wall()), [later])
    assert not outcome.dropped
    assert later.runs == live.runs
    first_summary = next(record for record in live.records if record.kind == "summary")
    assert later.records == [record for record in live.records if record is not first_summary]


def test_syncing_twice_sends_each_value_once(live, capsys):
    for _ in range(2):
        assert main(["sync", "telemetry/run", "--sink", "tensorboard"]) == 0
    assert "2 attempt(s)" in capsys.readouterr().err
    points = tensorboard_scalars("telemetry/run/tensorboard")["perf/step_time_seconds"]
    assert points == [(5, 1.5), (10, 1.5), (15, 1), (20, 1)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["telemetry/run", "--sink", "wandbb"], 'mean "wandb"'),
        (["nowhere", "--sink", "console"], "no journal"),
    ],
)
def test_a_bad_request_gets_one_line(live, capsys, arguments, cause):
    assert main(["sync", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_sink_that_cannot_start_fails_the_command(live, capsys):
    assert main(["sync", "telemetry/run", "--sink", "ml_diagnostics"]) == 1
    assert "could not be set up" in capsys.readouterr().err
