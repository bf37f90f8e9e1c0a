"""Times Ray's upload of a checkpoint, which blocks the job well after the framework's own save is over."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .._core.categories import CHECKPOINT_SAVE
from .._core.patches import Patches, Wrapper

# The object behind `report`, under whatever name that was imported: in Train V2, and in Tune and Train V1.
_REPORTERS = (
    ("ray.train.v2._internal.execution.train_fn_utils", "_train_fn_utils"),
    ("ray.train._internal.session", "_session"),
)
_UNSEEN = "This version of Ray differs, so the upload of a checkpoint counts as `other`."


def time_ray_uploads(patches: Patches, timed: Callable[..., Wrapper]) -> None:
    """Book the uploads of checkpoints in a Ray worker as saves.

    It does nothing elsewhere. `timed` is `Instrumentation.timed`.
    """
    for module, name in _REPORTERS:
        if (reporter := getattr(sys.modules.get(module), name, None)) is not None:
            patches.wrap(reporter, "report", timed(CHECKPOINT_SAVE, _has_checkpoint), _UNSEEN)


def _has_checkpoint(metrics: Any = None, checkpoint: Any = None, *_: Any, **__: Any) -> bool:
    return checkpoint is not None
