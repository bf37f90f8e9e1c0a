"""Reads samples and tokens off the batches that people use, from shapes and with no wait for a device."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from .._platform.probes.cuda import is_capturing

_MAX_DEPTH, _MAX_PARTS = 6, 64
_MOST_FIELDS = 4  # a longer list of alike arrays is taken for samples, unless the loader says otherwise
_TOKEN_KEYS = (("input_ids", "attention_mask"), ("token_ids", "padding_mask"))
_WRONG_PATH = (LookupError, AttributeError, TypeError, RuntimeError)

_Path = tuple[Any, ...]  # keys and indices; a dataclass's field is a `_Field`


class _Field(str):
    pass


class _Axis(NamedTuple):
    """Something in a batch that has a length, and may be its samples."""

    path: _Path
    length: Callable[[Any], int]
    size: int
    is_list: bool = False


class BatchReader:
    """Decides on the first batch where to look, and again whenever that place is gone."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self.batch_size: int | None = None  # the loader's, as evidence
        self._note = note
        self._axis: _Axis | None = None
        self._tokens: tuple[_Path, str, str] | None = None

    def samples(self, batch: Any) -> int | None:
        if (axis := self._axis) is not None:
            try:
                return axis.length(_at(batch, axis.path))
            except _WRONG_PATH:
                pass
        axis = self._choose(batch)
        return None if axis is None else axis.size

    def tokens(self, batch: Any) -> tuple[Any, int | None]:
        """The tokens, perhaps to be read later, and with a mask the positions. Follows `samples`."""
        if self._tokens is None:
            return None, None
        path, ids_key, mask_key = self._tokens
        try:
            fields = _at(batch, path)
            ids, mask = fields.get(ids_key), fields.get(mask_key)
        except _WRONG_PATH:
            return None, None
        if type(mask) is type(ids) and getattr(mask, "is_nested", True) is False and not ids.is_nested:
            size = mask.shape  # of a torch tensor, the usual case
            if len(size) >= 2 and size == ids.shape:
                return _count_nonzero(mask), size.numel()
        shape = _shape(mask)
        if len(shape) >= 2 and (ids is None or shape == _shape(ids)):
            return _count_nonzero(mask), _elements(mask)
        return _elements(ids), None

    def _choose(self, batch: Any) -> _Axis | None:
        parts = list(islice(_parts(batch, ()), _MAX_PARTS))
        self._tokens = next(
            (
                (path, *keys)
                for path, part in parts
                for keys in _TOKEN_KEYS
                if isinstance(part, Mapping) and any(_elements(part.get(key)) for key in keys)
            ),
            None,
        )
        axes = [axis for path, part in parts if (axis := _axis_of(path, part))]
        axis = self._axis = self._confirmed(axes, parts) or _likeliest(axes, batch)
        if axis is not None and axis.size != self.batch_size and (doubt := self._doubt(axis, axes)):
            self._note(
                f"{doubt}, and the samples in the first batch were taken to be {axis.size}. "
                "If that is wrong, set samples_per_batch."
            )
        return axis

    def _confirmed(self, axes: list[_Axis], parts: list[tuple[_Path, Any]]) -> _Axis | None:
        """Arrays first: a pair of fields is no batch of two."""
        size = self.batch_size
        arrays = [axis for axis in axes if not axis.is_list]
        agree = len({axis.size for axis in arrays}) == 1
        if size is None or (
            agree and arrays[0].size < size and not any(a.is_list for a in axes if a.size == size)
        ):
            return None  # the data may be shorter than one batch
        if agree and arrays[0].size == size:
            return arrays[0]
        if fitting := next(
            (axis for axis in axes if axis.size == size and (axis.path or not arrays[1:])), None
        ):
            return fitting
        time_major = [(path, part) for path, part in parts if _shape(part)[1:2] == (size,)]
        if time_major and len(time_major) == len(arrays):
            return _Axis(time_major[0][0], lambda array: int(array.shape[1]), size)
        return next((axis for axis in axes if axis.size == size), None)

    def _doubt(self, axis: _Axis, axes: list[_Axis]) -> str:
        sizes = {each.size for each in axes if not each.is_list}
        if axis.is_list and sizes:
            return "A batch holds a list of arrays"
        if len(sizes) > 1:
            return "The arrays in a batch differ in length"
        if self.batch_size and (axis.size > self.batch_size or axis.size == 1):
            return f"The loader's batch_size is {self.batch_size}"
        return ""


