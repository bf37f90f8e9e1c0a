"""Sees the searches of Lightning's two finders, during which no other callback hears any hook."""

from __future__ import annotations

import functools
from typing import Any

from .._training import Instrumentation, bracketed, is_a

_SEARCHES = {
    "LearningRateFinder": ("lr_find", "the learning-rate finder"),
    "BatchSizeFinder": ("scale_batch_size", "the batch-size finder"),
}
_UNSEEN = "Lightning has changed, so a finder's search may count as a step."


def time_searches(tools: Instrumentation, trainer: Any) -> None:
    """Book the searches of Lightning's finders as tuning.

    A finder may search at the fit's start or at any epoch's. The Tuner adds one for its own call.
    """
    for callback in trainer.callbacks:
        for finder, (method, what) in _SEARCHES.items():
            if is_a(callback, finder):
                as_tuning = bracketed(tools.tuning.start, functools.partial(tools.tuning.stop, what))
                tools.patches.wrap(callback, method, as_tuning, _UNSEEN)
