"""Reads the training rows of one metrics file or console log, and counts whatever else it holds."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec

from .._core.errors import InputError
from .._core.text import printable
from .json_objects import decoder, json_objects, too_deep
from .maxtext_columns import COLUMNS, WIDTH
from .text_files import EXPECTED_FORM, MAX_LINE_LENGTH, CutShortError, OnRead, read_blocks

MetricRow = tuple[int, Sequence[float]]  # a step and a value per column, NaN where there is none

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

_STEP_LINE = "completed step:"
_EVALUATION_LINE = re.compile(r"eval metrics after step|[Cc]ompleted eval step")
_JSON_START = re.compile(r"\{|\[\s*[\[{]")
# An array of rows, or rows that a formatter has spread over lines.
_JSON_DOCUMENT = re.compile(r"\s*(\[\s*\{|\{[ \t]*\n)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LOG_KEYS = {name: column.key for column in COLUMNS for name in column.log_names}
_LOG_DECIMALS = 3

_StepNumber = Annotated[float, msgspec.Meta(ge=0, le=_LARGEST_STEP, multiple_of=1)]
_Signed = Annotated[float, msgspec.Meta(ge=-_LARGEST_VALUE, le=_LARGEST_VALUE)]
_Unsigned = Annotated[float, msgspec.Meta(ge=0, le=_LARGEST_VALUE)]

# The fast path takes only a row that has a step time, the first column, and nothing to repair or count.
_plain_row = msgspec.json.Decoder(
    msgspec.defstruct(
        "PlainRow",
        [
            ("step", _StepNumber),
            ("c0", _Unsigned),
            *((f"c{i}", _Signed if COLUMNS[i].signed else _Unsigned, math.nan) for i in range(1, WIDTH)),
            ("run_name", str, ""),
        ],
        rename={f"c{i}": column.key for i, column in enumerate(COLUMNS)},
        gc=False,
    )
).decode


class MetricRows(NamedTuple):
    """The steps and values of many rows at once, since a call for each would cost more than parsing it."""

    steps: list[int]
    values: list[float]  # `WIDTH` for each step


@dataclass
class LeftOut:
    """What the files held besides clean rows."""

    skipped: Counter[str] = field(default_factory=Counter)
    first_unusable: dict[str, int] = field(default_factory=dict)  # key -> step
    run_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def describe(skipped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {what}{'s' * (count != 1)}" for what, count in skipped.items() if count)


def read_rows(path: str, left_out: LeftOut, progress: OnRead | None = None) -> Iterator[MetricRows]:
    """Yield rows in the file's order. A file with none raises `InputError`."""
    parser = _RowParser(path, left_out)
    found = False
    try:
        for rows in parser.parse(read_blocks(path, progress)):
            if rows.steps:
                found = True
                yield rows
    except RecursionError as error:
        raise too_deep(path) from error
    except CutShortError as error:
        if not found:
            raise
        left_out.notes.append(f"{error}; its earlier rows are used")
    if not found:
        raise InputError(
            f"{printable(path)}: no training steps, only {describe(parser.skipped)}; expected "
            "a MaxText metrics file (a JSON object with 'step' on each line) or 'completed step:' log lines; "
            f"{EXPECTED_FORM}"
        )
    left_out.skipped.update(parser.skipped)