def shapes_of(batch: Any) -> tuple[tuple[int, ...], ...]:
    """Of its arrays, in order."""
    found = (_shape(part) for _, part in islice(_parts(batch, ()), _MAX_PARTS))
    return tuple(shape for shape in found if shape)


def _likeliest(axes: list[_Axis], batch: Any) -> _Axis | None:
    """With no loader to ask: the first array, unless the batch looks like lists of samples."""
    arrays, lists = [a for a in axes if not a.is_list], [a for a in axes if a.is_list]
    agree = len({axis.size for axis in arrays}) <= 1
    for axis in lists:
        first = _at(batch, axis.path)[0]
        siblings = [a for a in lists if a.path and a.path[:-1] == axis.path[:-1] and a.size == axis.size]
        kinds = {type(_at(batch, each.path)[0]) for each in siblings}
        is_detection = len(siblings) > 1 and (len(kinds) > 1 or not agree)
        is_records = isinstance(first, Mapping) and (not agree or axis.size > 2)
        is_long = axis.size > _MOST_FIELDS and not agree
        if is_detection or is_records or is_long or not arrays:
            return axis
    return arrays[0] if arrays else None


def _axis_of(path: _Path, part: Any) -> _Axis | None:
    if getattr(part, "is_nested", False):
        return _Axis(path, lambda nested: int(nested.size(0)), part.size(0))
    if (shape := _shape(part)) and isinstance(shape[0], int):
        return _Axis(path, _first_dimension, shape[0])
    if isinstance(graphs := getattr(part, "num_graphs", None), int):
        return _Axis(path, lambda batch: int(batch.num_graphs), graphs)
    if isinstance(part, list | tuple) and part and _are_alike(part):
        # Plain values are a column of the batch, like an array.
        return _Axis(path, _list_length, len(part), not isinstance(part[0], str | bytes | int | float))
    return None


def _first_dimension(array: Any) -> int:
    return int(array.shape[0])


def _list_length(items: Any) -> int:
    if not isinstance(items, list | tuple):
        raise TypeError("no list")
    return len(items)


def _are_alike(items: Any) -> bool:
    first = items[0]
    if isinstance(first, int | float):
        return all(isinstance(item, int | float) for item in items)
    if isinstance(first, Mapping):
        return all(isinstance(item, Mapping) and item.keys() == first.keys() for item in items)
    return all(type(item) is type(first) and len(_shape(item)) == len(_shape(first)) for item in items)


def _parts(part: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    """Depth first. Of a long list, the first few items tell enough."""
    yield path, part
    inside: Any = ()
    if isinstance(part, list | tuple):
        inside = enumerate(part[: 2 * _MOST_FIELDS])
    elif isinstance(part, Mapping):
        inside = part.items()
    elif dataclasses.is_dataclass(part):
        inside = ((_Field(f.name), getattr(part, f.name, None)) for f in dataclasses.fields(part))
    if len(path) < _MAX_DEPTH:
        for key, each in inside:
            yield from _parts(each, (*path, key))


def _at(batch: Any, path: _Path) -> Any:
    for key in path:
        if type(key) is int and not isinstance(batch, list | tuple | Mapping):
            raise TypeError("an array where a list was")  # indexing it would run on the device
        batch = getattr(batch, key) if type(key) is _Field else batch[key]
    return batch


def _shape(part: Any) -> tuple[int, ...]:
    """A nested tensor's raises, so it has its samples and elements instead."""
    if getattr(part, "is_nested", False):
        return part.size(0), part.numel()
    shape: Any = getattr(part, "shape", None)
    return tuple(shape) if isinstance(shape, tuple) or getattr(shape, "rank", None) else ()


def _elements(array: Any) -> int | None:
    if getattr(array, "is_nested", False):
        return int(array.numel())
    shape, count = _shape(array), 1
    if not shape or None in shape:
        return None
    for length in shape:
        count *= length
    return count


def _count_nonzero(mask: Any) -> Any:
    if hasattr(mask, "is_cuda"):
        # On XLA a count would add a program of its own to each step.
        is_safe = mask.is_cpu or (mask.is_cuda and not is_capturing())
        return mask.count_nonzero() if is_safe else None
    count = sys.modules["numpy"].count_nonzero
    if type(mask).__name__ == "ndarray":
        return int(count(mask))
    # JAX's and TensorFlow's arrays never change, so another thread can wait for them.
    can_wait = getattr(mask, "is_fully_addressable", True) and not type(mask).__name__.startswith("Symbolic")
    return (lambda: int(count(sys.modules["numpy"].asarray(mask)))) if can_wait else None
