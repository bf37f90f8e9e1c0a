"""The training rows of one metrics file or console log, with a count of whatever else it holds."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import operator
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec

from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._core.text import printable
from telemetry_callbacks._interop.maxtext_columns import COLUMNS, WIDTH
from telemetry_callbacks._interop.text_files import (
    MAX_JSON_DEPTH,
    CutShortError,
    Progress,
    read_blocks,
    refuse_deep_json,
)

Row = tuple[int, Sequence[float]]  # a step and a value per column, NaN where there is none

BLANK = "blank line"
TORN = "torn line"
EVALUATION = "evaluation row"
OTHER = "other line"
REPLAYED = "superseded row"
UNUSABLE = "NaN or invalid value"

# No real figure is this large, and sums of smaller ones cannot overflow.
_LARGEST_VALUE = 1e100
_LARGEST_STEP = 2**53
_MOST_RUN_NAMES = 5

_STEP_LINE = b"completed step:"
_EVALUATION_LINE = re.compile(rb"eval metrics after step|[Cc]ompleted eval step")
_JSON_START = re.compile(rb"\{|\[\s*[\[{]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LOG_KEYS = {name: column.key for column in COLUMNS for name in column.log_names}
_LOG_DECIMALS = 3

_Step = Annotated[float, msgspec.Meta(ge=0, le=_LARGEST_STEP, multiple_of=1)]
_Signed = Annotated[float, msgspec.Meta(ge=-_LARGEST_VALUE, le=_LARGEST_VALUE)]
_Unsigned = Annotated[float, msgspec.Meta(ge=0, le=_LARGEST_VALUE)]

# The fast path takes only a row that has a step time, the first column, and nothing to repair or count.
_plain_row = msgspec.json.Decoder(
    msgspec.defstruct(
        "PlainRow",
        [
            ("step", _Step),
            ("c0", _Unsigned),
            *((f"c{i}", _Signed if COLUMNS[i].signed else _Unsigned, math.nan) for i in range(1, WIDTH)),
            ("run_name", str, ""),
        ],
        rename={f"c{i}": column.key for i, column in enumerate(COLUMNS)},
        gc=False,
    )
).decode


class Rows(NamedTuple):
    """Many rows at once, since a call for each would cost more than parsing it."""

    steps: list[int]
    values: list[float]  # `WIDTH` for each step


@dataclass
class Tally:
    """What the files held besides clean rows."""

    skipped: Counter[str] = field(default_factory=Counter)
    first_unusable: dict[str, int] = field(default_factory=dict)  # key -> step
    run_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def describe(skipped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {what}{'s' * (count != 1)}" for what, count in skipped.items() if count)


def read_rows(path: str, tally: Tally, progress: Progress | None = None) -> Iterator[Rows]:
    """Yield rows in the file's order. A file with none raises `InputError`."""
    parser = _LineParser(path, tally)
    found = False
    try:
        for lines in read_blocks(path, progress):
            if (rows := parser.parse(lines)).steps:
                found = True
                yield rows
    except CutShortError as error:
        if not found:
            raise
        tally.notes.append(f"{error}; its earlier rows are used")
    if not found:
        raise InputError(
            f"{printable(path)}: no training steps, only {describe(parser.skipped)}; expected "
            "a MaxText metrics file (a JSON object with 'step' on each line) or 'completed step:' log lines"
        )
    tally.skipped.update(parser.skipped)


