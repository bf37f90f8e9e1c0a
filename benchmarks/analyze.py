"""Time and peak memory of `analyze` on 1 GB of metrics files: memory should follow steps, not hosts."""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from telemetry_callbacks._interop.maxtext_columns import COLUMNS, WINDOW_STEPS

HOSTS = 64
LONGER = 8
KEYS = [column.key for column in COLUMNS if column.key != WINDOW_STEPS]


def write_host(path: Path, steps: int) -> None:
    generator = random.Random(path.name)
    figures = [json.dumps({key: generator.uniform(1, 1.2) for key in KEYS})[:-1] for _ in range(997)]
    with path.open("w") as file:
        for step in range(steps):
            file.write(f'{figures[step % len(figures)]}, "step": {step}.0, "run_name": "benchmark"}}\n')


def measure(paths: list[Path], steps: int) -> None:
    output = paths[0].with_name("result.json")
    command = [sys.executable, "-m", "telemetry_callbacks", "analyze", *paths, "--format=json", "-o", output]
    start = time.perf_counter()
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    # Only the head: a child's peak memory starts from its parent's.
    with output.open() as file:
        head = file.read(1000)
    assert process.returncode == 0 and f'"hosts": {len(paths)},' in head and f'"steps": {steps},' in head
    megabytes = sum(path.stat().st_size for path in paths) / 1e6
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    rate = megabytes / seconds
    print(f"{len(paths):>5} {steps:>9,} {megabytes:>8,.0f} {seconds:>8.1f} {rate:>6.0f} {peak:>8.0f}")
    if megabytes > 900:
        print(f"      {1000 / rate:.1f} s a GB; the target is 8 s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="10 MB instead of 1 GB")
    steps = 270 if parser.parse_args().quick else 27_000
    print("hosts     steps       MB  seconds   MB/s  peak MB")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"metrics_{host}.txt") for host in range(HOSTS)]
        for path in paths:
            write_host(path, steps)
        for hosts in (2, HOSTS // LONGER, HOSTS):
            measure(paths[:hosts], steps)
        for path in paths:
            path.unlink()
        # The same gigabyte as a longer run on fewer hosts.
        paths = paths[: HOSTS // LONGER]
        for path in paths:
            write_host(path, steps * LONGER)
        measure(paths, steps * LONGER)


if __name__ == "__main__":
    main()
