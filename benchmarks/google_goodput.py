"""Cloud Logging against ml-goodput-measurement: CPU per step written, and time to report on its entries.

The Logging server runs in another process, on loopback.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from tests.support.offline import go_offline

go_offline()

from tests.interop.google.jobs import EPOCH, Timeline, calculate, send  # noqa: E402
from tests.support.google_fakes import RESOURCE, logging_client  # noqa: E402

ROWS_A_WRITE = 50  # a second of 20 ms steps


@contextmanager
def logging_server(use_grpc):
    command = [sys.executable, "-m", "tests.support.google_fakes", *["--grpc"] * use_grpc]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield logging_client(int(process.stdout.readline()), use_grpc)
        print(f"    the server received {process.communicate()[0].strip()} entries")


def our_cpu(client, steps, wait):
    from telemetry_callbacks.sinks import CloudLoggingSink

    job = Timeline().steps(steps, ("other", 1e-4), ("data_loading", wait), ("productive", 0.02))
    records = job.records("completed", ROWS_A_WRITE)
    sink = CloudLoggingSink(client=client, resource=RESOURCE)
    send(sink, records[:1], job.run)
    sink.open(job.run)
    began = time.process_time()
    for record in records:
        sink.write([record])
    return time.process_time() - began


def their_cpu(client, steps):
    from google.cloud.logging_v2 import Resource
    from ml_goodput_measurement import goodput

    with ExitStack() as patches:
        patches.enter_context(mock.patch("google.cloud.logging.Client", return_value=client))
        for module in ("logger", "client", "handlers.handlers"):
            name = f"google.cloud.logging_v2.{module}.detect_resource"
            patches.enter_context(mock.patch(name, return_value=Resource(**RESOURCE)))
        recorder = goodput.GoodputRecorder("job", "goodput_job", True)
        began = time.process_time()
        for step in range(steps):
            recorder.record_step_start_time(step)
        recorder.flush()
        spent = time.process_time() - began
        recorder._cloud_logger._async_handler.close()
    return spent


def writing(steps):
    cases = {
        "ours, short waits": lambda client: our_cpu(client, steps, 2e-4),
        "ours, a long wait in every step": lambda client: our_cpu(client, steps, 0.01),
        "Google's recorder, step entries alone": lambda client: their_cpu(client, steps),
    }
    for use_grpc in (False, True):
        for name, case in cases.items():
            with logging_server(use_grpc) as client:
                micros = case(client) / steps * 1e6
                print(f"{'gRPC' if use_grpc else 'HTTP'}, {name}: {micros:.1f} us CPU a step")


def reading(steps):
    import ml_goodput_measurement  # noqa: F401 (slow, and not to be timed)

    from telemetry_callbacks._interop.google_reader import read_entries_file
    from telemetry_callbacks._report.build import report_from_records

    payloads = [{"job_name": "job", "job_start_time": EPOCH}]
    payloads += [{"job_name": "job", "step_count": n, "step_start_time": EPOCH + 1 + n} for n in range(steps)]
    payloads.append({"job_name": "job", "job_end_time": EPOCH + 1 + steps})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "entries.jsonl")
        path.write_text("\n".join(map(json.dumps, payloads)))
        began = time.perf_counter()
        run = read_entries_file(str(path))
        report = report_from_records(run.name, run.attempts, run.notes).to_dict()
        ours = time.perf_counter() - began
    began = time.perf_counter()
    percent, _, _ = calculate(payloads)
    theirs = time.perf_counter() - began
    print(f"Report on {steps:,} steps, from a file: {ours:.2f} s, goodput {100 * report['goodput']:.3f}%")
    print(f"Google's calculator, from memory: {theirs:.2f} s, goodput {percent:.3f}%")
    print(f"Ours is {theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    writing(1_000 if quick else 20_000)
    reading(20_000 if quick else 1_000_000)
