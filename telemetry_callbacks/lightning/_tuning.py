"""Sees the searches of Lightning's two finders, during which no other callback hears any hook."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._training import Instrumentation

_SEARCHES = {
    "LearningRateFinder": ("lr_find", "the learning-rate finder"),
    "BatchSizeFinder": ("scale_batch_size", "the batch-size finder"),
}
_UNSEEN = "Lightning has changed, so a finder's search may count as a step."


def time_searches(tools: Instrumentation, trainer: Any) -> None:
    """Book the searches of Lightning's finders as tuning.

    A finder may search at the fit's start or at any epoch's. The Tuner adds one for its own call.
    """

    def as_tuning(what: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def wrapper(search: Callable[..., Any]) -> Callable[..., Any]:
            def timed_search(*args: Any, **kwargs: Any) -> Any:
                tools.tuning.start()
                try:
                    return search(*args, **kwargs)
                finally:
                    tools.tuning.stop(what)

            return timed_search

        return wrapper

    for callback in trainer.callbacks:
        for kind in type(callback).__mro__:
            if kind.__name__ in _SEARCHES:
                method, what = _SEARCHES[kind.__name__]
                tools.patches.wrap(callback, method, as_tuning(what), _UNSEEN)
                break
