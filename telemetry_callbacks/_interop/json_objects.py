"""The JSON objects of an export: in arrays, a line each or spread over lines, with other text among them."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator

import msgspec

from .._core.errors import InputError
from .._core.text import printable
from .text_files import MAX_LINE_BYTES, CutShortError

JsonText = bytes | msgspec.Raw

_BETWEEN_OBJECTS = re.compile(rb"\}\s*(,?)\s*(?=\{)")
_PUNCTUATION = re.compile(r"[ \t\n\0,\[\]]*(?:\xef\xbb\xbf[ \t\n\[]*)?")  # `cat` keeps a second file's BOM
_NEXT_OBJECT = re.compile(r"(?:\n[ \t\[]*|\}, ?)(?=\{)")
_PIECE_OF_JSON = re.compile(r'":|\A[^A-Za-z]*[0-9}][^A-Za-z]*\Z')
_CUTS_TRIED = 8

_one = json.JSONDecoder(parse_int=len, parse_float=len)  # only its end is wanted
_in_a_row = msgspec.json.Decoder(msgspec.Raw).decode_lines
_in_an_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


def json_objects(chunks: Iterable[bytes], path: str) -> Iterator[JsonText]:
    """Yield each object's text, and each stretch of damage, but no line of prose such as a tool's warning.

    An array that never closes raises `CutShortError` at the end.
    """
    scanner, unread, needed = _Scanner(), b"", 0
    try:
        for chunk in itertools.chain(chunks, [b""]):
            unread += chunk
            if not chunk or len(unread) >= min(needed, MAX_LINE_BYTES):
                found, unread = scanner.scan(unread, is_last=not chunk)
                yield from found
                needed = 2 * len(unread)  # so that a large object is not parsed anew for every chunk
            if len(unread) > MAX_LINE_BYTES:
                limit = MAX_LINE_BYTES >> 20
                raise InputError(f"{printable(path)}: an entry is damaged, or over {limit} MB long")
    except RecursionError as error:
        raise InputError(f"{printable(path)}: JSON is nested too deeply") from error
    if scanner.in_array:
        raise CutShortError(path)


class _Scanner:
    def __init__(self) -> None:
        self.in_array = False

    def scan(self, data: bytes, is_last: bool) -> tuple[list[JsonText], bytes]:
        """What is whole in `data`, and the rest."""
        text = data.decode("latin-1")  # positions stay those of the bytes
        found: list[JsonText] = []
        at, tried_many = 0, False
        while True:
            start = _PUNCTUATION.match(text, at).end()  # type: ignore[union-attr]
            if start == len(text) and not is_last:
                return found, data[at:]
            is_object = text.startswith("{", start)
            opened, closed = text.rfind("[", at, start), text.rfind("]", at, start)
            if closed > opened or (opened > closed and (is_object or start == len(text))):
                self.in_array = opened > closed
            if start == len(text):
                return found, b""
            if is_object and not tried_many:
                tried_many = True
                many, at = _many(data, start)
                found += many
                continue
            end = _end_of_object(text, start, is_last) if is_object else text.find("\n", start)
            if end < 0 and not is_last:
                return found, data[start:]
            at = len(text) if end < 0 else end
            if is_object or _PIECE_OF_JSON.search(text[start : min(at, start + 1000)]):
                found.append(data[start:at])


def _many(data: bytes, start: int) -> tuple[Iterable[JsonText], int]:
    """The fast path. A cut is between two objects exactly if all before it parses."""
    cuts = list(_BETWEEN_OBJECTS.finditer(data, max(start, len(data) - 2**13)))
    for cut in reversed(cuts[-_CUTS_TRIED:]):
        whole = data[start : cut.start() + 1]
        try:
            return _in_an_array(b"[%b]" % whole) if cut[1] else _in_a_row(whole), cut.end()
        except msgspec.DecodeError:
            continue
    return (), start


def _end_of_object(text: str, start: int, is_last: bool) -> int:
    """Where the object ends or, if it is damaged, where the next may begin. -1 if that needs more text."""
    try:
        return _one.raw_decode(text, start)[1]
    except json.JSONDecodeError as error:
        # No JSON token spans lines, so with a line's end after the error, more text would not mend it.
        is_damaged = is_last or text.find("\n", error.pos) >= 0
    following = _NEXT_OBJECT.search(text, start) if is_damaged else None
    return following.end() if following else -1
