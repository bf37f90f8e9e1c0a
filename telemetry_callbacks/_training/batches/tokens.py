"""Finds the tokens in a batch, and has them counted with no wait for a device."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..._core import count_sources as sources
from ..._platform.probes import cuda
from .parts import WRONG_PATH, Path, are_alike, elements_of, fields_of, part_at, parts_of, shape_of
from .sequences import SequenceCounter, TokenArrays, TokenCount

_MASK_NAMES = {"input_ids": "attention_mask", "token_ids": "padding_mask"}
_SEQUENCE_ID_NAMES = ("seq_idx", "document_ids")
_BOUNDARY_NAMES = ("cu_seq_lens_q", "cu_seqlens_q", "cu_seq_lens", "cu_seqlens")
_PLAIN_MASKS = 8  # once so many were read, a mask is only summed, on its own device
_EVERY_ITEM = object()  # a step of a path
_UNREADABLE = object()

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
        self._plain_holder: _TokenHolder | None = None  # the only one, if nothing in it marks sequences
        self._own_source: str | None = None
        self._awaits_device = False

    @property
    def source(self) -> str | None:
        found = [self._own_source, self.counter.source]
        if sources.GUESS in found or (self._awaits_device and not any(found)):
            return sources.GUESS
        return found[1] or found[0]

    def look_again(self) -> None:
        """Forget where the tokens were.

        The coming batches may have another form, and hold tokens where the last had none.
        """
        self._places = self._plain_holder = None
        self.has_none = False

    def read(self, batch: Any, is_time_major: bool) -> list[Reading]:
        """Read a batch, and give one reading for each run of tokens, such as a query and its passage."""
        found = self._arrays_in(batch) if self._places else None
        if found is None:
            self._places = _find_places(batch)
            self.has_none = not self._places
            runs = [names for holder in self._places for names in holder.names]
            self._plain_holder = self._places[0] if len(runs) == 1 and not any(runs[0][3:]) else None
            found = self._arrays_in(batch) or []
        return [self._read(arrays, is_time_major) for arrays in found]

    def by_plain_mask(self, batch: Any) -> TokenCount | None:
        """Count the usual batch quickly: one that has one torch mask and nothing that marks sequences."""
        if (holder := self._plain_holder) is None or self.counter.plain_masks < _PLAIN_MASKS:
            return None
        names = holder.names[0]
        try:
            fields = part_at(batch, holder.path) if holder.path else batch
            mask = fields[names.mask]
            if len(fields) != holder.fields or mask.shape != fields[names.ids].shape:
                return None
            if mask.is_cuda:
                return None if cuda.is_capturing() else TokenCount(mask.count_nonzero(), mask.numel())
            array = mask.numpy()
        except WRONG_PATH:
            return None
        # On a small array, `max` takes several times as long.
        is_plain = array.size and array.dtype.kind != "f" and array.item(array.argmax()) <= 1
        return TokenCount(int(sys.modules["numpy"].count_nonzero(array)), array.size) if is_plain else None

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
        arrays = _needed(arrays, shape)
        mask, counter = arrays.mask, self.counter
        on_host = [_on_host(each) for each in arrays]
        if any(each is _UNREADABLE for each in on_host):
            return None if mask is not None else self._guess(math.prod(shape))

        def count() -> TokenCount | None:
            read = [each() if callable(each) else each for each in on_host]
            on_host.clear()  # frees the copies on the device
            if any(each is _UNREADABLE for each in read):
                return None
            *same, boundaries = read
            rows = [None if each is None else _as_rows(each, is_time_major) for each in same]
            return counter.count(TokenArrays._make([*rows, boundaries]))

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
                row if isinstance(row, list | tuple) else _on_host(row)
                for row in ([mask] if rows[0] is ids else mask)
            ]
            if any(row is _UNREADABLE or callable(row) for row in masks):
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
    """Name the arrays of each run of tokens: `input_ids`, or else all such as `query_input_ids`.

    A decoder's own inputs are not counted.
    """

    def present(*names: str) -> str | None:
        return next((name for name in names if name in keys and fields[name] is not None), None)

    keys = [key for key in fields.keys() if isinstance(key, str)]  # noqa: SIM118  # a TensorDict iterates rows
    for ids, mask in _MASK_NAMES.items():
        named = [key for key in keys if ids in key and "decoder" not in key and present(key)]
        if ids in named or (not named and present(mask)):
            named = [ids]
        if named:
            return [
                TokenArrays._make(
                    [present(key.replace(ids, name)) for name in (ids, mask, "labels", "position_ids")]
                    + [
                        present(*each) if key == ids else None
                        for each in (_SEQUENCE_ID_NAMES, _BOUNDARY_NAMES)
                    ]
                )
                for key in named
            ]
    return []


def _needed(arrays: TokenArrays, shape: tuple[int, ...]) -> TokenArrays:
    """Drop the arrays of another shape, such as a four-dimensional mask, and those that add nothing."""
    ids, mask, labels, positions, sequence_ids = (
        each if each is not None and shape_of(each) == shape else None for each in arrays[:5]
    )
    is_told = positions is not None or sequence_ids is not None
    boundaries = None if is_told or not shape_of(arrays.boundaries) else arrays.boundaries
    if mask is not None:
        ids = labels = None
    return TokenArrays(ids, mask, labels, positions, sequence_ids, boundaries)


def _as_rows(array: Any, is_time_major: bool) -> Any:
    if is_time_major and array.ndim == 2:
        return array.T
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])


def _on_host(array: Any) -> Any:
    """Give an array as NumPy's, as a function that gives that on another thread, or as `_UNREADABLE`.

    None stays None.
    """
    numpy = sys.modules.get("numpy")
    if array is None or type(array).__name__ == "ndarray":
        return array
    if numpy is None:
        return _UNREADABLE
    if hasattr(array, "is_cuda"):
        return _from_torch(array)
    # JAX's and TensorFlow's arrays never change, so another thread can wait for them.
    can_wait = getattr(array, "is_fully_addressable", True) and not type(array).__name__.startswith(
        "Symbolic"
    )
    return (lambda: numpy.asarray(array)) if can_wait and hasattr(array, "__array__") else _UNREADABLE


def _from_torch(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return _UNREADABLE
    if tensor.is_cpu:
        return (tensor.detach().float() if tensor.is_floating_point() else tensor).numpy()
    # On XLA a copy would add a program of its own to each step.
    if not tensor.is_cuda or cuda.is_capturing():
        return _UNREADABLE
    # A copy, since the step may write to its batch.
    copy = tensor.detach().to(torch.float32 if tensor.is_floating_point() else torch.int32, copy=True)
    gpu = cuda.gpu(tensor.get_device())
    if (written := gpu.mark()) is None:
        return _UNREADABLE

    def read() -> Any:
        written.wait()
        return _UNREADABLE if (array := gpu.read_array(copy)) is None else array

    return read
