"""Encodes records as lines, and decodes them.

A journal spells a recurring set of names once, on a `names` line with an `id`. Any dict of any record with
just those keys is then written as a list: the `id`, and the values in order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, get_args

import msgspec
from msgspec import inspect

from .._core import row_math
from .._core.records import Beat, Begin, End, JournalRecord, RankSums, Reduced, Start, Steps, System, Window
from .._core.text import well_formed

_encode = msgspec.json.Encoder().encode
# Not strict, so that "nan" and "inf" read back as floats.
_decode = msgspec.json.Decoder(JournalRecord, strict=False).decode
_KINDS = {kind.__struct_config__.tag: kind for kind in get_args(JournalRecord)}
_LARGEST = 2**62
_FEWEST_NAMES = 3
_MAX_NAME_SETS = 1024
# Names are spelt again after this much, so that reading can begin anywhere, and damage does not spread.
NAMES_REACH_BYTES = 1 << 18

Names = dict[int, list[str]]  # by id


class _NamesLine(msgspec.Struct, tag_field="type", tag="names"):
    id: int
    names: list[str]


class Encoder:
    """Encodes the records of one journal, and spells each recurring set of names once.

    An id never changes its meaning.
    """

    def __init__(self) -> None:
        self.names = b""  # every `names` line so far, for a journal that has to begin again
        self._seen: set[tuple[str, ...]] = set()
        self._ids: dict[tuple[str, ...], int] = {}
        self._spelt_at: dict[int, int] = {}
        self._size = 0
        self._lines: list[bytes] = []

    def encode(self, records: Iterable[JournalRecord]) -> bytes:
        lines = self._lines = []
        for record in records:
            paths = _dict_paths(type(record))
            fields = msgspec.to_builtins(record) if paths else record
            for path in paths:
                _change(fields, path, self._packed)
            self._write(_line(fields))
        return b"".join(lines)

    def _packed(self, values: dict[str, Any]) -> Any:
        keys = tuple(values)
        if keys not in self._seen:
            if len(keys) >= _FEWEST_NAMES and len(self._seen) < _MAX_NAME_SETS:
                self._seen.add(keys)
            return values
        number = self._ids.setdefault(keys, len(self._ids))
        if number not in self._spelt_at or self._size - self._spelt_at[number] > NAMES_REACH_BYTES:
            line = _line(_NamesLine(number, list(keys)))
            if number not in self._spelt_at:
                self.names += line
            self._spelt_at[number] = self._size
            self._write(line)
        return [number, *values.values()]

    def _write(self, line: bytes) -> None:
        self._lines.append(line)
        self._size += len(line)


def encode(records: Iterable[JournalRecord]) -> bytes:
    """Encode records as lines that spell out every name, so that each can be read by itself."""
    return b"".join([_line(record) for record in records])


def decode(line: bytes, names: Names | None = None) -> JournalRecord | None:
    """Decode a line, or give None if it is torn, damaged or no record.

    `names` are those of the lines before it.
    """
    try:
        try:
            record: JournalRecord = _decode(line)
        except msgspec.ValidationError:
            record = _unpacked(msgspec.json.decode(line), names or {})
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return record if _is_sound(record) else None


def learn_names(line: bytes, names: Names) -> bool:
    """Add a `names` line to `names`, and give whether it was one."""
    try:
        found = msgspec.json.decode(line, type=_NamesLine)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    names[found.id] = found.names
    return True


def _unpacked(fields: Any, names: Names) -> JournalRecord:
    def spell(values: Any) -> Any:
        return dict(zip(names[values[0]], values[1:], strict=True)) if isinstance(values, list) else values

    kind = _KINDS[fields["type"]]
    for path in _dict_paths(kind):
        _change(fields, path, spell)
    record: JournalRecord = msgspec.convert(fields, kind, strict=False)
    return record


@functools.cache
def _dict_paths(kind: type) -> list[tuple[str, ...]]:
    """The fields that lead from a record to each of its dicts."""

    def paths(info: inspect.Type, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        if isinstance(info, inspect.DictType) and isinstance(info.key_type, inspect.StrType):
            yield path
        elif isinstance(info, inspect.UnionType):
            for member in info.types:
                yield from paths(member, path)
        elif isinstance(info, inspect.ListType) and isinstance(info.item_type, inspect.StructType):
            yield from paths(info.item_type, path)
        elif isinstance(info, inspect.StructType) and not info.array_like:
            for field in info.fields:
                yield from paths(field.type, (*path, field.encode_name))

    # A reader looks at the two ends of a journal without knowing its names.
    return [] if kind in (Start, Begin, End) else list(paths(inspect.type_info(kind), ()))


def _change(fields: Any, path: tuple[str, ...], change: Callable[[Any], Any]) -> None:
    if isinstance(fields, list):
        for item in fields:
            _change(item, path, change)
    elif isinstance(fields, dict) and (inner := fields.get(path[0])) is not None:
        if len(path) == 1:
            fields[path[0]] = change(inner)
        else:
            _change(inner, path[1:], change)


def _line(record: Any) -> bytes:
    try:
        line = _encode(record)
        if b"null" not in line:
            return line + b"\n"
    except UnicodeEncodeError:
        pass
    return _encode(_spelt_out(msgspec.to_builtins(record))) + b"\n"


def _spelt_out(value: Any) -> Any:
    """Replace what a line cannot hold: JSON has no NaN or infinity, and UTF-8 no lone surrogate."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, dict):
        return {_spelt_out(key): _spelt_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelt_out(item) for item in value]
    return value


def _is_sound(record: JournalRecord) -> bool:
    if isinstance(record, Steps):
        return _are_finished_rows(record)
    if isinstance(record, Window):
        return _is_sound_window(record)
    if isinstance(record, Beat | End):
        return _is_open_row(record.open)
    if isinstance(record, Reduced):
        return (
            all(map(_are_finished_rows, record.rows))
            and (record.window is None or _is_sound_window(record.window))
            and (record.open is None or _is_open_row(record.open))
            and 0 <= record.lead < _LARGEST
        )
    if isinstance(record, RankSums):
        columns: list[Sized] = [record.lag, record.spikes, record.data_lag]
        return all(len(column) == len(record.rows) for column in columns)
    return not isinstance(record, System) or 0 < record.samples < 2**31


def _are_finished_rows(block: Steps) -> bool:
    return block.stride > 0 and row_math.is_sound(block)


def _is_open_row(block: Steps) -> bool:
    return block.stride == 0 and len(block.compute) == 1 and row_math.is_sound(block)


def _is_sound_window(window: Window) -> bool:
    return 0 <= window.steps < _LARGEST and 0 <= window.time < _LARGEST and 0 <= window.at < _LARGEST