class _RowParser:
    def __init__(self, path: str, left_out: LeftOut) -> None:
        self.skipped: Counter[str] = Counter()
        self._path = path
        self._left_out = left_out
        self._losses_in_full = 0

    def parse(self, blocks: Iterator[list[str]]) -> Iterator[MetricRows]:
        first = next(blocks)
        blocks = itertools.chain([first], blocks)
        return self._objects(blocks) if _JSON_DOCUMENT.match("".join(first)) else self._lines(blocks)

    def _objects(self, blocks: Iterable[list[str]]) -> Iterator[MetricRows]:
        for fields in json_objects(blocks, self._path):
            if row := self._json_row(fields):
                yield MetricRows([row[0]], list(row[1]))

    def _lines(self, blocks: Iterable[list[str]]) -> Iterator[MetricRows]:
        count = 0
        for lines in blocks:
            count += len(lines)
            if lines and len(lines[-1]) > MAX_LINE_LENGTH:
                limit = MAX_LINE_LENGTH >> 20
                raise InputError(f"{printable(self._path)}: line {count} is longer than {limit} MB")
            yield self._block(lines)

    def _block(self, lines: list[str]) -> MetricRows:
        rows, unread = MetricRows([], []), iter(lines)
        done = 0
        while done < len(lines):
            if lines[done].startswith("{"):
                plain: list[Any] = []
                # This stops after the first line that needs more care, and keeps those before it.
                with contextlib.suppress(msgspec.DecodeError):
                    plain.extend(map(_plain_row, unread))
                self._add_plain(plain, rows)
                done += len(plain)
            else:
                next(unread)
            if done < len(lines) and (row := self._parse_line(lines[done])):
                rows.steps.append(row[0])
                rows.values.extend(row[1])
            done += 1
        return rows

    def _add_plain(self, plain: list[Any], rows: MetricRows) -> None:
        fields: list[Any] = functools.reduce(operator.iadd, map(msgspec.structs.astuple, plain), [])
        for name in dict.fromkeys(fields[WIDTH + 1 :: WIDTH + 2]):
            self._saw_run(name)
        del fields[WIDTH + 1 :: WIDTH + 2]
        rows.steps.extend(map(int, fields[:: WIDTH + 1]))
        del fields[:: WIDTH + 1]
        rows.values.extend(fields)

    def _parse_line(self, line: str) -> MetricRow | None:
        line = line.strip(" \t\0\n")
        if not line:
            self.skipped[BLANK] += 1
        elif _STEP_LINE in line:
            return self._logged(line)
        elif _JSON_START.match(line) or '"step"' in line:
            return self._json_row(_json_object(line.rstrip(",")))
        else:
            self.skipped[EVALUATION if _EVALUATION_LINE.search(line) else OTHER] += 1
        return None

    def _json_row(self, fields: Mapping[str, object] | None) -> MetricRow | None:
        if fields is None:
            self.skipped[TORN] += 1
            return None
        if not any(column.key in fields for column in COLUMNS):
            self.skipped[EVALUATION if any(key.startswith("eval/") for key in fields) else OTHER] += 1
            return None
        return self._checked(fields)

    def _logged(self, line: str) -> MetricRow | None:
        if overwritten := line.count(_STEP_LINE) - 1:
            self.skipped[TORN] += overwritten
        text = _COLOUR.sub("", line.rpartition(_STEP_LINE)[2])
        # Log exports wrap the line in a JSON or CSV string.
        step, *parts = re.split(r'["\\]', text, maxsplit=1)[0].split(",")
        pairs = [(name.strip(), value.strip()) for name, _, value in (part.partition(":") for part in parts)]
        fields = {_LOG_KEYS[name]: value for name, value in pairs if name in _LOG_KEYS}
        if not self._is_whole(pairs):
            self.skipped[TORN] += 1
            return None
        return self._checked({**fields, "step": step})

    def _is_whole(self, pairs: list[tuple[str, str]]) -> bool:
        """Whether a logged step line is whole.

        Every version of the step line has a loss, and a tear can cut off its last digits.
        """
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

    def _checked(self, fields: Mapping[str, object]) -> MetricRow | None:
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
                first = self._left_out.first_unusable
                first[column.key] = min(int(step), first.get(column.key, _LARGEST_STEP))
        if all(map(math.isnan, values)):
            return None
        self._saw_run(fields.get("run_name"))
        return int(step), values

    def _saw_run(self, name: object) -> None:
        names = self._left_out.run_names
        if name not in names and name and isinstance(name, str) and len(names) < _MOST_RUN_NAMES:
            names.append(name)


def _is_step(step: float) -> bool:
    return 0 <= step <= _LARGEST_STEP and step.is_integer()


def _json_object(line: str) -> dict[str, object] | None:
    try:
        parsed = decoder.decode(line)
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
