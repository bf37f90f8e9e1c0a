"""Finds how many samples a batch has, from what its loader drew and from its shapes."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from ..._core import count_sources as sources
from .loaders import Drawn
from .parts import PLAIN, WRONG_PATH, Path, are_alike, getter_for, part_at, parts_of, shape_of

_MOST_FIELDS = 4  # a longer list of alike arrays is taken for samples, unless the loader says otherwise
_MOST_RIVALS = 4


class SampleCount(Struct, frozen=True, gc=False):
    """A batch's number of samples, where that came from, and any doubt about it."""

    size: int | None
    source: str
    doubt: str = ""  # the reason, if the source is a guess or is disputed


class _Axis(Struct, frozen=True):
    """Something in a batch that has a length, and may be its samples."""

    path: Path
    length: Callable[[Any], int]
    size: int  # in the batch in which it was found
    shape: tuple[int, ...] = ()  # a list of plain values is like an array; any other list has none
    is_stated: bool = False  # a batch of graphs, or of packed sequences, says how many it has
    is_fields: bool = False  # a short tuple, such as (inputs, targets)

    def size_in(self, batch: Any) -> int | None:
        try:
            return self.length(part_at(batch, self.path))
        except WRONG_PATH:
            return None


class _Plan(Struct, frozen=True):
    """All that a count rested on. A batch that is the same in these ways has the same count."""

    kind: type
    drawn: Drawn | None
    axes: list[tuple[Callable[[Any], Any], Callable[[Any], int], int]]  # a part, its measure and its size
    count: SampleCount


