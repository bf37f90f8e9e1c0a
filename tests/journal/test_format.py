import functools
import json
import math
import os
import random
import shutil
from pathlib import Path
from typing import get_args

import pytest

from telemetry_callbacks import Telemetry, list_runs, load_report
from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._core.records import JournalRecord, Scalars
from telemetry_callbacks._journal import codec, summaries
from telemetry_callbacks._report.model import render_html
from telemetry_callbacks._session.state import from_state
from tests.support.accounting import journals, quiet, report
from tests.support.loops import train

# Written by earlier releases. Never regenerate these: every later release must read them as they are.
STORED = Path(__file__).parent / "version-1"
STORED_2 = Path(__file__).parent / "version-2"  # two ranks, a kill, a restart, and the summaries of 0.2.0
ROOT = Path(__file__).parents[2]
# The release that stored them left the time between steps, 104 microseconds on average, out of step time.
CORRECTED = {
    "step_time.median_seconds": 0.071289,
    "step_time.p90_seconds": 0.142624,
    "step_time.p95_seconds": 0.142932,
    "step_time.p99_seconds": 0.214065,
    "step_time.min_seconds": 0.070735,
    "step_time.max_seconds": 1.431211,
    "step_time.mean_seconds": 0.1022534,
    "step_time.deviation_seconds": 0.03109488,
    "throughput.samples_per_second": 112.18308,
    "throughput.tokens_per_second": 1794.9293,
    "throughput.tokens_per_second_per_device": 897.46466,
    "throughput.tflops_per_second_per_device": 0.014022885,
    "throughput.mfu": 0.14022885,
    "checkpoints.advice.seconds_between_failures": 3.7437225,
    "checkpoints.advice.interval_seconds": 1.0953018,
    "input.train.batches_per_sec": 11.116522,
}


