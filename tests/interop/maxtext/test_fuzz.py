"""Whatever the file holds: a result or one line of error, never a traceback."""

import gzip
import json
import os
import random
from pathlib import Path

import msgspec

from telemetry_callbacks._interop import maxtext_rows, maxtext_steps, text_files
from tests.interop.maxtext.samples import LOSS, log_line, row, write

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
FORMATS = ["table", "json", "csv", "ramble"]
SPLINTERS = [
    *(b"{", b"}", b"[", b'"', b"\\", b",", b":", b"\n", b"\r", b"\0", b"\xff", b"\xef\xbb\xbf", b"-", b"e"),
    *(b"NaN", b"null", b"1e999", b"9" * 5000, b"[" * 2000, b"\\ud800", b"completed step:", b'"step"'),
]
VALUES = [
    0,
    -0.0,
    -1,
    5e-324,
    1e100,
    1e308,
    2**53,
    10**30,
    float("nan"),
    None,
    True,
    "",
    "7",
    "\ud800",
    {},
    [[]],
]


def odd_row(generator):
    fields = json.loads(row(generator.randrange(8), window_steps=1))
    for key in generator.sample(list(fields), generator.randint(0, len(fields))):
        fields[key] = generator.choice(VALUES)
    return json.dumps({key: value for key, value in fields.items() if generator.random() > 0.1})


def damage(data, generator):
    at = generator.randint(0, len(data))
    insert = generator.choice([b"", generator.choice(SPLINTERS), generator.randbytes(2)])
    return data[:at] + insert + data[at + generator.choice([0, 1, 40, len(data)]) :]


def damaged_file(generator):
    makers = [row, log_line, lambda step: odd_row(generator)]
    make = generator.choice(makers)
    text = "\n".join(make(step) for step in range(generator.randint(1, 8)))
    data = text.encode(generator.choice(["utf-8", "utf-8", "utf-8", "utf-16"]))
    for _ in range(generator.randint(0, 4)):
        data = damage(data, generator)
    if generator.random() < 0.2:
        data = damage(gzip.compress(data, mtime=0), generator)
    return data


def hosts_lines(generator):
    """Long stretches of plain rows, broken by gaps, restarts, missing keys and odd lines."""
    lines, step, without = [], generator.choice([0, 0, 3]), []
    for _ in range(generator.randint(1, 60)):
        if generator.random() < 0.05:
            step = max(0, step + generator.randint(-10, 3))
        if generator.random() < 0.05:
            without = generator.choice([[], [LOSS]])
        if generator.random() < 0.05:
            lines.append(generator.choice(["", "words", odd_row(generator), row(step) * 2, row(step)[:50]]))
        changes = {LOSS: generator.uniform(-1, 1)}
        lines.append(row(step, generator.uniform(1, 2), without=without, **changes))
        step += 1
    return lines


def test_the_fast_paths_give_exactly_what_reading_row_by_row_gives(analyze, monkeypatch):
    def never_plain(line):
        raise msgspec.DecodeError

    def row_by_row(means, steps, values):
        for at, step in enumerate(steps):
            means.add(step, values[maxtext_steps._span(at)])

    for seed in range(ROUNDS // 3):
        generator = random.Random(seed)
        paths = [write(f"{host}", hosts_lines(generator)) for host in range(generator.randint(1, 4))]
        monkeypatch.setattr(text_files, "_BLOCK_LENGTH", generator.choice([300, 3000, 10**6]))
        monkeypatch.setattr(maxtext_steps, "_ROWS_AT_ONCE", generator.choice([1, 8, 512]))
        fast = analyze(*paths)
        with monkeypatch.context() as slow:
            slow.setattr(maxtext_rows, "_plain_row", never_plain)
            slow.setattr(maxtext_steps.StepMeans, "add_host", row_by_row)
            slow.setattr(text_files, "_BLOCK_LENGTH", 200)
            assert analyze(*paths) == fast, seed


def test_damaged_files_give_a_result_or_a_clear_error(analyze):
    codes = []
    for seed in range(ROUNDS):
        generator = random.Random(seed)
        paths = []
        for host in range(generator.randint(1, 2)):
            data = damaged_file(generator)
            paths.append(Path(f"{host}.gz" if data.startswith(b"\x1f\x8b") else f"{host}"))
            paths[-1].write_bytes(data)
        result = analyze(*paths, format=generator.choice(FORMATS), expect=None)
        if result.json:
            json.dumps(result.json, allow_nan=False)
        codes.append(result.code)
    assert set(codes) == {0, 2}
    assert codes.count(0) > ROUNDS / 3
