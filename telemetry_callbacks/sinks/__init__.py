"""Destinations for a run's figures."""

from ._base import Record, RetryableError, RunInfo, Sink
from ._cloud_logging import CloudLoggingSink
from ._cloud_monitoring import CloudMonitoringSink
from ._console import ConsoleSink
from ._maxtext import MaxTextSink
from ._ml_diagnostics import MLDiagnosticsSink
from ._mlflow import MLflowSink
from ._opentelemetry import OpenTelemetrySink
from ._prometheus import PrometheusSink
from ._tensorboard import TensorBoardSink
from ._wandb import WandbSink
from ._webhook import WebhookSink

__all__ = [
    "CloudLoggingSink",
    "CloudMonitoringSink",
    "ConsoleSink",
    "MLDiagnosticsSink",
    "MLflowSink",
    "MaxTextSink",
    "OpenTelemetrySink",
    "PrometheusSink",
    "Record",
    "RetryableError",
    "RunInfo",
    "Sink",
    "TensorBoardSink",
    "WandbSink",
    "WebhookSink",
]
