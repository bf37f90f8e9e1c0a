import inspect
import pickle
import threading
from pathlib import Path

import pytest

from telemetry_callbacks import Telemetry, load_report
from tests.support.accounting import quiet, report
from tests.support.loops import Crash, train


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("run_name", ""), ("run_name", "../up"), ("run_name", "/root"), ("run_name", "a\nb"), ("run_name", 7),
        ("log_dir", None), ("log_dir", "nosuch://bucket"), ("sinks", ["tensorbord"]), ("sinks", [print]),
        ("log_every_n_steps", 0), ("log_every_n_steps", 1.5), ("log_every_n_steps", True),
        ("upload_interval_seconds", -1), ("upload_interval_seconds", float("nan")), ("timer_log_level", 3),
        ("timer_log_option", "mean"), ("samples_per_batch", "auto"), ("tokens_per_batch", -1),
        ("flops_per_batch", "guess"), ("data_parallel_size", 0), ("peak_flops_per_second", 0),
        ("hang_timeout_seconds", 0), ("on_hang", "page me"), ("enabled", "no"), ("ray_dataset", []),
    ],
)  # fmt: skip
def test_a_bad_option_raises_and_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name.removesuffix("s")):
        Telemetry(**{name: value})


def test_all_options_are_keywords_and_documented():
    parameters = inspect.signature(Telemetry).parameters
    manual = (Path(__file__).parents[2] / "docs" / "options.md").read_text()
    for name, parameter in parameters.items():
        assert parameter.kind is parameter.KEYWORD_ONLY
        assert f"{name}:" in Telemetry.__doc__
        assert f"`{name}`" in manual


def test_construction_starts_nothing():
    threads = threading.active_count()
    assert pickle.loads(pickle.dumps(Telemetry(run_name="x"))).run_dir == str(Path("telemetry/x").absolute())
    assert threading.active_count() == threads
    assert not Path("telemetry").exists()


def test_disabled_is_a_no_op(capsys):
    with Telemetry(enabled=False) as telemetry:
        for step, batch in enumerate(telemetry.track([1, 2])):
            with telemetry.step(step), telemetry.phase("x"), telemetry.timers("t", barrier=True):
                telemetry.record({"loss": batch})
    assert batch == 2
    assert telemetry.state_dict() == {}
    assert not list(Path().iterdir())
    assert capsys.readouterr() == ("", "")


def test_with_no_arguments_it_is_useful(clock, capsys):
    with Telemetry() as telemetry, telemetry.step(0):
        clock.sleep(1)
    folder = Path(telemetry.run_dir)
    assert (folder / "report.html").exists()
    assert list((folder / "tensorboard").rglob("*tfevents*"))
    assert load_report(folder).to_dict()["status"] == "completed"
    assert str(folder) in capsys.readouterr().out


def test_it_works_without_with(clock):
    telemetry = Telemetry(**quiet())
    with telemetry.step(0):
        clock.sleep(1)
    assert pickle.loads(pickle.dumps(telemetry)).state_dict() == {}
    telemetry.close()
    with telemetry.step(1):
        clock.sleep(1)
    assert (report()["steps"], len(report()["attempts"])) == (1, 1)


def test_the_users_exception_passes_through_and_its_text_is_not_stored(clock):
    with pytest.raises(Crash, match="hunter2"), Telemetry(**quiet()) as telemetry, telemetry.step(0):
        raise Crash("hunter2")
    assert report()["attempts"][0]["error"] == "Crash"
    assert not any(b"hunter2" in path.read_bytes() for path in Path("telemetry").rglob("*.jsonl"))


def test_a_raising_amount_function_costs_only_its_figure(clock, caplog):
    train(clock, [1] * 5, tokens_per_batch=lambda batch: batch["mask"])
    rates = report()["throughput"]
    assert (rates["samples_per_second"], rates["tokens_per_second"]) == (4, None)
    assert caplog.text.count("tokens_per_batch failed") == 1
