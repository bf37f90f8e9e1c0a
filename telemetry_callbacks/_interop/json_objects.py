"""Finds the JSON objects of an export: in arrays, a line each or over many lines, among other text."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from .._core.errors import InputError
from .._core.text import printable
from .text_files import MAX_LINE_LENGTH, CutShortError

_MAX_DAMAGED = 10_000
_PUNCTUATION = re.compile(r"[ \t\n\0,\[\]\ufeff]*")  # `cat` keeps a second file's byte-order mark
_NEXT_OBJECT = re.compile(r"(?:\n[ \t\[]*|\}, ?)(?=\{)")
_PIECE_OF_JSON = re.compile(r'":|\A[^A-Za-z]*[0-9}][^A-Za-z]*\Z')

# The standard parser, because MaxText writes NaN and Infinity, which msgspec refuses.
decoder = json.JSONDecoder(parse_int=float)


def too_deep(path: str) -> InputError:
    """The refusal for JSON on which a parser has run out of stack."""
    return InputError(f"{printable(path)}: JSON is nested too deeply")


def json_objects(blocks: Iterable[list[str]], path: str) -> Iterator[dict[str, Any] | None]:
    """Yield each object, and None for each damaged one. Prose, such as a tool's warning, is passed over.

    An array that never closes raises `CutShortError` at the end.
    """
    scanner, damaged = _Scanner(), 0
    try:
        for block in itertools.chain(filter(None, blocks), [[]]):
            for found in scanner.scan("".join(block)):
                damaged += found is None
                if damaged > _MAX_DAMAGED:
                    raise InputError(f"{printable(path)}: over {_MAX_DAMAGED:,} of its entries are damaged")
                yield found
            if len(scanner.unread) > MAX_LINE_LENGTH:
                limit = MAX_LINE_LENGTH >> 20
                raise InputError(f"{printable(path)}: an entry is damaged, or over {limit} MB long")
    except RecursionError as error:
        raise too_deep(path) from error
    if scanner.in_array:
        raise CutShortError(f"{printable(path)}: the JSON array is cut short")


class _Scanner:
    def __init__(self) -> None:
        self.in_array = False
        self.unread = ""
        self._needed = 0

    def scan(self, more: str) -> Iterator[dict[str, Any] | None]:
        """Yield what `more` makes whole, and keep the rest. No more text means the end of the file."""
        text = self.unread = self.unread + more
        if more and len(text) < self._needed:
            return
        at = 0
        while (start := self._pass_punctuation(text, at)) < len(text):
            found: dict[str, Any] | None = None
            if text[start] == "{":
                found, end = _object_at(text, start, is_last=not more)
            else:
                end = text.find("\n", start)
            if end < 0 and more:
                break
            at = len(text) if end < 0 else end
            if text[start] == "{" or _PIECE_OF_JSON.search(text[start : min(at, start + 1000)]):
                yield found
        self.unread = text[at:]
        # So that a large object is not parsed anew for every block.
        self._needed = min(2 * len(self.unread), MAX_LINE_LENGTH)

    def _pass_punctuation(self, text: str, at: int) -> int:
        start = _PUNCTUATION.match(text, at).end()  # type: ignore[union-attr]
        opened, closed = text.rfind("[", at, start), text.rfind("]", at, start)
        if closed > opened:
            self.in_array = False
        elif opened > closed and text.startswith("{", start):
            self.in_array = True
        return start


def _object_at(text: str, start: int, is_last: bool) -> tuple[dict[str, Any] | None, int]:
    """Decode the object at `start`: give it and its end, or None and where the next may begin.

    The end is -1 if it needs more text.
    """
    try:
        return decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        # No JSON token spans lines, so with a line's end after the error, more text would not mend it.
        is_damaged = is_last or text.find("\n", error.pos) >= 0
    following = _NEXT_OBJECT.search(text, start) if is_damaged else None
    return None, following.end() if following else -1
