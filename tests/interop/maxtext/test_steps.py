import gzip
import json
import math
import random
import statistics
import tracemalloc
from pathlib import Path

import pytest

from telemetry_callbacks._interop.maxtext_steps import read_steps
from tests.interop.maxtext.samples import LOSS, SECONDS, log_line, row, write

CLEAN = [row(step) for step in range(6)]
EVALUATION = '{"eval/avg_loss": 3.0, "step": 0.0, "run_name": "demo"}'


def column(result, key=SECONDS):
    return [step[key] for step in result.json["steps"]]


def test_each_step_is_the_mean_over_the_hosts_that_have_it(analyze):
    write("m_0.txt", [row(0, 1.0), row(1, 2.0), row(2, 3.0)])
    write("m_1.txt", [row(0, 3.0), row(1, 4.0, without=[LOSS])])
    result = analyze("m_*.txt", "./m_0.txt")
    assert column(result) == [2, 3, 3]
    assert column(result, "hosts") == [2, 2, 1]
    assert column(result, LOSS)[1] == 9.5 - 1 / 64
    assert "1 of 3 steps have fewer than 2 hosts" in result.err


def test_replays_count_once_the_last_time_on_each_host(analyze):
    generator = random.Random(1)
    expected = {step: [] for step in range(40)}
    for host in range(5):
        steps = [*range(generator.randint(20, 30)), *range(generator.randint(0, 20), 40), 39]
        rows = [(step, generator.uniform(1, 2)) for step in steps]
        write(f"m_{host}.txt", [row(*pair) for pair in rows])
        for step, seconds in dict(rows).items():
            expected[step].append(seconds)
    result = analyze("m_*.txt")
    assert column(result) == pytest.approx([statistics.mean(values) for values in expected.values()])
    assert result.json["hosts"] == 5


def test_hosts_that_share_a_file_are_averaged_and_their_replays_are_not(analyze):
    lost = [row(step, 9.0) for step in range(6) for _ in range(2)]
    kept = [row(step, seconds) for step in range(2, 8) for seconds in (1.0, 3.0)]
    result = analyze(write("m.txt", lost + kept))
    assert column(result) == [9, 9, 2, 2, 2, 2, 2, 2]
    assert result.json["hosts"] == 2
    assert "8 superseded rows" in result.err and "sharing a file" in result.err


@pytest.mark.parametrize(
    ("extra", "count"),
    [
        (EVALUATION, "1 evaluation row"),
        ("  ", "1 blank line"),
        (row(3)[:90], "1 torn line"),
        (row(3)[90:], "1 torn line"),
        (row(3)[:90] + row(3), "1 torn line"),
        ("\0" * 512 + row(3), "1 superseded row"),
        (row(3, 50.0), "1 superseded row"),
        (row(9, without=["step"]), "1 other line"),
        (row(-1), "1 other line"),
        (row(2.5), "1 other line"),
        ("Saving a checkpoint", "1 other line"),
    ],
    ids=range(11),
)
def test_noise_gives_the_clean_result_and_is_counted(analyze, extra, count):
    clean = analyze(write("clean.txt", CLEAN))
    noisy = analyze(write("noisy.txt", [*CLEAN[:3], extra, *CLEAN[3:]]))
    assert clean.err == ""
    assert (noisy.out, noisy.err) == (clean.out, f"telemetry-callbacks: skipped {count}\n")


@pytest.mark.parametrize(
    "bad", [math.nan, math.inf, None, "n/a", True, [1], -1.0, 1e308, 10**400], ids=range(9)
)
def test_a_bad_value_is_left_out_of_its_mean_only(analyze, bad):
    write("m_0.txt", [row(0), row(1, **{SECONDS: bad, LOSS: 1.0})])
    write("m_1.txt", [row(0), row(1, 3.0, **{LOSS: 2.0})])
    result = analyze("m_*.txt")
    assert (column(result), column(result, LOSS)[1]) == ([2, 3], 1.5)
    assert "1 NaN or invalid value" in result.err and f"{SECONDS} at step 1" in result.err


def test_a_diverged_loss_is_absent_and_named(analyze):
    result = analyze(write("m.txt", [row(0), *(row(step, **{LOSS: math.nan}) for step in (1, 2))]))
    assert column(result, LOSS) == [9.5, None, None]
    assert result.json["totals"]["final_loss"] is None
    assert f"{LOSS} at step 1" in result.err and f"{LOSS} on 2 of 3 steps" in result.err


