"""Speed and memory of `profile`: beside HolisticTraceAnalysis, and from 100 MB to 1 GB.

Times are the processor's, since both read one trace on one thread.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from telemetry_callbacks._interop.traces.summary import summarize_trace
from telemetry_callbacks._report.profile.build import build_profile

ROUNDS = 3
FIRST_ID = 1_000_000  # HolisticTraceAnalysis fails where ids fit in 16 bits and row numbers do not
OPERATORS_PER_STEP = 500
KERNEL = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::Functor{}<float>, std::array<char*, 3ul> >"
)


def step_events(generator: random.Random, step: int) -> Iterator[dict[str, object]]:
    """As torch writes them: for each operator a Python frame, a launch, its arrow and a kernel."""
    host, device = {"ph": "X", "pid": 4321, "tid": 4321}, {"ph": "X", "pid": 0, "tid": 7}
    began = step * OPERATORS_PER_STEP * 20.0
    name = f"ProfilerStep#{step}"
    yield host | {
        "cat": "user_annotation",
        "name": name,
        "ts": began,
        "dur": OPERATORS_PER_STEP * 20.0,
        "args": {},
    }
    for index in range(OPERATORS_PER_STEP):
        at, number, kind = (
            began + 20 * index,
            FIRST_ID + step * OPERATORS_PER_STEP + index,
            generator.randrange(40),
        )
        link = {"External id": number, "correlation": number}
        frame = {"name": f"model.py({kind}): forward", "args": {"Python id": number, "Python parent id": 1}}
        shapes = {
            "Input Dims": [[64, 1024], [1024, 1024]],
            "Input type": ["float", "float"],
            "Ev Idx": number,
        }
        launch = {
            "device": 0,
            "stream": 7,
            "registers per thread": 32,
            "grid": [64, 1, 1],
            "block": [128, 1, 1],
        }
        kernel = {"name": KERNEL.format(kind), "ts": at + 14.5, "dur": round(generator.uniform(2, 19), 3)}
        yield host | {"cat": "python_function", "ts": at, "dur": 17.25} | frame
        yield host | {"cat": "cpu_op", "name": f"aten::op{kind}", "ts": at + 2, "dur": 12.5, "args": shapes}
        yield host | {
            "cat": "cuda_runtime",
            "name": "cudaLaunchKernel",
            "ts": at + 8,
            "dur": 4.5,
            "args": link,
        }
        yield host | {"ph": "s", "cat": "ac2g", "name": "ac2g", "id": number, "ts": at + 8}
        yield device | {"cat": "kernel", "args": link | launch} | kernel
        yield device | {"ph": "f", "cat": "ac2g", "name": "ac2g", "id": number, "ts": at + 14.5, "bp": "e"}


def write_trace(path: Path, megabytes: float) -> None:
    generator, step = random.Random(0), 0
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "distributedInfo": {"rank": 0}, "traceEvents": [\n')
        while file.tell() < megabytes * 1e6:
            file.write(",\n" * bool(step) + json.dumps(list(step_events(generator, step)))[1:-1])
            step += 1
        file.write("]}")


def seconds_of(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def compare(path: Path) -> None:
    """From the file to the breakdown, with both imported. Ours also finds causes and sums operators."""
    from hta.trace_analysis import TraceAnalysis

    logging.disable()
    warnings.simplefilter("ignore")

    def theirs() -> object:
        analysis = TraceAnalysis(trace_files={0: str(path)}, trace_dir=str(path.parent))
        return analysis.get_temporal_breakdown(visualize=False)

    def ours() -> object:
        return build_profile([summarize_trace(str(path))])

    rounds = [(seconds_of(theirs), seconds_of(ours)) for _ in range(ROUNDS)]
    their_best, our_best = map(min, zip(*rounds, strict=True))
    print(f"{path.name:<36} {their_best:>7.2f} {our_best:>7.3f} {their_best / our_best:>7.1f}")


def run_command(path: Path) -> float:
    command = [sys.executable, "-m", "telemetry_callbacks", "profile", path]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = usage.ru_utime + usage.ru_stime
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    print(f"{path.stat().st_size / 1e6:>8,.0f} {seconds:>8.2f} {peak:>8,.0f}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, help="torch traces to compare on, too")
    parser.add_argument("--quick", action="store_true", help="a fiftieth of the sizes")
    args = parser.parse_args()
    scale = 0.02 if args.quick else 1
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "generated.json")
        # First, since a child's peak memory starts from its parent's.
        print("      MB  seconds  peak MB")
        times = []
        for megabytes in (100, 1000):
            write_trace(path, megabytes * scale)
            times.append(run_command(path))
        print(
            f"Ten times the size takes {times[1] / times[0]:.1f} times as long; the target is 10 at most.\n"
        )
        write_trace(path, 17 * max(scale, 0.1))
        print(f"{'Best of 3, in seconds':<36} {'HTA':>7} {'ours':>7} {'ratio':>7}")
        for trace in (path, *args.traces):
            compare(trace)


if __name__ == "__main__":
    main()
