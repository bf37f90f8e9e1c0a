"""The HTML report's size, the time to build it, and the time that Chromium takes to draw it."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from telemetry_callbacks import load_report
from telemetry_callbacks._report.model import render_html
from telemetry_callbacks._report.trace import write_trace
from tests.support.browser import chromium, find_chromium
from tests.support.synthetic import write_run

# From the start of navigation until a frame with all charts has been drawn.
DRAWN = "new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now() / 1000))))"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    scale = 50 if parser.parse_args().quick else 1
    if find_chromium() is None:
        parser.error("needs chromium on PATH")
    steps, ranks, wide_steps = 1_000_000 // scale, 1024, 20_000 // scale
    plans = {
        f"{steps:,} steps": {"steps": steps, "checkpoints": 1000 // scale, "kills": (steps * 2 // 5 + 321,)},
        f"{ranks:,} ranks, {wide_steps:,} steps": {
            "steps": wide_steps,
            "world_size": ranks,
            "straggler": 613,
        },
    }
    with chromium() as browser:
        for label, plan in plans.items():
            with tempfile.TemporaryDirectory() as scratch:
                print(label)
                measure(browser, write_run(scratch, gpus=True, **plan), repeats=1 if scale > 1 else 5)


def measure(browser: Any, folder: Path, repeats: int) -> None:
    page, trace = folder / "report.html", folder / "trace.json"
    started = time.perf_counter()
    report = load_report(folder)
    loaded = time.perf_counter()
    page.write_text(render_html(report), encoding="utf-8")
    built = time.perf_counter()
    with trace.open("wb") as file:
        write_trace(report, file)
    traced = time.perf_counter()
    openings = []
    for _ in range(repeats):
        tab = browser.new_page()
        tab.goto(page.as_uri())
        openings.append(tab.evaluate(DRAWN))
        assert tab.locator("canvas").count() >= 3
        tab.close()
    journal = sum(path.stat().st_size for path in folder.rglob("*.jsonl"))
    print(f"  journal {journal / 1e6:6.2f} MB, read in {loaded - started:.2f} s")
    size, opening = page.stat().st_size / 1e6, statistics.median(openings)
    print(f"  page    {size:6.2f} MB, built in {built - loaded:.2f} s, open in {opening:.2f} s")
    print(f"  trace   {trace.stat().st_size / 1e6:6.2f} MB, written in {traced - built:.2f} s")


if __name__ == "__main__":
    main()
