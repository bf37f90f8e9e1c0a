"""A trace with device events, from the child's reading of it to the report's figures and findings."""

import pytest

from telemetry_callbacks import load_report
from telemetry_callbacks._core.records import TraceNews
from telemetry_callbacks._journal.codec import encode
from telemetry_callbacks._session.traces.keeping import traced_step
from tests.support.accounting import journals
from tests.support.loops import train
from tests.support.traces import ALL_REDUCE, GEMM, UPLOAD, TraceWriter


def report_with_a_trace(clock, upload, request=1):
    """Steps take 100 ms, and twice that under the profiler. The device needs 60 ms and the `upload`."""
    writer = TraceWriter()
    writer.work(ALL_REDUCE, -900_000, 0, launched=-900_000)  # waits for another rank's profiler to start
    for step in range(3):
        at = 200_000 * step + 100_000
        writer.step(step, at - 100_000, at + 100_000)
        writer.work(UPLOAD, at - upload, at, launched=at - upload)
        writer.work(GEMM, at, at + 40_000, launched=at)
        writer.work(ALL_REDUCE, at + 30_000, at + 60_000, launched=at)
    figures = traced_step(writer.save(), 3, is_on_cpu=False)
    train(clock, [0.1] * 200, find_causes=False)
    news = TraceNews(0, "kept", request, 0, 50, 3, "traces/step-50.json.gz", figures=figures, usual=100_000)
    *lines, end = journals()[0].read_bytes().splitlines(keepends=True)
    journals()[0].write_bytes(b"".join([*lines, encode([news]), end]))
    return load_report("telemetry/run").to_dict()


@pytest.mark.parametrize(("upload", "has_finding"), [(10_000, True), (2_000, False)])
def test_a_traced_steps_times_are_held_against_steps_without_the_profiler(clock, upload, has_finding):
    report = report_with_a_trace(clock, upload)
    inside, productive, copies = report["step_breakdown"], report["seconds"]["productive"], upload / 100_000
    shares = [inside[f"{part}_seconds"] / productive for part in ("host", "communication", "copy")]
    assert shares == pytest.approx([0.4 - copies, 0.2, copies], abs=0.001)
    found = {finding["category"]: finding["seconds"] / productive for finding in report["findings"]}
    assert found == pytest.approx(
        {"exposed_communication": 0.2} | ({"blocking_copies": 0.1} if has_finding else {})
    )
    assert inside["traces"][0]["kernels"].keys() == {GEMM, ALL_REDUCE}


def test_a_gpu_jobs_trace_without_device_events_gives_no_figures():
    writer = TraceWriter()
    writer.step(1, 0, 1000)
    writer.operator("aten::mm", 0, 10)
    assert traced_step(writer.save(), 1, is_on_cpu=False) is None
