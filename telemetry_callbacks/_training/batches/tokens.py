"""Finds the tokens in a batch, and has them counted with no wait for a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..._core import count_sources as sources
from .host_arrays import UNREADABLE, diagonal_on_host, to_host
from .packing import TokenArrays
from .parts import WRONG_PATH, Path, are_alike, elements_of, fields_of, part_at, parts_of, shape_of
from .plans import TokenPlan, plan_for_arrays, plan_for_mask
from .sequences import SequenceCounter, TokenCount

_MASK_NAMES = {"input_ids": "attention_mask", "token_ids": "padding_mask"}
_OTHER_TEXTS = ("neg", "pos_", "positive", "rejected", "passage", "doc")
# Beside these and no ids, a mask is over a sound's samples or frames, which are no tokens.
_SOUNDS = ("input_values", "input_features", "audio", "waveform", "spectrogram")
_SEQUENCE_ID_NAMES = ("seq_idx", "document_ids")
_BOUNDARY_NAMES = ("cu_seq_lens_q", "cu_seqlens_q", "cu_seq_lens", "cu_seqlens")
# So many batches are read whole at first, and then one in so many. Of the rest, a plain mask is only summed.
_FIRST_LOOKS, _BETWEEN_LOOKS = 8, 128
_EVERY_ITEM = object()  # a step of a path

# A count, or a function that gives one on the thread that may wait for a device.
Reading = TokenCount | Callable[[], TokenCount | None] | None


class _TokenHolder(NamedTuple):
    """A mapping or object in the batch that holds tokens."""

    path: Path
    fields: int  # how many it had, so that a batch of another form is noticed
    names: list[TokenArrays]  # for each run of tokens, the key of each array


class TokenReader:
    """Finds and counts the tokens in one loader's batches.

    Remembers where one loader's batches hold tokens, and looks again when that place is gone.
    """

    def __init__(self) -> None:
        self.counter = SequenceCounter()
        self.has_none = False  # this pass's batches hold no tokens, and need not be read
        self._places: list[_TokenHolder] | None = None
        self._plan: TokenPlan | None = None
        self._batches = 0
        self._own_doubt = ""
        self._own_source: str | None = None
        self._awaits_device = False

    @property
    def source(self) -> str | None:
        found = [self._own_source, self.counter.source]
        if sources.GUESS in found or (self._awaits_device and not any(found)):
            return sources.GUESS
        return found[1] or found[0]

    @property
    def doubt(self) -> str:
        """Why the count of samples may be wrong, going by the tokens so far."""
        return self._own_doubt or self.counter.doubt

    def look_again(self) -> None:
        """Forget where the tokens were.

        The coming batches may have another form, and hold tokens where the last had none.
        """
        self._places = self._plan = None
        self.has_none = False

    def read_by_plan(self, batch: Any) -> TokenCount | None:
        """Count a batch of the usual form with the least work. Call it first; None asks for `read`."""
        self._batches += 1
        if self._plan is None or not self._batches % _BETWEEN_LOOKS:
            return None
        try:
            return self._plan(batch)
        except WRONG_PATH:
            return None

    def read(self, batch: Any, is_time_major: bool) -> list[Reading]:
        """Read a batch, and give one reading for each run of tokens, such as a query and its passage."""
        found = self._arrays_in(batch) if self._places else None
        if found is None:
            self._places = _find_places(batch)
            self.has_none = not self._places
            found = self._arrays_in(batch) or []
        can_plan = self._places and len(found) == 1 and self._batches >= _FIRST_LOOKS and not is_time_major
        self._plan = self._plan_for(found[0]) if can_plan else None
        return [self._read(arrays, is_time_major) for arrays in found]

    def _plan_for(self, arrays: TokenArrays) -> TokenPlan | None:
        assert self._places
        holder, first = self._places[0], arrays.mask if arrays.ids is None else arrays.ids
        is_on_host = type(first).__name__ == "ndarray" or getattr(first, "is_cpu", False)
        if not (is_on_host or (arrays.mask is not None and getattr(first, "is_cuda", False))):
            return None
        shape = shape_of(first)
        has_other_mask = arrays.mask is not None and shape_of(arrays.mask) != shape
        if has_other_mask or _EVERY_ITEM in holder.path or getattr(first, "is_nested", False):
            return None
        needed = zip(holder.names[0], _needed(arrays, shape, with_ids=False), strict=True)
        names = TokenArrays._make(None if array is None else name for name, array in needed)
        if not any(names._replace(mask=None)) and self.counter.plain_masks >= _FIRST_LOOKS - 1:
            return plan_for_mask(holder.path, holder.fields, names.mask, arrays.mask)
        return (
            plan_for_arrays(holder.path, holder.fields, names, type(first), self.counter)
            if is_on_host
            else None
        )

    def _arrays_in(self, batch: Any) -> list[TokenArrays] | None:
        found = []
        try:
            for place in self._places or ():
                for part in _parts_at(batch, place.path):
                    fields = fields_of(part)
                    if fields is None or len(fields) != place.fields:
                        return None
                    for names in place.names:
                        found.append(TokenArrays._make([name and fields[name] for name in names]))
        except WRONG_PATH:
            return None
        return found

    def _read(self, arrays: TokenArrays, is_time_major: bool) -> Reading:
        ids = arrays.ids
        if isinstance(ids, list | tuple) or getattr(ids, "is_nested", False) is True:
            return self._read_ragged(ids, arrays.mask)
        shape = shape_of(arrays.mask if ids is None else ids)
        if not shape or None in shape or 0 in shape:
            return None
        counter, pairs = self.counter, arrays.mask if _is_pairwise(arrays, shape) else None
        if ids is None and len(shape) > 2 and shape[-1] == shape[-2]:
            return None  # a mask for pairs of positions, with no ids to tell which of its values is which
        # Labels of another shape, such as a class for each row, show that a row is one sample.
        looks_for_ends = (
            bool(counter.special.ends)
            and (self._batches <= _FIRST_LOOKS or not self._batches % _BETWEEN_LOOKS)
            and (arrays.labels is None or shape_of(arrays.labels) == shape)
        )
        arrays = _needed(arrays, shape, with_ids=looks_for_ends or self._batches <= _FIRST_LOOKS)
        mask = arrays.mask
        on_host = [to_host(each) for each in arrays]
        if any(each is UNREADABLE for each in on_host):
            return None if mask is not None else self._guess(math.prod(shape))
        if pairs is not None and not is_time_major:
            diagonals = [diagonal_on_host(pairs, offset) for offset in (0, -1)]
            if not any(each is UNREADABLE for each in diagonals):
                on_host[-2:] = diagonals
            elif all(each is None for each in (arrays.position_ids, arrays.sequence_ids, arrays.boundaries)):
                self._own_doubt = "The attention mask cannot be read, and rows may pack several samples each"

        def count() -> TokenCount | None:
            read = TokenArrays._make(each() if callable(each) else each for each in on_host)
            on_host.clear()  # frees the copies on the device
            if any(each is UNREADABLE for each in read):
                return None
            rows = [None if each is None else _as_rows(each, is_time_major) for each in read[:5]]
            diagonals = [None if each is None else each.repeat(shape[0] // len(each), 0) for each in read[6:]]
            return counter.count(TokenArrays._make([*rows, read.boundaries, *diagonals]), looks_for_ends)

        if not any(map(callable, on_host)):
            return count()
        if mask is None:
            self._awaits_device = True
        else:
            self._own_source = self._own_source or sources.MASK
        return count

    def _read_ragged(self, ids: Any, mask: Any) -> Reading:
        """Count the tokens in lists of rows, or in a nested tensor."""
        rows = [ids] if not isinstance(ids, list | tuple) or (ids and isinstance(ids[0], int)) else ids
        lengths = [len(row) if isinstance(row, list | tuple) else elements_of(row) for row in rows]
        if not lengths or None in lengths:
            return None
        positions = sum(filter(None, lengths))
        if isinstance(mask, list | tuple):
            masks = [
                row if isinstance(row, list | tuple) else to_host(row)
                for row in ([mask] if rows[0] is ids else mask)
            ]
            if any(row is UNREADABLE or callable(row) for row in masks):
                return None
            self._own_source = self._own_source or sources.MASK
            return TokenCount(sum(int(sum(row)) for row in masks), positions)
        if len(lengths) > 1 and len(set(lengths)) == 1:
            return self._guess(positions)  # rows of one length may have been padded
        self._own_source = self._own_source or sources.LENGTH
        return TokenCount(positions, None)

    def _guess(self, positions: int) -> TokenCount:
        self._own_source = sources.GUESS
        return TokenCount(positions, None)


def _find_places(batch: Any) -> list[_TokenHolder]:
    places: dict[Path, _TokenHolder] = {}
    for path, part in parts_of(batch):
        if (fields := fields_of(part)) and (names := _token_names(fields)):
            general = tuple(
                _EVERY_ITEM if type(key) is int and _holds_records(part_at(batch, path[:depth])) else key
                for depth, key in enumerate(path)
            )
            places.setdefault(general, _TokenHolder(general, len(fields), names))
    return list(places.values())


def _holds_records(part: Any) -> bool:
    return isinstance(part, list | tuple) and are_alike(part)


def _parts_at(batch: Any, path: Path) -> Iterator[Any]:
    if _EVERY_ITEM not in path:
        yield part_at(batch, path)
        return
    depth = path.index(_EVERY_ITEM)
    if not isinstance(items := part_at(batch, path[:depth]), list | tuple):
        raise TypeError("no list")
    for item in items:
        yield from _parts_at(item, path[depth + 1 :])


def _token_names(fields: Mapping[Any, Any]) -> list[TokenArrays]:
    """Name the arrays of each run of tokens: `input_ids`, and those such as `query_input_ids`.

    Beside `input_ids`, only a run that is named as another text counts: the rest may be copies, as for a
    teacher. A decoder's own inputs do not count, and nor does a prompt that the other runs hold already.
    """

    def present(*names: str) -> str | None:
        return next((name for name in names if name in keys and fields[name] is not None), None)

    keys = [key for key in fields.keys() if isinstance(key, str)]  # noqa: SIM118  # a TensorDict iterates rows
    for ids, mask in _MASK_NAMES.items():
        named = [key for key in keys if ids in key and "decoder" not in key and present(key)]
        if "chosen_labels" in keys:
            named = [key for key in named if not key.startswith("prompt")]
        if ids in named:
            named = [ids, *(key for key in named if key.startswith(_OTHER_TEXTS))]
        elif not named and present(mask) and not any(word in key for key in keys for word in _SOUNDS):
            named = [ids]
        if named:
            return [
                TokenArrays(
                    *[present(key.replace(ids, name)) for name in (ids, mask, "labels", "position_ids")],
                    *[
                        present(*each) if key == ids else None
                        for each in (_SEQUENCE_ID_NAMES, _BOUNDARY_NAMES)
                    ],
                )
                for key in named
            ]
    return []


def _needed(arrays: TokenArrays, shape: tuple[int, ...], *, with_ids: bool) -> TokenArrays:
    """Drop the arrays of another shape, such as a four-dimensional mask, and those that add nothing."""
    ids, mask, labels, positions, sequence_ids = (
        each if each is not None and shape_of(each) == shape else None for each in arrays[:5]
    )
    is_told = positions is not None or sequence_ids is not None
    boundaries = None if is_told or not shape_of(arrays.boundaries) else arrays.boundaries
    if mask is not None:
        ids, labels = ids if with_ids else None, None
    return TokenArrays(ids, mask, labels, positions, sequence_ids, boundaries)


def _is_pairwise(arrays: TokenArrays, shape: tuple[int, ...]) -> bool:
    """Whether the mask has a value for each pair of a row's positions. All rows may share one."""
    pairs = shape_of(arrays.mask)
    return (
        len(shape) == 2 and len(pairs) in (3, 4) and pairs[0] in (1, shape[0]) and pairs[-2:] == shape[1:] * 2
    )


def _as_rows(array: Any, is_time_major: bool) -> Any:
    if is_time_major and array.ndim == 2:
        return array.T
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])
