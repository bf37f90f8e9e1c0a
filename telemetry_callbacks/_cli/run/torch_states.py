"""Tells checkpoints from the other things that scripts pass through `torch.save` and `torch.load`."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

_MOST_ITEMS, _MOST_LEVELS = 32, 3  # that are looked at, in each container and in depth
_STATE_KEY = re.compile(r"\.weight$|^param_groups$")
_PLAIN = (str, int, float, type(None))


def holds_weights(loaded: Any, depth: int = 2) -> bool:
    """Whether this is a model, the state of a model or an optimizer, or a plain container with one."""
    if isinstance(loaded, sys.modules["torch"].nn.Module):
        return True
    if isinstance(loaded, dict):
        keys = list(islice(loaded, _MOST_ITEMS))
        is_state = hasattr(loaded, "_metadata") or any(_STATE_KEY.search(k) for k in keys if type(k) is str)
        return is_state or holds_weights([loaded[key] for key in keys], depth)
    items = loaded[:_MOST_ITEMS] if depth and type(loaded) in (list, tuple) else ()
    return any(holds_weights(item, depth - 1) for item in items)


def writes_a_checkpoint(saved: Any, target: Any, optimizers: Iterable[Any]) -> bool:
    """Whether a call of `torch.save` writes a file that may hold what the optimizers train.

    Pickling a tensor, as for a queue or a collective, calls `torch.save` with a buffer. Losses, predictions
    and samples are only plain values, and tensors of other shapes than the parameters'.
    """
    if isinstance(target, io.BytesIO):
        return False
    if holds_weights(saved):
        return True
    shapes = set()
    for leaf in _leaves(saved, _MOST_LEVELS):
        if isinstance(leaf, sys.modules["torch"].Tensor) and not leaf.is_nested:
            shapes.add(leaf.shape)
        elif not isinstance(leaf, _PLAIN):
            return True
    shapes.discard(())
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return bool(shapes) and any(each.shape in shapes for group in groups for each in group["params"])


def _leaves(saved: Any, levels: int) -> Iterator[Any]:
    if levels and isinstance(saved, dict | list | tuple):
        for item in islice(saved.values() if isinstance(saved, dict) else saved, _MOST_ITEMS):
            yield from _leaves(item, levels - 1)
    else:
        yield saved
