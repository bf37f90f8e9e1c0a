"""Stores the state of a fold and takes it up again, exactly.

That state is `Ledger`, `Measurements`, `Reducer`, and any `Struct`, list or dict made of them and of records.
"""

from __future__ import annotations

import functools
import zlib
from collections import Counter
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from msgspec import msgpack

_State = TypeVar("_State")


def dump_state(state: object) -> bytes:
    return msgpack.encode(state)


def load_state(data: bytes, kind: type[_State]) -> _State:
    """Decode stored state. Raise `msgspec.DecodeError` unless `data` holds a `kind`."""
    return msgpack.decode(data, type=kind, dec_hook=_counter)


@functools.cache
def layout_of(kind: type) -> int:
    """A number that changes when a field is added, dropped or renamed in `kind`, at any depth."""
    waiting: list[Any] = [kind]
    fields: dict[type, list[str]] = {}
    while waiting:
        waiting += get_args(each := waiting.pop())
        if isinstance(each, type) and get_origin(each) is None and each not in fields:
            hints = get_type_hints(each)
            fields[each] = list(hints)
            waiting += hints.values()
    return zlib.crc32(repr(list(fields.values())).encode())


def _counter(kind: Any, counts: Any) -> Counter[Any]:
    if get_origin(kind) is not Counter or not isinstance(counts, dict):
        raise TypeError(f"Expected {kind}")
    return Counter(counts)
