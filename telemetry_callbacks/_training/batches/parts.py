"""Walks through a batch: tuples, lists, mappings and the user's own classes, nested in any way."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from operator import itemgetter
from typing import Any

_MAX_DEPTH, _MAX_PARTS = 6, 64
_ITEMS_OF_A_LIST = 8  # the first few tell enough
_CONTAINERS = (dict, list, tuple, Mapping)  # the last is slow to test for
PLAIN = (str, bytes, int, float, type(None))
WRONG_PATH = (LookupError, AttributeError, TypeError, RuntimeError)  # from a batch of another form

Path = tuple[Any, ...]  # keys, indices and `_Attribute`s


class _Attribute(str):
    """A step of a path that names an attribute, rather than a key."""


def parts_of(batch: Any) -> list[tuple[Path, Any]]:
    """The batch and what lies inside it, depth first, without plain values."""
    return list(islice(_walk(batch, ()), _MAX_PARTS))


def part_at(batch: Any, path: Path) -> Any:
    """Follow a path. It raises one of `WRONG_PATH` if this batch has no such place."""
    for key in path:
        if type(key) is _Attribute:
            batch = getattr(batch, key)
        elif isinstance(batch, _CONTAINERS):
            batch = batch[key]
        else:
            raise TypeError("an array where a container was")  # indexing it would run on the device
    return batch


def getter_for(batch: Any, path: Path) -> Callable[[Any], Any]:
    """Give a quicker `part_at`, for batches of this one's type only."""
    is_item = len(path) == 1 and type(path[0]) is not _Attribute and isinstance(batch, _CONTAINERS)
    return itemgetter(path[0]) if is_item else functools.partial(part_at, path=path)


def fields_of(part: Any) -> Mapping[Any, Any] | None:
    """What a mapping, a named tuple or an object holds, by name. No property is run."""
    if type(part) is dict or isinstance(part, Mapping):
        return part
    if isinstance(part, tuple):
        return dict(zip(part._fields, part, strict=True)) if hasattr(part, "_fields") else None
    if isinstance(part, (list, *PLAIN)) or callable(part) or hasattr(type(part), "shape"):
        return None
    slots = [name for kind in type(part).__mro__ for name in vars(kind).get("__slots__", ())]
    held = {name: getattr(part, name, None) for name in slots if not name.startswith("__")}
    return {**held, **getattr(part, "__dict__", {})}


def shape_of(part: Any) -> tuple[int, ...]:
    """An array's shape, and () for anything else. A nested tensor has its rows and elements instead."""
    if getattr(part, "is_nested", False) is True:
        return part.size(0), part.numel()
    shape: Any = getattr(part, "shape", None)
    return tuple(shape) if isinstance(shape, tuple) or getattr(shape, "rank", None) else ()


def elements_of(array: Any) -> int | None:
    """How many numbers an array holds, or None if it is no array or does not say."""
    if getattr(array, "is_nested", False) is True:
        return int(array.numel())
    shape = shape_of(array)
    return math.prod(shape) if shape and None not in shape else None


def shapes_of(batch: Any) -> tuple[tuple[int, ...], ...]:
    """The shapes of a batch's arrays, in order."""
    return tuple(filter(None, (shape_of(part) for _, part in parts_of(batch))))


def are_alike(items: Any) -> bool:
    """Whether a list could hold samples: all numbers, records with the same keys, or arrays of one kind."""
    first = items[0]
    if isinstance(first, int | float):
        return all(isinstance(item, int | float) for item in items)
    if isinstance(first, Mapping):
        return all(isinstance(item, Mapping) and item.keys() == first.keys() for item in items)
    return all(type(item) is type(first) and len(shape_of(item)) == len(shape_of(first)) for item in items)


def _walk(part: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(part, PLAIN):
        return
    yield path, part
    inside: Any = ()
    if len(path) >= _MAX_DEPTH or hasattr(type(part), "num_graphs") or hasattr(part, "batch_sizes"):
        return  # batches of graphs and packed sequences say their own size
    if isinstance(part, list | tuple):
        inside = enumerate(part[:_ITEMS_OF_A_LIST])
    elif isinstance(part, Mapping):
        inside = part.items()
    elif (fields := fields_of(part)) is not None:
        inside = ((_Attribute(name), each) for name, each in fields.items())
    for key, each in inside:
        yield from _walk(each, (*path, key))
