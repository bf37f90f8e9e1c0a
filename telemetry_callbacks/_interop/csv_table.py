"""Writes rows of figures and users' text as CSV."""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from .._core.text import spreadsheet_text


def write_table(rows: Sequence[Mapping[str, Any]], first_columns: Sequence[str], out: TextIO) -> None:
    """Write rows as a CSV table.

    Other keys follow `first_columns` in alphabetical order. What a row lacks is an empty cell.
    """
    columns = [*first_columns, *sorted({key for row in rows for key in row}.difference(first_columns))]
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(spreadsheet_text, columns))
    for row in rows:
        writer.writerow(spreadsheet_text(c) if isinstance(c, str) else c for c in map(row.get, columns))
