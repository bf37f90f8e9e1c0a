"""An import on a sink's thread holds the GIL while steps run, so `make_sinks` must have done them all."""

import pytest

from telemetry_callbacks import Telemetry, load_report
from tests.support.processes import run_python
from tests.support.sinks import Collecting

SCRIPT = """
import os, sys, threading
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks.sinks import *
from telemetry_callbacks.sinks._details import TOTALS, Totals
from telemetry_callbacks.sinks._dispatcher import Dispatcher
from telemetry_callbacks.sinks._registry import FrameworkLoggers, make_sinks
from tests.support.sinks import run_info, window

os.environ["TELEMETRY_WEBHOOK_URL"] = "http://127.0.0.1:9/hook"
dispatcher = Dispatcher(make_sinks({sinks}, FrameworkLoggers(), Guard()), Guard())
loaded = set(sys.modules)
dispatcher.start(run_info())
dispatcher.publish([
    window(1, {{"timers/a/max_seconds": 1.0, "perf/step_time_seconds": 1.0, "learning/loss": 1.0}}),
    window(1, {{"name": "hang", "message": "No progress"}}, "event"),
    window(1, {{"detail": Totals({{"productive": 1.0}}, 0, None, None, {{}})}}, TOTALS),
])
dispatcher.close({seconds})
print("late:", *sorted(set(sys.modules) - loaded))
"""


@pytest.mark.parametrize(
    ("sinks", "seconds"),
    [
        ('["tensorboard"]', 60),
        ('["console", MaxTextSink("memory://run/metrics.txt"), "prometheus"]', 60),
        ('["webhook"]', 1),
        ('["wandb"]', 60),
        ('[OpenTelemetrySink("http://127.0.0.1:9")]', 1),
        ('[MLflowSink(run_id="a", tracking_uri="http://127.0.0.1:9")]', 1),
        # With no credentials these stop early, but only after looking for them.
        ('["cloud_logging", "cloud_monitoring"]', 60),
    ],
    ids=["tensorboard", "files", "webhook", "wandb", "otel", "mlflow", "google"],
)
def test_a_sinks_thread_imports_nothing(sinks, seconds, tmp_path, monkeypatch):
    for name in ("HOME", "CLOUDSDK_CONFIG", "WANDB_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    output = run_python("-c", SCRIPT.format(sinks=sinks, seconds=seconds)).stdout
    assert output.splitlines()[-1] == "late:"


def test_slow_imports_are_no_part_of_any_step(clock):
    sink = Collecting()
    sink._preload_imports = lambda: clock.sleep(3)
    with Telemetry(sinks=[sink], html_report=False) as telemetry:
        for step in range(10):
            with telemetry.step(step):
                clock.sleep(1)
    seconds = load_report(telemetry.run_dir).to_dict()["seconds"]
    assert {name: part for name, part in seconds.items() if part} == {
        "productive": 10,
        "training_preparation": 3,
    }
