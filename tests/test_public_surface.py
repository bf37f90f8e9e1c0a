"""What is public is promised for ever. Add to these lists with care, and never take from them."""

import dataclasses
import inspect
import pkgutil
from pathlib import Path

import pytest

import telemetry_callbacks
from telemetry_callbacks import Report, Telemetry, Timers, load_report, sinks
from telemetry_callbacks._core import metrics
from tests.support.loops import train
from tests.support.processes import run_python


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def parameters(function):
    return " ".join(inspect.signature(function).parameters)


def test_modules():
    assert {
        module.name for module in pkgutil.iter_modules(telemetry_callbacks.__path__) if module.name[0] != "_"
    } == {"keras", "lightning", "sinks", "transformers"}
    for package in ("keras", "lightning", "sinks", "transformers"):
        folder = Path(telemetry_callbacks.__file__).parent / package
        assert all(path.name.startswith("_") for path in folder.glob("*.py"))


def test_names():
    assert set(telemetry_callbacks.__all__) == {
        "Report", "Telemetry", "Timers", "list_runs", "load_report", "__version__",
    }  # fmt: skip
    assert public(sinks) == set(sinks.__all__) == {
        "Record", "RetryableError", "RunInfo", "Sink", "CloudLoggingSink", "CloudMonitoringSink",
        "ConsoleSink", "MLDiagnosticsSink", "MaxTextSink", "TensorBoardSink", "WandbSink", "PrometheusSink",
        "WebhookSink", "MLflowSink", "OpenTelemetrySink",
    }  # fmt: skip
    assert public(Telemetry()) == {
        "close", "load_state_dict", "phase", "record", "record_completions", "report", "request_stop",
        "run_dir", "should_stop", "state_dict", "step", "timers", "track",
    }  # fmt: skip
    assert public(Report) == {"history", "to_dict"}
    assert public(Timers()) == {"get_all_timers_string", "log", "write", "write_to_wandb"}
    assert public(Timers()("x")) == {
        "active_time", "barrier_wait_time", "elapsed", "name", "reset", "set_barrier_group", "set_elapsed",
        "start", "stop", "with_barrier",
    }  # fmt: skip
    assert [field.name for field in dataclasses.fields(sinks.Record)] == [
        "kind",
        "step",
        "time",
        "values",
        "labels",
    ]


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (
            Telemetry,
            "run_name log_dir sinks log_every_n_steps upload_interval_seconds timer_barriers timer_log_level "
            "timer_log_option barrier_timeout_seconds samples_per_batch tokens_per_batch flops_per_batch "
            "data_parallel_size peak_flops_per_second cost_per_device_hour log_norms ray_dataset "
            "system_interval_seconds hang_timeout_seconds on_hang max_downtime_seconds close_timeout_seconds "
            "print_summary html_report enabled total_steps labels find_causes trace_on_slowdown "
            "save_on_preemption patch_torch",
        ),
        (load_report, "run_dir run since until last_seconds"),
        (Timers, "log_level log_option timeout_seconds"),
        (
            sinks.RunInfo,
            "name folder attempt start_step world_size run_id attempt_id start_time host device "
            "earlier_alerts stage",
        ),
        (sinks.CloudLoggingSink, "project client resource"),
        (sinks.CloudMonitoringSink, "project location replica_id accelerator_type cluster_name client"),
        (sinks.MLDiagnosticsSink, "run run_id region project client"),
        (sinks.ConsoleSink, "stream"),
        (sinks.MaxTextSink, "path"),
        (sinks.TensorBoardSink, "log_dir"),
        (sinks.WandbSink, "commit project entity name tags mode dir alerts"),
        (sinks.PrometheusSink, "path port address"),
        (sinks.MLflowSink, "run_id experiment tracking_uri"),
        (sinks.OpenTelemetrySink, "endpoint"),
        (sinks.WebhookSink, "url format"),
    ],
)
def test_arguments(function, names):
    assert parameters(function) == names


def test_the_reports_keys(clock):
    train(clock, [1] * 3)
    assert set(load_report("telemetry/run").to_dict()) == {
        "run_name", "run_dir", "run", "runs_in_folder", "status", "world_size", "steps", "wall_seconds",
        "goodput", "seconds", "interval", "device_seconds", "attempts", "disruptions",
        "disruption_cost_seconds", "step_time", "throughput", "checkpoints", "cost", "model", "timers",
        "stragglers", "input", "hardware", "events", "findings", "settings", "dropped_records",
        "skipped_lines", "notes", "framework", "allocated_seconds", "allocated_goodput", "elapsed_seconds",
        "elapsed_goodput", "labels", "progress", "compiler_ran", "stage", "stages", "step_parts",
        "step_breakdown",
    }  # fmt: skip


def test_the_manual_lists_the_vocabulary():
    manual = (Path(__file__).parents[1] / "docs" / "metrics.md").read_text().splitlines()
    rows = [f"| `{metric.key}` | {metric.unit} | {metric.meaning} |" for metric in metrics.VOCABULARY]
    assert [line for line in manual if line.startswith("| `")] == rows


def test_imports_and_reports_load_no_framework_and_no_vendor(clock):
    train(clock, [1] * 3)
    script = (
        "import sys, telemetry_callbacks.sinks; from telemetry_callbacks import *; "
        "from telemetry_callbacks._cli import main; Telemetry(); main(['report', '--html', 'page.html']); "
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    loaded = set(run_python("-c", script).stdout.splitlines()[-1].split())
    heavy = {
        "torch",
        "lightning",
        "keras",
        "transformers",
        "jax",
        "tensorflow",
        "numpy",
        "wandb",
        "mlflow",
        "opentelemetry",
        "tensorboard",
        "grpc",
        "ray",
    }
    assert not loaded & heavy
    assert Path("page.html").exists()
