"""Checks the `sinks` option, and makes the sinks of one attempt from it."""

from __future__ import annotations

import contextlib
import difflib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._core.extras import installed
from .._core.guard import Guard
from ._base import Record, Sink
from ._cloud_logging import CloudLoggingSink
from ._cloud_monitoring import CloudMonitoringSink
from ._console import ConsoleSink
from ._logger import LoggerSink
from ._maxtext import MaxTextSink
from ._ml_diagnostics import MLDiagnosticsSink
from ._mlflow import MLflowSink
from ._mlflow_run import RUN_VARIABLE, is_mlflow_logger
from ._opentelemetry import OpenTelemetrySink
from ._prometheus import PrometheusSink
from ._tensorboard import TensorBoardSink
from ._wandb import WandbContext, WandbSink, is_wandb_logger
from ._webhook import URL_VARIABLE, WebhookSink

LOGGER = "logger"
_CLASSES: dict[str, type[Sink]] = {
    "tensorboard": TensorBoardSink,
    "wandb": WandbSink,
    "mlflow": MLflowSink,
    "cloud_logging": CloudLoggingSink,
    "ml_diagnostics": MLDiagnosticsSink,
    "cloud_monitoring": CloudMonitoringSink,
    "maxtext": MaxTextSink,
    "prometheus": PrometheusSink,
    "otel": OpenTelemetrySink,
    "webhook": WebhookSink,
    "console": ConsoleSink,
    LOGGER: LoggerSink,
}
NAMES = tuple(_CLASSES)


@dataclass
class FrameworkLoggers:
    """What a framework adapter knows of the trainer's own loggers.

    Both functions are called from other threads.
    """

    loggers: Sequence[Any] = ()  # the Lightning Trainer's
    axis: Callable[[], int] | None = None  # the step that those loggers use now
    logged: Callable[[str], bool] | None = None  # whether the framework itself gives them this key
    wandb_step_key: str | None = None  # the axis of a callback that logs to W&B and never passes `step=`


def name_of(sink: Sink) -> str:
    return next((name for name, kind in _CLASSES.items() if type(sink) is kind), type(sink).__name__)


def check_sinks(sinks: object) -> list[Sink | str] | None:
    if sinks is None:
        return None
    checked: list[Sink | str] = []
    for sink in sinks if isinstance(sinks, (list, tuple)) else [sinks]:
        if isinstance(sink, str):
            _check_name(sink)
        elif isinstance(sink, type) and issubclass(sink, Sink):
            raise TypeError(f"sinks takes objects, not classes: pass {sink.__name__}()")
        elif not isinstance(sink, Sink):
            raise TypeError(
                f"sinks takes a list of names and Sink objects, not {type(sink).__name__}. Use one of "
                f"{', '.join(NAMES)}, or subclass telemetry_callbacks.sinks.Sink."
            )
        if any(sink is other or (isinstance(sink, str) and sink == other) for other in checked):
            raise ValueError(f"sinks lists {sink!r} twice, which would send everything twice: remove one")
        checked.append(sink)
    return checked


def _check_name(name: str) -> None:
    if "://" in name:  # not repeated, since it may be a webhook's secret address
        raise ValueError(f'sinks takes names, not URLs. For a webhook, use "webhook" and set {URL_VARIABLE}.')
    if name not in _CLASSES:
        near = difflib.get_close_matches(name.lower(), NAMES, n=1)
        hint = f' Did you mean "{near[0]}"?' if near else ""
        if name.lower() in ("opentelemetry", "otlp"):
            hint = ' Did you mean "otel"?'
        elif name.lower() in ("comet", "csv", "neptune"):
            hint = f' Give the Trainer that logger and use "{LOGGER}".'
        raise ValueError(f"Unknown sink {name!r}.{hint} The names are {', '.join(NAMES)}.")
    if name != LOGGER:
        _CLASSES[name]()  # raises if its extra is missing


def make_sinks(
    checked: Sequence[Sink | str] | None,
    framework_loggers: FrameworkLoggers,
    guard: Guard,
    catch_up: Callable[[], Record | None] = lambda: None,
) -> list[Sink]:
    """Make the sinks of one attempt.

    It runs on the training thread before the first step, and starts nothing.

    It imports what the sinks need: on their own threads an import would hold the GIL in the midst of steps.
    """
    wandb_logger = next(filter(is_wandb_logger, framework_loggers.loggers), None)
    mlflow_logger = next(filter(is_mlflow_logger, framework_loggers.loggers), None)
    sinks: list[Sink] = []
    if checked is None:
        if installed("tensorboard"):
            sinks.append(TensorBoardSink())
        # Whoever has imported wandb may still call `wandb.init`. Until then this sink does nothing.
        if (wandb_logger is not None or "wandb" in sys.modules) and installed("wandb"):
            sinks.append(WandbSink())
        if ("mlflow" in sys.modules or os.environ.get(RUN_VARIABLE)) and installed("mlflow"):
            sinks.append(MLflowSink())
    else:
        sinks = [_CLASSES[sink]() if isinstance(sink, str) else sink for sink in checked if sink != LOGGER]

    to_wandb = [sink for sink in sinks if isinstance(sink, WandbSink)]
    for sink in to_wandb:
        context = WandbContext(
            wandb_logger,
            framework_loggers.axis,
            framework_loggers.logged,
            framework_loggers.wandb_step_key,
            catch_up,
        )
        sink._surround(context, guard, may_start=checked is not None)

    to_mlflow = [sink for sink in sinks if isinstance(sink, MLflowSink)]
    for each in to_mlflow:
        with guard.outside("finding the MLflow run"):
            each._surround(mlflow_logger, framework_loggers.logged, may_start=checked is not None)

    if checked is not None and LOGGER in checked:
        if not framework_loggers.loggers:
            guard.warn(
                "logger sink without loggers",
                f'The "{LOGGER}" sink writes nothing: it needs a Lightning Trainer that has a logger.',
            )
        # A sink each, so that one logger's fault costs the others nothing.
        sinks += [
            LoggerSink(logger, framework_loggers.logged)
            for logger in framework_loggers.loggers
            if not (to_wandb and logger is wandb_logger) and not (to_mlflow and logger is mlflow_logger)
        ]
    for made in sinks:
        # What is missing or unknown is reported once, when the sink opens.
        with guard.outside(f"loading the {name_of(made)} sink"), contextlib.suppress(ImportError, ValueError):
            made._preload_imports()
    return sinks
