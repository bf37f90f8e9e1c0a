"""Holds `profile` against traces of real GPU jobs, whose right answers are known.

Their folder has a README.md with a table. Each row holds the file's name in backticks, then perhaps a
device's; a description; the window in milliseconds; and the percentages of compute, exposed communication,
exposed copies and idle time. A row without figures is a trace that has no device events.
"""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from telemetry_callbacks._interop.traces.summary import summarize_trace
from telemetry_callbacks._report.profile.build import build_profile

TOLERANCE = 0.1  # percentage points
ROW = re.compile(r"^\| `(\w+)`(?:, `(.+?)`)? \|[^|]*((?:\|[\d. ]*){5})\|", re.MULTILINE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--quick", action="store_true", help="changes nothing")
    folder = parser.parse_args().folder
    if folder is None:
        print("Give a folder of traces: python -m benchmarks.outside_traces FOLDER")
        return
    paths = {path.name.partition(".")[0]: path for path in sorted(folder.rglob("*.json.gz"))}
    profiles = {name: build_profile([summarize_trace(str(path))]) for name, path in paths.items()}
    errors = []
    for name, device_name, cells in ROW.findall((folder / "README.md").read_text()):
        devices = [each for each in profiles[name].devices if device_name in ("", each.name)]
        if not (figures := [float(cell) for cell in cells.split("|") if cell.strip()]):
            errors.append(100.0 * len(devices))
            print(f"{name:<34} {len(devices)} devices, and none expected")
            continue
        [device], (window, *shares) = devices, figures
        parts = (
            device.compute_seconds,
            device.communication_seconds,
            device.copy_seconds,
            device.idle_seconds,
        )
        differences = [
            100 * part / device.window_seconds - share for part, share in zip(parts, shares, strict=True)
        ]
        errors.append(max(map(abs, [*differences, 1e5 * device.window_seconds / window - 100])))
        print(f"{name + ' ' + device_name:<34} off by {errors[-1]:.4f} points at most")
    print(f"{len(profiles)} traces were read, and {len(errors)} answers checked.")
    sys.exit(not errors or max(errors) > TOLERANCE)


if __name__ == "__main__":
    main()
