import pickle
import sys

import pytest

from telemetry_callbacks import sinks
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks.sinks import ConsoleSink, MaxTextSink, TensorBoardSink, WandbSink
from telemetry_callbacks.sinks._registry import NAMES, FrameworkLoggers, check_sinks, make_sinks, name_of
from tests.support.processes import run_python
from tests.support.sinks import Collecting, run_info, window


def names(checked, guard=None, **framework_loggers):
    return [
        name_of(sink) for sink in make_sinks(checked, FrameworkLoggers(**framework_loggers), guard or Guard())
    ]


def test_names_and_objects_are_taken_alone_or_listed():
    mine = Collecting()
    assert [check_sinks(given) for given in (None, [], "console", mine)] == [None, [], ["console"], [mine]]
    assert names(check_sinks((*NAMES, mine)), loggers=[object()]) == [*NAMES[:-1], "Collecting", "logger"]


@pytest.mark.parametrize(
    ("given", "error", "advice"),
    [
        (["tensorbord"], ValueError, 'Did you mean "tensorboard"'),
        (["comet"], ValueError, 'use "logger"'),
        (["opentelemetry"], ValueError, 'Did you mean "otel"'),
        (["console", "console"], ValueError, "twice"),
        ([ConsoleSink], TypeError, r"pass ConsoleSink\(\)"),
        ([None], TypeError, "subclass"),
        ({"console": True}, TypeError, "list of names"),
    ],
)
def test_bad_sinks_say_what_to_do(given, error, advice):
    with pytest.raises(error, match=advice):
        check_sinks(given)


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        (TensorBoardSink, "log_dir", 3),
        (MaxTextSink, "path", ""),
        (ConsoleSink, "stream", "file"),
        (WandbSink, "commit", "yes"),
        (WandbSink, "mode", "off"),
        (WandbSink, "tags", "one"),
        (WandbSink, "project", 7),
    ],
)
def test_constructors_validate(kind, option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        kind(**{option: value})


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_extra_raises_if_asked_for_and_is_skipped_by_default(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"telemetry-callbacks\[{name}\]"):
        check_sinks([name])
    assert name not in names(None)


def test_the_logger_sink_without_loggers_warns(caplog):
    assert names(["logger"]) == []
    assert "needs a Lightning Trainer" in caplog.text


@pytest.mark.parametrize("kind", [TensorBoardSink, MaxTextSink, ConsoleSink])
def test_sinks_pickle_while_in_use(kind):
    sink = kind()
    sink.open(run_info())
    sink.write([window(1)])
    assert isinstance(pickle.loads(pickle.dumps(sink)), kind)


def test_the_public_names():
    destinations = [
        "TensorBoard",
        "Wandb",
        "CloudLogging",
        "MLDiagnostics",
        "CloudMonitoring",
        "MaxText",
        "Console",
        "Prometheus",
        "Webhook",
        "MLflow",
        "OpenTelemetry",
    ]
    assert set(sinks.__all__) == {
        "Record",
        "RunInfo",
        "RetryableError",
        "Sink",
        *(f"{d}Sink" for d in destinations),
    }


def test_choosing_loads_no_vendor_and_tensorboard_loads_no_framework():
    script = """
import sys
from telemetry_callbacks.sinks._registry import *
from tests.support.sinks import *

check_sinks(NAMES)
assert not {"tensorboard", "wandb", "numpy", "grpc", "fsspec", "prometheus_client"} & set(sys.modules)
default = make_sinks(None, FrameworkLoggers(), Guard())
assert [name_of(sink) for sink in default] == ["tensorboard"]
assert not deliver(default, [window(1, {"timers/a/max_seconds": 1}), summary(1)]).dropped()
assert not {"tensorflow", "torch", "keras"} & set(sys.modules)
"""
    assert run_python("-c", script).stderr == ""


def test_lightning_cli_can_build_sinks_from_yaml():
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--sinks", type=list[sinks.Sink])
    text = """
sinks:
  - class_path: telemetry_callbacks.sinks.TensorBoardSink
    init_args: {log_dir: "gs://bucket/board"}
  - class_path: telemetry_callbacks.sinks.WandbSink
    init_args: {commit: true, tags: [a, b], mode: offline, dir: here}
  - class_path: telemetry_callbacks.sinks.MaxTextSink
    init_args: {path: metrics_0.txt}
  - class_path: telemetry_callbacks.sinks.ConsoleSink
    init_args: {stream: stderr}
"""
    config = parser.parse_string(text)
    built = (getattr(parser, "instantiate", None) or parser.instantiate_classes)(config).sinks
    assert names(check_sinks(built)) == ["tensorboard", "wandb", "maxtext", "console"]
    assert built[0]._log_dir == "gs://bucket/board"