class SampleReader:
    """Counts the samples in one loader's batches.

    Remembers where one loader's batches show their size, and looks again when that place fails.
    """

    def __init__(self) -> None:
        self.first_axis_is_samples = False  # by the framework's own rule, as in Keras
        self.is_time_major = False
        self._axis: _Axis | None = None
        self._rivals: list[_Axis] = []  # as long as the chosen one, when a full batch confirmed it
        self._likeliest: _Axis | None = None  # of the last batch, if none of its axes fitted the loader
        self._largest_confirmed = 0
        self._judged = SampleCount(None, sources.GUESS)  # the axis, where there is no loader to ask
        self._last: SampleCount | None = None
        self._plan: _Plan | None = None
        self._largest: tuple[type, Callable[[Any], Any]] | None = None  # a kind of batch, and its array

    def count(self, batch: Any, drawn: Drawn | None) -> SampleCount:
        """Count a batch. Once two in a row have the same count, the next are only compared with them."""
        plan = self._plan
        if plan is not None and type(batch) is plan.kind and drawn == plan.drawn:
            try:
                for part, length, size in plan.axes:
                    if length(part(batch)) != size:
                        break
                else:
                    return plan.count
            except WRONG_PATH:
                pass
        self._likeliest = None
        count = self._count_anew(batch, drawn)
        self._plan = self._plan_for(batch, drawn, count) if count == self._last else None
        self._last = count
        return count

    def work_in(self, batch: Any, count: SampleCount) -> int | None:
        """Measure a batch that has just been counted, with no guess: by its largest array, or its samples."""
        if self._largest is not None and type(batch) is self._largest[0]:
            try:
                elements: int = math.prod(self._largest[1](batch).shape)
            except WRONG_PATH:
                return None
            return elements
        return None if count.doubt else count.size

    def _plan_for(self, batch: Any, drawn: Drawn | None, count: SampleCount) -> _Plan | None:
        rivals = [] if drawn is not None and drawn.is_exact else self._rivals
        axes = []
        for axis in filter(None, [self._axis, self._likeliest, *rivals]):
            if (size := axis.size_in(batch)) is None:
                return None
            axes.append((getter_for(batch, axis.path), axis.length, size))
        return None if count.size is None else _Plan(type(batch), drawn, axes, count)

    def _count_anew(self, batch: Any, drawn: Drawn | None) -> SampleCount:
        size = None if self._axis is None else self._axis.size_in(batch)
        if drawn is None:
            if size is None:
                return self._judge_alone(batch)
            if self._judged.doubt:
                return SampleCount(size, self._judged.source, self._judged.doubt)
            return self._unless_rivals_differ(batch, size, sys.maxsize)
        if size is not None and self._largest_confirmed:
            if not drawn.is_exact and size <= drawn.size:
                return self._unless_rivals_differ(batch, size, drawn.size)
            if size == drawn.size:
                self._largest_confirmed = max(self._largest_confirmed, size)
                return SampleCount(size, sources.LOADER)
        return self._hold_against(batch, drawn, size)

    def _search(self, batch: Any) -> list[_Axis]:
        """List a batch's axes, and note its largest array, unless that is one of a list of samples."""
        axes = [axis for path, part in parts_of(batch) if (axis := _axis_of(path, part))]
        arrays = [axis for axis in axes if axis.length is _first_dimension and None not in axis.shape]
        largest = max(arrays, key=lambda axis: math.prod(axis.shape), default=None)
        self._largest = None
        if largest is not None and not any(_holds_as_sample(axis, largest) for axis in axes):
            self._largest = type(batch), getter_for(batch, largest.path)
        return axes

    def _hold_against(self, batch: Any, drawn: Drawn, usual: int | None) -> SampleCount:
        """Look for an axis as long as the loader says. `usual` is the length of the last one that was."""
        axes = self._search(batch)
        if matching := _matching(axes, drawn.size):
            self._axis, self._rivals = matching[0], matching[1 : 1 + _MOST_RIVALS]
            self.is_time_major = matching[0].length is _second_dimension
            self._largest_confirmed = 0 if matching[0].is_fields else max(self._largest_confirmed, drawn.size)
            self._judged = SampleCount(None, sources.LOADER)
            if not drawn.is_exact and _may_fit_by_chance(matching[0], axes, self.first_axis_is_samples):
                return SampleCount(
                    drawn.size, sources.GUESS, "A batch may be as long as the loader's by chance"
                )
            return SampleCount(drawn.size, sources.LOADER)
        lengths = {axis.size for axis in axes if axis.shape or axis.is_stated}
        if usual is not None and self._is_plausible(usual, drawn, lengths):
            return SampleCount(usual, sources.BATCH)  # the collate function has left some out
        found = self._likeliest = _likeliest(axes, batch)
        if found is not None and found.is_stated:
            return SampleCount(found.size, sources.BATCH)
        if drawn.is_exact and not lengths:
            return SampleCount(drawn.size, sources.LOADER)
        if found is None:
            return SampleCount(drawn.size, sources.GUESS, "A batch shows no size, and may not be full")
        is_short = found.size < drawn.size and (2 * found.size > drawn.size or not drawn.is_exact)
        doubt = f"The loader gave a batch {drawn.size} samples, but its likeliest axis is {found.size} long"
        return SampleCount(found.size if is_short else drawn.size, sources.DISPUTED, doubt)

    def _is_plausible(self, size: int, drawn: Drawn, first_axes: set[int]) -> bool:
        """Whether an axis that the loader has confirmed before can be believed against it now."""
        is_list = self._axis is not None and not self._axis.shape
        return drawn.size / 2 < size <= self._largest_confirmed and (is_list or first_axes == {size})

    def _unless_rivals_differ(self, batch: Any, size: int, most: int) -> SampleCount:
        """Give `size` as the count, unless another axis that fitted as well now differs.

        With no exact size to hold it against, an axis that fitted by chance shows when others differ.
        """
        for rival in self._rivals:
            other = rival.size_in(batch)
            if other is None or other > most:
                self._rivals = [each for each in self._rivals if each is not rival]
            elif other != size:
                doubt = f"A batch has axes of {size} and of {other}, and either could be its samples"
                return SampleCount(min(size, other), sources.DISPUTED, doubt)
        return SampleCount(size, self._judged.source)

    def _judge_alone(self, batch: Any) -> SampleCount:
        """Count a batch's samples by its shapes alone.

        With no loader to ask, an axis is certain only if it is the one that all arrays share.
        """
        axes, self.is_time_major = self._search(batch), False
        shapes = [axis.shape for axis in axes if axis.shape]
        agree = len({shape[0] for shape in shapes}) == 1
        if self.first_axis_is_samples and agree:
            self._axis, source = next(axis for axis in axes if axis.shape), sources.TRAINER
        else:
            axis = self._axis = _likeliest(axes, batch)
            is_sure = axis is not None and (axis.is_stated or (agree and _is_only_shared_axis(axis, axes)))
            source = sources.BATCH if is_sure else sources.GUESS
            self._rivals = [each for each in axes if not each.is_fields and each is not axis and agree]
            del self._rivals[_MOST_RIVALS:]
        size = None if self._axis is None else self._axis.size
        doubt = f"No loader tells a batch's size, and the first was taken to have {size} samples"
        self._judged = SampleCount(size, source, doubt if source == sources.GUESS else "")
        return self._judged