class _LineParser:
    def __init__(self, path: str, tally: Tally) -> None:
        self.skipped: Counter[str] = Counter()
        self._path = path
        self._tally = tally
        self._losses_in_full = 0

    def parse(self, lines: list[bytes]) -> Rows:
        rows, unread = Rows([], []), iter(lines)
        done = plain_rows = 0
        while done < len(lines):
            if lines[done].startswith(b"{"):
                plain: list[Any] = []
                # This stops after the first line that needs more care, and keeps those before it.
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    plain.extend(map(_plain_row, unread))
                self._add_plain(plain, rows)
                done, plain_rows = done + len(plain), plain_rows + len(plain)
            else:
                next(unread)
            if done < len(lines) and (row := self._parse_line(lines[done])):
                rows.steps.append(row[0])
                rows.values.extend(row[1])
            done += 1
        # Each plain row has one bracket of its own, and few have more.
        text = b"".join(lines)
        brackets = len(text) - len(text.replace(b"{", b""))  # faster than `count`
        if b"[" in text or brackets - plain_rows >= MAX_JSON_DEPTH:
            for line in lines:
                if line.startswith(b"{"):
                    refuse_deep_json(line, self._path)
        return rows

    def _add_plain(self, plain: list[Any], rows: Rows) -> None:
        fields: list[Any] = functools.reduce(operator.iadd, map(msgspec.structs.astuple, plain), [])
        for name in dict.fromkeys(fields[WIDTH + 1 :: WIDTH + 2]):
            self._saw_run(name)
        del fields[WIDTH + 1 :: WIDTH + 2]
        rows.steps.extend(map(int, fields[:: WIDTH + 1]))
        del fields[:: WIDTH + 1]
        rows.values.extend(fields)

    def _parse_line(self, line: bytes) -> Row | None:
        line = line.strip(b" \t\0\n")
        if not line:
            self.skipped[BLANK] += 1
        elif _STEP_LINE in line:
            return self._logged(line)
        elif _JSON_START.match(line) or b'"step"' in line:
            return self._irregular(line)
        else:
            self.skipped[EVALUATION if _EVALUATION_LINE.search(line) else OTHER] += 1
        return None

    def _irregular(self, line: bytes) -> Row | None:
        line = line.rstrip(b",")
        fields = _json_object(line, self._path)
        if fields is None:
            # A restarted job appends its first row straight after the torn one.
            fields = _json_object(b"{" + line.rpartition(b"{")[2], self._path)
            self.skipped[TORN] += fields is None or line.count(b"{") > 1
        if fields is None:
            return None
        if not any(column.key in fields for column in COLUMNS):
            self.skipped[EVALUATION if any(key.startswith("eval/") for key in fields) else OTHER] += 1
            return None
        return self._checked(fields)

    def _logged(self, line: bytes) -> Row | None:
        if overwritten := line.count(_STEP_LINE) - 1:
            self.skipped[TORN] += overwritten
        text = _COLOUR.sub("", line.rpartition(_STEP_LINE)[2].decode(errors="replace"))
        # Log exports wrap the line in a JSON or CSV string.
        step, *parts = re.split(r'["\\]', text, maxsplit=1)[0].split(",")
        pairs = [(name.strip(), value.strip()) for name, _, value in (part.partition(":") for part in parts)]
        fields = {_LOG_KEYS[name]: value for name, value in pairs if name in _LOG_KEYS}
        if not self._is_whole(pairs):
            self.skipped[TORN] += 1
            return None
        return self._checked({**fields, "step": step})

    def _is_whole(self, pairs: list[tuple[str, str]]) -> bool:
        """Every version of the step line has a loss, and a tear can cut off its last digits."""
        loss = dict(pairs).get("loss")
        if not loss:
            return False
        if len(loss.partition(".")[2]) >= _LOG_DECIMALS:
            self._losses_in_full += 1
        elif math.isfinite(_number(loss)):
            ends_the_line = pairs[-1][0] == "loss"
            in_full, self._losses_in_full = self._losses_in_full, 0
            return not (ends_the_line and in_full >= 3)
        return True

    def _checked(self, fields: Mapping[str, object]) -> Row | None:
        step = _number(fields.get("step"))
        if not _is_step(step):
            self.skipped[OTHER] += 1
            return None
        values = [math.nan] * WIDTH
        for position, column in enumerate(COLUMNS):
            if column.key not in fields:
                continue
            value = _number(fields[column.key])
            if (-_LARGEST_VALUE if column.signed else 0) <= value <= _LARGEST_VALUE:
                values[position] = value
            else:
                self.skipped[UNUSABLE] += 1
                first = self._tally.first_unusable
                first[column.key] = min(int(step), first.get(column.key, _LARGEST_STEP))
        if all(map(math.isnan, values)):
            return None
        self._saw_run(fields.get("run_name"))
        return int(step), values

    def _saw_run(self, name: object) -> None:
        names = self._tally.run_names
        if name not in names and name and isinstance(name, str) and len(names) < _MOST_RUN_NAMES:
            names.append(name)


def _is_step(step: float) -> bool:
    return 0 <= step <= _LARGEST_STEP and step.is_integer()


def _json_object(data: bytes, source: str) -> dict[str, object] | None:
    """The standard parser, because MaxText writes NaN and Infinity, which msgspec refuses."""
    refuse_deep_json(data, source)
    try:
        parsed = json.loads(data.decode(errors="replace"), parse_int=float)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def _number(value: object) -> float:
    if not isinstance(value, float | str):
        return math.nan
    try:
        return float(value)
    except ValueError:
        return math.nan
