"""What a job in a scheduler's container must know: which node it is on, and which folders will outlive it."""

from __future__ import annotations

import os
import re
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

from .._core.guard import Guard
from .._core.text import printable
from .._journal import storage

# The names that charts and manuals give to the downward API's `spec.nodeName`.
_NODE_VARIABLES = ("NODE_NAME", "K8S_NODE_NAME", "KUBE_NODE_NAME", "KUBERNETES_NODE_NAME", "MY_NODE_NAME")
# Kubernetes, AWS Batch, SageMaker and Vertex AI start each attempt in a new container.
_CONTAINER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "AWS_BATCH_JOB_ID", "TRAINING_JOB_NAME", "CLOUD_ML_JOB_ID")
_LONGEST_NODE_NAME = 253
# Kubernetes draws five of these characters, and cuts a long name to 58 before them.
_DRAWN_SUFFIX = re.compile(r"(?:-|(?<=^.{58}))[bcdfghjklmnpqrstvwxz24-9]{5}$")


def in_kubernetes() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def node_name() -> str | None:
    """Give the Kubernetes node under this pod, if the pod has been told."""
    names = (os.environ.get(variable, "").strip() for variable in _NODE_VARIABLES if in_kubernetes())
    return printable(next(filter(None, names), "")[:_LONGEST_NODE_NAME]) or None


def workload_name() -> str | None:
    """Give the name of this pod without the part that a Job or a Deployment draws anew for each.

    A notebook's pod or a Ray cluster's is no one job's, and has none.
    """
    if not (in_kubernetes() and _is_container_job()) or "RAY_JOB_ID" in os.environ:
        return None
    pod = os.environ.get("HOSTNAME") or socket.gethostname()
    return re.sub(r"[^A-Za-z0-9_-]+", "-", _DRAWN_SUFFIX.sub("", pod))[:100] or None


def dies_with_container(folder: str) -> bool:
    """Whether `folder` lies on the container's own layer, in a job whose restarts get a new container."""
    return _is_container_job() and not storage.is_url(folder) and not _is_on_a_volume(folder)


def lasting_log_dir(log_dir: str, checkpoint_folders: Iterable[str | None]) -> str | None:
    """Give a place beside the checkpoints, if they are kept while the default `log_dir` would be lost."""
    if log_dir != storage.DEFAULT_LOG_DIR or not dies_with_container(log_dir):
        return None
    for folder in filter(None, checkpoint_folders):
        # Never inside it, since scripts often take a checkpoint folder's newest entry for a checkpoint.
        parent = os.path.dirname(storage.absolute(folder))
        if storage.is_url(parent) or (not storage.is_url(folder) and _is_on_a_volume(parent)):
            return storage.join(parent, storage.DEFAULT_LOG_DIR)
    return None


def warn_of_gaps(log_dir: str, is_named: bool, ranks: int, guard: Guard) -> None:
    """Tell the user what would keep this attempt and the next from being one run, or hide a bad node."""
    if log_dir == storage.DEFAULT_LOG_DIR and dies_with_container(log_dir):
        guard.warn(
            "log_dir in a container",
            "The journal is on the container's own disk, which a restart discards. Set log_dir to a mounted "
            "volume or a bucket's URL.",
        )
    if not (in_kubernetes() and _is_container_job()):
        return
    if not is_named:
        guard.warn(
            "unnamed in a pod",
            "Kubernetes does not name this job, so a restart that loads none of its checkpoints will be a "
            "new run. Set run_name or TELEMETRY_RUN_NAME.",
        )
    if ranks > 1 and node_name() is None:
        guard.note(
            "Hosts are named after their pods. To see nodes, give each pod the variable NODE_NAME from the "
            "field spec.nodeName."
        )


def _is_container_job() -> bool:
    """Whether this is a scheduler's job in a container.

    Nothing restarts a notebook, although many run in pods.
    """
    return any(variable in os.environ for variable in _CONTAINER_VARIABLES) and "ipykernel" not in sys.modules


def _is_on_a_volume(folder: str) -> bool:
    path = Path(storage.absolute(folder))
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    return os.stat(nearest).st_dev != os.stat("/").st_dev
