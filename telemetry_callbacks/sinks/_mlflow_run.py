"""Finding the job's MLflow run, starting one of our own, and making sense of the client's errors."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._core.kinds import is_a
from .._core.text import printable
from ._base import RetryableError, RunInfo, SetupError

RUN_VARIABLE = "MLFLOW_RUN_ID"  # `mlflow run` and Azure ML make a run for the job, and name it here
_IDENTITY_TAG = "telemetry.run_id"
_DEFAULT_EXPERIMENT = "0"


@dataclass(frozen=True)
class MLflowRun:
    """The id of an MLflow run, with the client or the server that reaches it."""

    id: str
    client: Any = None  # a logger's, or None for one that is to be made from `tracking_uri`
    tracking_uri: str | None = None


class RefusedRequest(Exception):
    """Raised when the server has refused one request, and would refuse it again."""


def is_mlflow_logger(logger: object) -> bool:
    return is_a(logger, "MLFlowLogger")


def run_of_job(logger: Any) -> MLflowRun | None:
    """Give the run of an `MLFlowLogger`, or else the active one, which only the training thread can see."""
    if logger is not None:
        return MLflowRun(logger.run_id, logger.experiment)
    mlflow = sys.modules.get("mlflow")
    if mlflow is not None and (active := mlflow.active_run()) is not None:
        return MLflowRun(active.info.run_id, tracking_uri=mlflow.get_tracking_uri())
    return MLflowRun(run_id) if (run_id := os.environ.get(RUN_VARIABLE)) else None


def start_run(client: Any, info: RunInfo, experiment: str | None) -> str:
    """Give the id of a run that all attempts share. It never becomes the active run."""
    experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID", _DEFAULT_EXPERIMENT)
    if name := experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        found = client.get_experiment_by_name(name)
        experiment_id = found.experiment_id if found else client.create_experiment(name)
    identity = re.sub(r"\W", "_", info.run_id or info.name)
    for run in client.search_runs([experiment_id], f"tags.`{_IDENTITY_TAG}` = '{identity}'", max_results=1):
        client.update_run(run.info.run_id, status="RUNNING")
        return str(run.info.run_id)
    start_time = round(info.start_time * 1000) or None
    run = client.create_run(experiment_id, start_time, {_IDENTITY_TAG: identity}, printable(info.name)[:250])
    return str(run.info.run_id)


@contextlib.contextmanager
def sorting_errors() -> Iterator[None]:
    """Raise the client's errors as the dispatcher's, without their text, which may hold a password."""
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        status, code = error.get_http_status_code(), error.error_code
        if status in (408, 429) or status >= 500:
            raise RetryableError(f"the MLflow server is unreachable or busy: {code}") from None
        if status in (401, 403, 404):
            raise SetupError(
                f"The mlflow sink is off ({code}). Check MLFLOW_TRACKING_URI, its credentials, and that the "
                "run exists there."
            ) from None
        raise RefusedRequest(code) from None
