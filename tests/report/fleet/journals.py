"""Runs with exactly known times, written record by record."""

import os
from pathlib import Path

from telemetry_callbacks._core import records as r
from telemetry_callbacks._core import row_math
from telemetry_callbacks._journal import codec, storage

NOW = 1_700_000_000.0  # where the scripted clock starts
HOUR = 3600
SECOND = 1_000_000


def attempt(
    name,
    *,
    log_dir="telemetry",
    steps=100,
    start=0,
    step=36.0,
    data=0.0,
    ending="completed",
    began=NOW - 48 * HOUR,
    hosts=("node",),
    labels=None,
    more=(),
    version=r.FORMAT_VERSION,
    **settings,
):
    """By default one productive hour. `hosts` go by rank. An `ending` of None is a kill."""
    folder = storage.absolute(storage.join(str(log_dir), name))
    number, token = len(storage.journal_files(folder)) + 1, os.urandom(6).hex()
    first = r.Start(version, name, token, began, world_size=len(hosts), host=hosts[0])
    first.labels = labels or {}
    rows = r.Steps(0, start, [round(step * SECOND)] * steps, [round(data * SECOND)] * steps)
    length = row_math.length(rows)
    records = [first, r.Begin(start, settings), *([r.Roster(list(hosts))] if len(hosts) > 1 else [])]
    records += [rows, r.Window(start + steps, steps, length, length), *more]
    last = r.Steps(length, start + steps, [0], stride=0)
    records.append(r.End(ending, last, "ValueError" * (ending == "failed")) if ending else r.Beat(last))
    location = storage.file_stem(folder, 0, number, token) + ".jsonl"
    storage.write_whole(location, codec.encode(records))
    return Path(location)
