"""Real Lightning fits, each with one planted problem of a second or two, after 6 s of imports."""

import time
from pathlib import Path

import pytest

from telemetry_callbacks import load_report
from tests.report.runs import worth
from tests.support.loops import Crash, new_process
from tests.support.processes import finish, start_ranks

torch = pytest.importorskip("torch")
pytest.importorskip("lightning")

from tests.report import lightning_job  # noqa: E402
from tests.report.lightning_job import fit  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def sleep(clock):
    new_process(clock, 6.0)
    return clock.sleep


def in_step(step, action):
    return {"on_before_backward": lambda trainer, *_: trainer.global_step == step and action()}


def crash():
    raise Crash


def test_a_healthy_fit_has_no_findings(sleep):
    hooks = {"setup": lambda *_, **__: sleep(1.5), **in_step(0, lambda: sleep(2))}
    report = fit(sleep, fetch=0.001, save=0.02, validation=0.01, hooks=hooks)
    assert report["goodput"] < 0.2
    assert report["findings"] == []


@pytest.mark.parametrize(
    ("planted", "category", "seconds", "settings"),
    [
        ({"fetch": 0.025}, "data_loading", 1.0, ["num_workers=0", "num_workers=2"]),
        ({"save": 0.25}, "checkpoint_save", 1.0, ["every_n_train_steps=10.", "every_n_train_steps=20)"]),
        ({"validation": 0.125}, "evaluation", 1.0, ["val_check_interval=20 in place of 10"]),
    ],
)
def test_recurring_costs(sleep, planted, category, seconds, settings):
    report = fit(sleep, **planted)
    assert worth(report) == {category: pytest.approx(seconds)}
    assert all(setting in report["findings"][0]["advice"] for setting in settings)


def test_checkpoints_that_cost_more_than_input_come_first(sleep):
    assert list(worth(fit(sleep, fetch=0.025, save=0.5))) == ["checkpoint_save", "data_loading"]


def test_a_stall(sleep):
    assert worth(fit(sleep, hooks=in_step(17, lambda: sleep(1.5)))) == {"stall": pytest.approx(1.5)}


def test_slow_set_up(sleep):
    report = fit(sleep, hooks={"setup": lambda *_, **__: sleep(8)})
    assert worth(report) == {"training_preparation": pytest.approx(8, rel=0.1)}


def test_recompilation(sleep):
    def compiler(graph, inputs):
        sleep(0.25)
        return graph.forward

    compiled = torch.compile(lambda x: x + 1, backend=compiler, dynamic=False)
    hooks = {"on_before_backward": lambda trainer, *_: compiled(torch.ones(trainer.global_step // 7 + 2))}
    report = fit(sleep, hooks=hooks)
    torch._dynamo.reset()
    assert worth(report) == {"compilation": pytest.approx(1.25)}
    assert "TORCH_LOGS" in report["findings"][0]["advice"]


@pytest.mark.parametrize(
    ("resume_at", "gap", "expected"), [(30, 1.2, {"downtime": 1.2}), (10, 0.0, {"lost_progress": 1.05})]
)
def test_a_restart(sleep, clock, resume_at, gap, expected):
    with pytest.raises(Crash):
        fit(sleep, hooks=in_step(31, crash))
    sleep(gap)
    new_process(clock, 6.0)
    report = fit(sleep, resume=f"saves/run/step={resume_at}.ckpt")
    assert worth(report) == pytest.approx(expected, abs=0.06)


@pytest.mark.warm("trainers")
def test_a_rank_with_slow_input_is_promised_once():
    root = str(Path(lightning_job.__file__).parents[2])
    for rank in start_ranks(2, lightning_job.__file__, env={"PYTHONPATH": root}):
        finish(rank)
    report = load_report("telemetry/run").to_dict()
    first = report["findings"][0]
    assert (first["category"], first["seconds"]) == ("straggler_wait", pytest.approx(4.0, rel=0.2))
    assert "Rank 1" in first["title"] and "num_workers from 0" in first["advice"]
    assert report["seconds"]["data_loading"] > 1.9 and "data_loading" not in worth(report)


def test_promises_hold_when_the_problem_is_removed():
    def length(report):
        return report["wall_seconds"] - report["seconds"].get("startup", 0)

    fit(lambda seconds: None, "imports")
    without = min(length(fit(time.sleep, f"without-{index}")) for index in range(2))
    planted = {"data_loading": {"fetch": 0.075}, "checkpoint_save": {"save": 0.75}}
    for category, problem in {**planted, "evaluation": {"validation": 0.375}}.items():
        report = fit(time.sleep, category, **problem)
        first = report["findings"][0]
        assert first["category"] == category
        assert first["seconds"] == pytest.approx(length(report) - without, rel=0.2)
