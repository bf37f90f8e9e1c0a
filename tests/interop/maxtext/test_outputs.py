import csv
import io
import re
from pathlib import Path

import fsspec
import pytest

from tests.interop.maxtext.samples import LOSS, SECONDS, log_line, row, write

PLAIN = r"[0-9.]+"
SIGNED = r"[-+]?\d+(?:\.\d*(?:[eE][-+]?\d+)?)?"
PLAIN_TITLES = ["Step", "Avg Seconds", "Avg TFLOP/s/device", "Avg Tokens/device", "Avg Tokens/s/device"]
SIGNED_TITLES = [
    "Avg Loss",
    "Avg MoE Load Balancing Loss",
    "Avg Grad Norm",
    "Avg Param Norm",
    "Avg Raw Grad Norm",
    "Avg Current Learning Rate",
]
RAMBLE_STEP = re.compile(
    ", ".join([*(f"{t}: ({PLAIN})" for t in PLAIN_TITLES), *(f"{t}: ({SIGNED})" for t in SIGNED_TITLES)])
)


def as_ramble_reads(text):
    matches = map(RAMBLE_STEP.match, text.splitlines())
    return [[float(group) for group in match.groups()] for match in matches if match]


def test_ramble_reads_back_tiny_huge_and_negative_figures(analyze):
    rows = [
        row(100, 2**-20, **{LOSS: -3e-9, "learning/total_weights": 0.0, "perf/per_device_tokens": 1e22}),
        row(101, **{"perf/per_device_tokens": -0.0}),
    ]
    result = analyze(write("a", [rows[0], *rows]), write("b", rows), format="ramble")
    assert result.out.splitlines()[:4] == [
        "Total TFLOPS: 120.0",
        "Total Weights: 4000.0",
        "Total Steps: 2",
        "Number of Devices: 2",
    ]
    assert as_ramble_reads(result.out) == [
        [100, 2**-20, 120 * 2**20, 1e22, 2**31, -3e-9, 0.25, 1, 800.5, 3, 1e-5],
        [101, 2, 60, 0, 1024, 9.5 - 101 / 64, 0.25, 1, 800.5, 3, 1e-5],
    ]


def test_ramble_gets_a_stand_in_only_when_asked(analyze):
    path = write("train.log", [log_line(0), log_line(1)])
    result = analyze(path, format="ramble")
    assert "Norm" not in result.out and "Avg Loss: 9.5" in result.out
    assert "Ramble will drop 2 of 2 steps" in result.err
    result = analyze(path, "--fill-missing", 0, format="ramble")
    assert as_ramble_reads(result.out)[0] == [0, 2, 60, 0, 1024, 9.5, 0, 0, 0, 0, 0]
    assert "wrote 0 where these were missing: Total TFLOPS, Avg Tokens/device" in result.err


@pytest.mark.parametrize(
    ("name", "cell"), [("=1+1", "'=1+1"), (" @a", "' @a"), ("\t-1", "\\t-1"), ('é,"b"', 'é,"b"')]
)
def test_csv_keeps_numbers_exact_and_text_as_text(analyze, name, cell):
    path = write("m.txt", [row(0, 0.1, run_name=name, without=["learning/grad_norm"], **{LOSS: -1.5})])
    (read,) = csv.DictReader(io.StringIO(analyze(path, format="csv").out))
    assert [read[key] for key in ("step", SECONDS, LOSS, "learning/grad_norm")] == ["0", "0.1", "-1.5", ""]
    assert read["run_name"] == cell


def test_the_table_shows_steps_and_summary_and_names_stay_text(analyze):
    rows = [row(step, 2.0 if step else 20.0, run_name="[red]\x1b[2J:smile:") for step in range(4)]
    out = analyze(write("m.txt", rows), format="table").out
    assert out.splitlines()[1].split()[:4] == ["0", "20.000", "6.000", "2048.000"]
    assert "26.000 s" in out and "median 2.000 s" in out and "1 warm-up" in out
    assert "[red]\\x1b[2J:smile:" in out and "\x1b" not in out


@pytest.mark.parametrize("format", ["table", "json", "csv", "ramble"])
def test_output_goes_to_a_file_or_url(analyze, format):
    path = write("m[0].txt", [row(0), row(1)])
    expected = analyze(path, format=format).out
    assert analyze(path, "--output", "out", format=format).out == ""
    analyze(path, "--output", "memory://analyze/out", format=format)
    assert Path("out").read_text() == fsspec.filesystem("memory").cat("/analyze/out").decode() == expected


def test_a_remote_glob_is_expanded(analyze):
    fsspec.filesystem("memory").pipe({f"/hosts/m_{n}": row(0, n).encode() for n in (1.0, 3.0)})
    assert analyze("memory://hosts/m_*").json["steps"][0][SECONDS] == 2