def _axis_of(path: Path, part: Any) -> _Axis | None:
    if getattr(part, "is_nested", False) is True:
        return _Axis(path, lambda nested: int(nested.size(0)), part.size(0), is_stated=True)
    if isinstance(part, tuple) and hasattr(part, "batch_sizes"):  # torch keeps these on the host
        return _Axis(path, _packed_sequences, _packed_sequences(part), is_stated=True)
    if isinstance(graphs := getattr(part, "num_graphs", None), int):
        return _Axis(path, lambda batch: int(batch.num_graphs), graphs, is_stated=True)
    if (shape := shape_of(part)) and isinstance(shape[0], int):
        return _Axis(path, _first_dimension, shape[0], shape)
    if isinstance(part, list | tuple) and part and are_alike(part):
        shape = (len(part),) if isinstance(part[0], PLAIN) else ()
        is_fields = isinstance(part, tuple) and len(part) <= _MOST_FIELDS
        return _Axis(path, _list_length, len(part), shape, is_fields=is_fields)
    return None


def _matching(axes: list[_Axis], size: int) -> list[_Axis]:
    """The axes of that length, best first. Arrays go before lists, as (inputs, targets) has length two."""
    arrays = [axis for axis in axes if axis.shape or axis.is_stated]
    found = [axis for axis in arrays if axis.size == size]
    lists = [axis for axis in axes if axis.size == size and axis not in arrays]
    if len(found) < len(arrays) or not found:
        # A list inside the batch is likelier than an item of it that has this length by chance.
        found = [axis for axis in lists if axis.path] + found + [axis for axis in lists if not axis.path]
    else:
        # Three images of three colours, for example: a short batch will tell them apart.
        found += [axis for axis in lists if axis.size > 2 and not axis.is_fields]
    wide = [axis for axis in arrays if len(axis.shape) > 1]
    narrow_agree = all(axis.size == size for axis in arrays if axis not in wide)
    is_confirmed = len(wide) < len(arrays) and all(axis.size == size for axis in arrays)
    if wide and narrow_agree and not is_confirmed and all(axis.shape[1] == size for axis in wide):
        # A tuple of fields has its length whatever the batch holds.
        place = 0 if all(axis.is_fields for axis in found) else len(found)
        found.insert(place, _Axis(wide[0].path, _second_dimension, size, wide[0].shape))
    return found


def _may_fit_by_chance(axis: _Axis, axes: list[_Axis], first_axis_is_samples: bool) -> bool:
    """Whether a batch of unknown size could as well be a short one, with another axis of the full length."""
    arrays = [each for each in axes if each.shape]
    if axis.length is _second_dimension:
        return len(arrays) == 1 or all(each.size < axis.size for each in arrays)
    widths = {each.shape[1] if len(each.shape) > 1 else None for each in arrays}
    may_be_time_first = len(widths) == 1 and (widths.pop() or axis.size) < axis.size
    is_among_shorter = bool(axis.shape) and any(each.size < axis.size for each in arrays)
    return axis.is_fields or is_among_shorter or (may_be_time_first and not first_axis_is_samples)


def _holds_as_sample(axis: _Axis, array: _Axis) -> bool:
    """Whether `axis` is a list, of more than a few fields, with `array` inside."""
    return not axis.shape and axis.size > _MOST_FIELDS and array.path[: len(axis.path)] == axis.path


def _likeliest(axes: list[_Axis], batch: Any) -> _Axis | None:
    """The first array, unless the batch states its size or looks like lists of samples."""
    if stated := next((axis for axis in axes if axis.is_stated), None):
        return stated
    arrays, lists = [a for a in axes if a.shape], [a for a in axes if not a.shape]
    agree = len({axis.size for axis in arrays}) <= 1
    for axis in lists:
        first = part_at(batch, axis.path)[0]
        siblings = [a for a in lists if a.path and a.path[:-1] == axis.path[:-1] and a.size == axis.size]
        kinds = {type(part_at(batch, each.path)[0]) for each in siblings}
        is_detection = len(siblings) > 1 and (len(kinds) > 1 or not agree)
        is_records = isinstance(first, Mapping) and (not agree or axis.size > 2)
        is_long = axis.size > _MOST_FIELDS and not agree
        if is_detection or is_records or is_long or not arrays:
            return axis
    return arrays[0] if arrays else None


def _is_only_shared_axis(axis: _Axis, axes: list[_Axis]) -> bool:
    """Whether arrays that agree in their first axis leave no other reading, such as time first."""
    arrays = [each for each in axes if each.shape]
    could_be_samples = [each for each in axes if not each.shape and not each.is_fields]
    if not axis.shape or any(each.size != axis.size for each in could_be_samples):
        return False
    if all(each.length is _list_length for each in arrays):
        return True
    return len({each.shape[1:2] for each in arrays}) > 1


def _first_dimension(array: Any) -> int:
    return int(array.shape[0])


def _second_dimension(array: Any) -> int:
    return int(array.shape[1])


def _packed_sequences(packed: Any) -> int:
    return int(packed.batch_sizes[0])


def _list_length(items: Any) -> int:
    if not isinstance(items, list | tuple):
        raise TypeError("no list")
    return len(items)
