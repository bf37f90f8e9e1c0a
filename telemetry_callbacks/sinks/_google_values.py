"""Makes any values fit a log entry, since one bad value would cost its whole request."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from .._core.text import well_formed
from ._scalars import number

# An entry may take about 256 kB in the service's own encoding, which is larger than JSON.
_PART_BYTES = 100_000
_TEXT_CHARACTERS = 16_000
_DEPTH = 12


def plain(value: object, depth: int = 0) -> Any:
    """`value` in JSON's types, with long text cut and non-finite numbers spelt as protobuf spells them."""
    if value is None or isinstance(value, bool) or (type(value) is int and abs(value) < 2**53):
        return value
    if isinstance(value, str):
        text = well_formed(value)
        cut = len(text) - _TEXT_CHARACTERS
        return f"{text[:_TEXT_CHARACTERS]}... ({cut} more characters)" if cut > 0 else str(text)
    if isinstance(value, Mapping) and depth < _DEPTH:
        return {well_formed(str(key))[:500]: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and depth < _DEPTH:
        return [plain(item, depth + 1) for item in value]
    figure = number(value)
    if figure is None:
        return f"<{type(value).__name__}>"
    if math.isfinite(figure):
        return figure
    return "NaN" if math.isnan(figure) else "Infinity" if figure > 0 else "-Infinity"


def split(value: Any) -> Iterator[tuple[Any, int]]:
    """A `plain` value as parts that each fit an entry, with their sizes."""
    size = len(msgspec.json.encode(value))
    if size <= _PART_BYTES or not isinstance(value, (dict, list)):
        yield value, size
    elif len(value) > 1:
        items = list(value.items() if isinstance(value, dict) else value)
        for half in (items[: len(items) // 2], items[len(items) // 2 :]):
            yield from split(type(value)(half))
    elif isinstance(value, dict):
        [(key, only)] = value.items()
        yield from (({key: part}, part_size) for part, part_size in split(only))
    else:
        yield from (([part], part_size) for part, part_size in split(value[0]))
