"""The table of runs as JSON, from which the page's script makes only the rows that are in view."""

from __future__ import annotations

import base64
import gzip
import io
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from ..._core import categories
from ..html import words as spelling
from ..html.words import ABSENT, category, label
from . import words
from .row import DAMAGED, RunRow
from .totals import GROUPING_FIELDS

MOST_PIECES = 6  # in a run's bar
_MOST_PLAIN_BYTES = 1 << 20  # more is compressed, which the browser undoes a moment after it has loaded
_LONGEST_LABEL = 200

# What a column sorts by, its text, and a smaller line below that.
_Cell = tuple[float | str | None, str, str]


def embedded_runs(
    rows: Sequence[RunRow], links: Mapping[int, str], urgent: Collection[int], now: float, cost: float | None
) -> tuple[str, bool]:
    """Give text that is safe inside a script element, and whether it is base64 of gzip and not plain JSON.

    `links` and `urgent` go by a row's `id`. Runs are compressed one by one, so all are never held at once.
    """
    largest = max((row.device_seconds or 0 for row in rows), default=0)
    label_names: dict[tuple[str, ...], int] = {}
    packed = io.BytesIO()
    with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as stream:
        stream.write(b'{"runs":[')
        for index, row in enumerate(rows):
            run = _run(row, links.get(id(row))) | {
                "isUrgent": id(row) in urgent,
                "cells": _cells(row, now, largest, cost),
                "labelNames": label_names.setdefault(tuple(row.labels), len(label_names)),
                "labels": _shown([text for _, text in row.labels.items()]),
            }
            stream.write(b"," * bool(index) + msgspec.json.encode(run))
        names = msgspec.json.encode([_shown(each) for each in label_names])
        stream.write(b'],"labelNames":' + names + b"}")
        size = stream.tell()
    if size > _MOST_PLAIN_BYTES:
        return base64.b64encode(packed.getbuffer()).decode(), True
    return gzip.decompress(packed.getvalue()).decode().replace("<", "\\u003c"), False


def pieces(seconds: Mapping[str, float], most: int = MOST_PIECES) -> list[tuple[str, float]]:
    """Give the largest categories with their shares, productive time first."""
    total = sum(seconds.values())
    ranked = sorted(seconds.items(), key=lambda item: (item[0] != categories.PRODUCTIVE, -item[1]))
    return [(name, time / total) for name, time in ranked[:most] if time]


def _run(row: RunRow, link: str | None) -> dict[str, Any]:
    which = f" --run {row.run}" if (row.run or 1) > 1 else ""
    command = f"telemetry-callbacks report {shlex.quote(row.run_dir)}{which} --html report.html"
    fields = {field: words.field(row, field) for field in GROUPING_FIELDS}
    return {
        "name": label(words.name(row)),
        "link": link,
        "command": None if link or row.status == DAMAGED else label(command, 1000),
        "device": row.device_seconds or 0,
        "productive": row.device_seconds_by_category.get(categories.PRODUCTIVE, 0),
        "stack": [
            (category(name).tone, round(share * 1000))
            for name, share in pieces(row.device_seconds_by_category)
        ],
        # What a click elsewhere on the page can pick it by.
        "facts": {
            **{field: [label(text)] if text else [] for field, text in fields.items()},
            "host": [label(use.host) for use in row.hosts],
            "finding": [category(fix.category).label for fix in row.findings],
        },
    }


def _cells(row: RunRow, now: float, largest: float, cost: float | None) -> dict[str, _Cell]:
    state, finding = words.state(row), label(row.first_finding or row.reason or "")
    done = "" if row.progress is None else f"{int(row.progress * 100 + 1e-9)}%"
    steps = ABSENT if row.steps is None else spelling.plural(row.steps, "step")
    hours = ABSENT if row.device_seconds is None else words.hours(row.device_seconds, largest)
    loss, share = words.largest_loss(row.device_seconds_by_category) or (None, None)
    return {
        "status": (state, state, ""),
        "goodput": (row.goodput, spelling.percent(row.goodput), ""),
        "loss": (share, spelling.percent(share), category(loss).label if loss else ""),
        "cost": (row.cost, spelling.money(row.cost, cost), ""),
        "hours": (row.device_seconds, hours, spelling.plural(row.devices, "device") if row.devices else ""),
        "step": (row.step_seconds, spelling.duration(row.step_seconds), words.throughput(row) or ""),
        "progress": (row.progress, done, steps),
        "seen": (row.last_seen, ABSENT if row.last_seen is None else words.ago(row, now), ""),
        "finding": (finding or None, finding, ""),
    }


def _shown(texts: Sequence[str]) -> Sequence[str]:
    """Spell texts as `label` does. Nearly all need no change, which is quicker to tell of all at once."""
    is_plain = "".join(texts).isprintable() and max(map(len, texts), default=0) <= _LONGEST_LABEL
    return texts if is_plain else [label(text) for text in texts]