def test_windows_encodings_and_gzip_give_the_clean_result(analyze):
    clean = analyze(write("clean.txt", CLEAN))
    Path("packed.gz").write_bytes(gzip.compress("\r\n".join(CLEAN).encode("utf-16")))
    assert analyze("packed.gz") == clean


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_rows_in_an_array_or_spread_over_lines_give_the_clean_result(analyze, indent):
    clean, rows = analyze(write("clean.txt", CLEAN)), list(map(json.loads, CLEAN))
    assert analyze(write("array.json", [json.dumps(rows, indent=indent)])) == clean
    assert analyze(write("formatted.json", [json.dumps(fields, indent=indent) for fields in rows])) == clean
    assert analyze(write("a-row-a-line.json", ["[" + ",\n".join(CLEAN) + "]"])) == clean


def test_a_cut_array_is_used_up_to_the_cut(analyze):
    result = analyze(write("array.json", [("[" + ", ".join(map(row, range(200))) + "]")[:-100]]))
    assert result.json["totals"]["steps"] == 199
    assert "the JSON array is cut short" in result.err


def test_a_cut_gzip_is_used_up_to_the_cut(analyze):
    Path("m.gz").write_bytes(gzip.compress("\n".join(map(row, range(200))).encode())[:-100])
    result = analyze("m.gz")
    assert 100 < result.json["totals"]["steps"] < 200
    assert "cut short" in result.err


def test_a_console_log_is_read_among_its_other_lines(analyze):
    lines = [
        "Number of parameters: 1 billion",
        log_line(0, 30.0),
        f"\x1b[32m{log_line(1)}\x1b[0m",
        json.dumps({"textPayload": log_line(2), "severity": "INFO"}),
        "eval metrics after step: 2, loss=1.000",
        log_line(3, 7.0)[:-40],
        log_line(3, 7.0)[:-2],
        log_line(3) + ", lm_loss: 0.000, moe_lb_loss: 0.500",
        "completed step: 4, seconds: 2.000, TFLOP/s/device: 60.000, loss: nan",
    ]
    result = analyze(write("train.log", lines))
    assert column(result) == [30, 2, 2, 2, 2]
    assert column(result, LOSS) == [9.5, 9.375, 9.25, 9.125, None]
    assert column(result, "perf/per_device_tokens_per_sec")[1:] == [1024, 1024, 1024, None]
    assert column(result, "learning/moe_lb_loss")[3] == 0.5
    assert "1 other line, 1 evaluation row, 2 torn lines, 1 NaN" in result.err


@pytest.mark.parametrize("line", [row, log_line])
@pytest.mark.parametrize(
    "lines",
    [
        [(step, 2.0) for step in range(2)],
        [(step, 2.0) for step in range(1500)],
        [*((step, 9.0) for step in range(30)), *((step, 2.0) for step in range(20, 40))],
        [*((step, 9.0) for step in range(30)), *((step, 2.0) for step in range(10, 20))],
        [(step, seconds) for step in range(20) for seconds in (1.0, 3.0)],
    ],
    ids=["short", "long", "restart", "restart that is behind", "shared file"],
)
def test_newest_first_gives_the_same_result_and_notes(analyze, line, lines):
    clean = analyze(write("m.txt", [line(*pair) for pair in lines]))
    assert analyze(write("m.txt", [line(*pair) for pair in reversed(lines)])) == clean


@pytest.mark.parametrize("direction", [1, -1])
def test_two_exports_joined_in_the_wrong_order_are_no_restart(analyze, direction):
    clean = analyze(write("m.txt", map(row, range(20))))
    assert analyze(write("m.txt", map(row, [*range(10, 20), *range(10)][::direction]))) == clean


def test_different_runs_are_pointed_out(analyze):
    result = analyze(write("a", [row(0)]), write("b", [row(0, run_name="other")]))
    assert "different runs, read here as one: demo, other" in result.err


def test_memory_does_not_grow_with_hosts():
    paths = [write(f"m_{host}", map(row, range(1000))) for host in range(12)]

    def peak(hosts):
        tracemalloc.start()
        try:
            read_steps(paths[:hosts])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12) < 1.1 * peak(2)