def assert_holds(actual, expected):
    """Later releases may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_holds(*pair)
    else:
        assert actual == (pytest.approx(expected) if isinstance(expected, float) else expected)


def test_the_stored_journal_reads_whole():
    figures = load_report(STORED / "run").to_dict()
    assert figures["skipped_lines"] == 0
    expected = json.loads((STORED / "expected.json").read_text())
    for path, value in CORRECTED.items():
        *sections, key = path.split(".")
        section = functools.reduce(dict.__getitem__, sections, expected)
        assert value == pytest.approx(section[key], rel=0.004)
        section[key] = value
    assert_holds(figures, expected)


def test_the_stored_checkpoint_state_reads_whole():
    restored = from_state(json.loads((STORED / "checkpoint-state.json").read_text()))
    assert (restored.run_name, restored.carried.step) == ("run", 20)
    assert restored.carried.totals["productive"] > 0


@pytest.mark.parametrize("looks_for_summaries", [False, True])
def test_the_stored_journal_of_version_2_reads_whole(monkeypatch, looks_for_summaries):
    shutil.copytree(STORED_2 / "run", "telemetry/run")  # reading clears away another release's summaries
    if looks_for_summaries:
        monkeypatch.setattr(summaries, "TAIL_BYTES", 12_000)
    expected = json.loads((STORED_2 / "expected.json").read_text())
    for finding in expected["findings"]:
        del finding["title"], finding["evidence"], finding["advice"]  # their wording may change
    notes = expected.pop("notes")
    [row] = list_runs()  # the stored row has no step time
    assert row["step_seconds"] == expected["step_time"]["median_seconds"]
    figures = load_report("telemetry/run").to_dict()
    assert_holds(figures, expected)
    assert set(notes) <= set(figures["notes"])
    assert [(each["status"], each["end_step"]) for each in figures["attempts"]] == [
        ("killed", 95),
        ("completed", 120),
    ]
    assert [row["step"] for row in load_report("telemetry/run").history()] == [
        *range(10, 91, 10),
        *range(90, 121, 10),
    ]


def test_the_stored_checkpoint_state_of_version_2_goes_on_with_its_run(clock):
    with Telemetry(**quiet(run_name=None)) as telemetry:
        telemetry.load_state_dict(json.loads((STORED_2 / "checkpoint-state.json").read_text()))
        with telemetry.step(80):
            clock.sleep(1)
    figures = load_report(telemetry.run_dir).to_dict()
    assert (figures["run_name"], figures["steps"]) == ("run", 81)
    assert [(each["start_step"], each["end_step"]) for each in figures["attempts"]] == [(0, 80), (80, 81)]
    stored = json.loads((STORED_2 / "checkpoint-state.json").read_text())["carried"]["totals"]
    assert figures["seconds"]["productive"] == pytest.approx(stored["productive"] / 1e6 + 1)


def test_each_record_type_and_field_is_documented():
    manual = (ROOT / "docs" / "journal.md").read_text()
    for kind in get_args(JournalRecord):
        (row,) = [
            line for line in manual.splitlines() if line.startswith(f"| `{kind.__struct_config__.tag}` |")
        ]
        assert [name for name in kind.__struct_fields__ if f"`{name}`" not in row] == []


def test_a_newer_version_is_refused(clock):
    train(clock, [1])
    path = journals()[0]
    path.write_text(path.read_text().replace('"version":2', '"version":3'))
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        report()


def test_a_torn_last_line_is_skipped_and_counted(clock):
    train(clock, [1] * 5)
    with journals()[0].open("a") as journal:
        journal.write('{"type":"steps","at":50')
    assert (report()["skipped_lines"], report()["wall_seconds"]) == (1, 5)
    assert any("torn" in note for note in report()["notes"])


def test_a_journal_that_passed_through_windows_reads_the_same(clock):
    train(clock, [1] * 5)
    before, path = report(), journals()[0]
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert report() == before


def test_values_that_json_lacks_read_back():
    values = {"nan": math.nan, "up": math.inf, "down": -math.inf, "null": 1.0, "half \ud800": 2.0}
    line = codec.encode([Scalars(0, 0, values)])
    json.loads(line, parse_constant=pytest.fail)
    read = codec.decode(line).values
    assert math.isnan(read.pop("nan"))
    assert read == {"up": math.inf, "down": -math.inf, "null": 1.0, r"half \ud800": 2.0}


@pytest.mark.parametrize("content", [b"", b"\0" * 100, b"[" * 100_000, b"x" * (17 << 20)], ids=len)
def test_the_wrong_kind_of_file_gets_a_clear_error(content):
    Path("telemetry/run/journal/rank-00000").mkdir(parents=True)
    Path("telemetry/run/journal/rank-00000/attempt-0001-ab.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match="journal"):
        report()


ODD = [0, -1, 1, 7, 2**40, 2**63 - 1, -(2**63), 1e308, "nan", "inf", "", "x", None, [], {}, [[]], True]


def damage_value(value, dice):
    if isinstance(value, dict | list) and value and dice.random() < 0.9:
        key = dice.choice(list(value)) if isinstance(value, dict) else dice.randrange(len(value))
        if dice.random() < 0.1:
            del value[key]
        else:
            value[key] = damage_value(value[key], dice)
        return value
    return dice.choice(ODD)


def damage(lines, dice):
    index, roll = dice.randrange(len(lines)), dice.random()
    if roll < 0.7 and codec.decode(lines[index]):
        lines[index] = json.dumps(damage_value(json.loads(lines[index]), dice)).encode()
    elif roll < 0.8:
        lines[index] = lines[index][: dice.randrange(len(lines[index]) + 1)] + dice.randbytes(3)
    elif roll < 0.9:
        lines.insert(index, dice.choice(lines))
    else:
        del lines[index]


def test_a_damaged_journal_gives_a_report_or_a_clear_error():
    shutil.copytree(STORED / "run", "telemetry/run")
    originals = {path: path.read_bytes() for path in sorted(Path("telemetry").rglob("*.jsonl"))}
    for seed in range(int(os.environ.get("FUZZ_ROUNDS", 300))):
        dice = random.Random(seed)
        for path, content in originals.items():
            lines = content.splitlines()
            for _ in range(dice.randint(0, 6)):
                damage(lines, dice)
            path.write_bytes(b"\n".join(lines))
        try:
            result = load_report("telemetry/run", last_seconds=dice.choice([None, 5]))
        except InputError:
            continue
        figures = json.loads(json.dumps(result.to_dict(), allow_nan=False))
        assert sum(figures["seconds"].values()) == pytest.approx(figures["wall_seconds"]), seed
        assert min(figures["seconds"].values()) >= 0, seed
        assert str(result)
        if seed % 10 == 0:
            assert render_html(result)
