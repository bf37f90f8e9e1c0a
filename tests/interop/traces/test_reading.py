"""Files as they come, and files that are refused."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.interop.traces import fuzz
from tests.support.traces import ALL_REDUCE, GEMM, TraceWriter


def small(style="torch", rank=None):
    writer = TraceWriter(style, rank)
    writer.step(5, 0, 100)
    writer.work(GEMM, 10, 50, launched=9)
    writer.work(ALL_REDUCE, 40, 70, launched=12, stream=8)
    return writer


def test_random_traces_agree_with_a_reference_that_looks_at_every_microsecond():
    for seed in range(60):
        fuzz.check_figures(seed)


def test_a_damaged_trace_gives_a_sound_result_or_one_line():
    for seed in range(60):
        fuzz.check_damage(seed)


def test_what_is_drawn_on_a_device_but_is_no_work_is_left_out(profile):
    writer = small()
    writer.span("gpu_user_annotation", "ProfilerStep#5", 0, 100, pid=0, tid=7)
    writer.span("cuda_sync", "Stream Sync", 70, 100, pid=0, tid=7)
    [device] = profile(writer.save())["devices"]
    assert fuzz.microseconds(device) == [60, 40, 20, 0, 0]
    assert fuzz.microseconds(device["steps"]) == [100, 40, 20, 0, 40]


def test_the_empty_step_of_a_profiler_that_was_left_early_is_no_step(profile):
    writer = small()
    writer.step(6, 100, 101)
    assert profile(writer.save())["traces"][0]["steps"] == [5]


def test_the_time_between_two_cycles_of_a_profiler_is_not_idle(profile):
    writer = small()
    writer.step(15, 1000, 1100)
    assert profile(writer.save())["devices"][0]["steps"]["window_seconds"] == pytest.approx(200e-6)


def test_a_folder_is_read_by_rank_without_its_other_json(profile):
    small(rank=1).save("traces/a.pt.trace.json.gz")
    small(rank=0).save("traces/b.pt.trace.json")
    Path("traces/config.json").write_text('{"learning_rate": 0.1}')
    found = profile("traces")
    assert [device["name"] for device in found["devices"]] == ["rank 0, GPU:0", "rank 1, GPU:0"]
    assert "config.json" in found["notes"][-1]


def test_a_trace_is_read_from_a_url(profile):
    import fsspec

    fsspec.filesystem("memory").pipe("/traces/t.json.gz", Path(small().save("t.json.gz")).read_bytes())
    assert len(profile("memory://traces")["devices"]) == 1


def test_a_tpus_operations_count_without_the_loops_that_hold_them(profile):
    writer = TraceWriter("jax")
    for name, start, end in (("while.1", 0, 100), ("fusion.3", 0, 30), ("all-reduce.2", 50, 100)):
        writer.work(name, start, end)
    text = json.dumps(writer.document()).replace("GPU:0", "TPU:0").replace("Stream #7", "XLA Ops")
    Path("trace.json").write_text(text)
    assert fuzz.microseconds(profile("trace.json")["devices"][0]) == [100, 30, 50, 0, 20]


WHOLE = json.dumps(small().document()).encode()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.json", WHOLE[:-40], "cut off"),
        ("t.json", WHOLE[: WHOLE.rindex(b"]")], "cut off"),
        ("t.json", json.dumps(small().events).encode()[:-1], "cut off"),
        ("t.json.gz", gzip.compress(WHOLE)[:-20], "cut off"),
        ("t.json", b"", "empty"),
        ("t.json", gzip.compress(WHOLE), "must end in .gz"),
        ("t.json.gz", WHOLE, "gzip"),
        ("t.json", b'{"loss": 1}', "no Chrome trace"),
        ("t.json", b'[{"loss": 1}]', "no events of a Chrome trace"),
        ("t.json", b"[1, 2]", "no Chrome trace"),
        ("t.json", b'{"loss": 1}\n{"loss": 2}\n', "no Chrome trace"),
        ("t.json", b'{"a":' * 100_000 + b"}", "nested too deeply"),
        ("t.xplane.pb", b"\n\xe2\x01\x08", "JAX's *.trace.json.gz"),
        ("t.json", WHOLE.replace(b'"dur"', b"dur", 1), "damaged"),
        ("t.json", WHOLE.replace(b"gemm", b"\xff"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_and_the_cause(profile, name, content, cause):
    Path(name).write_bytes(content)
    message = profile(name, refused=True)
    assert name in message and cause in message


def test_a_file_past_the_limit_is_refused_unread(profile):
    with open("huge.json", "wb") as file:
        file.truncate(5 * 10**9)
    assert "limit of 4 GB" in profile("huge.json", refused=True)


def test_a_packed_file_far_past_the_limit_is_refused_after_its_first_part(profile):
    events = gzip.compress(b'{"ph": "i", "args": {"padding": "%b"}},' % (b"x" * 1000) * 10_000)
    Path("huge.json.gz").write_bytes(gzip.compress(b"[") + events * 20 + b"never reached" + events * 2000)
    assert "limit of 4 GB" in profile("huge.json.gz", refused=True)


def test_a_packed_file_that_never_ends_an_event_is_refused_early(profile):
    Path("bomb.json.gz").write_bytes(gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * 10**7) * 1000)
    assert "within 16 MB" in profile("bomb.json.gz", refused=True)


def test_a_long_file_that_is_cut_off_is_refused_before_it_is_read(profile, monkeypatch):
    monkeypatch.setattr("telemetry_callbacks._interop.traces.decoding._decode", None)
    Path("t.json").write_bytes(WHOLE[: WHOLE.rindex(b"nccl")])
    assert "cut off" in profile("t.json", refused=True)


def test_the_command_imports_no_framework_and_no_numpy():
    program = (
        "import sys; from telemetry_callbacks._cli import main; main(['profile', 'trace.json', "
        "'--html', 'p.html']);"
        "sys.exit(bool({'torch', 'jax', 'numpy', 'pandas'} & set(sys.modules)))"
    )
    small().save()
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
    assert Path("p.html").exists()
