"""The size of the page of runs, and the memory to make it, for 10,000 runs with 100 labels each."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.report.fleet.journals import attempt


def add_runs(log_dir, count):
    """Of each run's labels, a fifth are its own, and the rest take one of 2 to 50 values."""
    dice = random.Random(0)
    for index in range(count):
        values = [index * 100 + at if at % 5 == 4 else dice.randrange(2 + at // 2) for at in range(100)]
        labels = {f"label-{at}": f"value-{value}" for at, value in enumerate(values)}
        attempt(
            f"project-{index % 7}/run-{index}",
            log_dir=log_dir,
            steps=20,
            data=dice.choice([0, 5]),
            ending=None if index % 20 == 0 else "completed",
            hosts=[f"node-{index % 500}"],
            labels=labels,
            devices=8,
            cost_per_device_hour=2.5,
        )


def measure(log_dir, page, source):
    """Run the whole command. Give its seconds of CPU, and the peak memory of its largest process."""
    command = [sys.executable, "-m", "telemetry_callbacks", "runs", log_dir, "--html", page]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=source)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def time_in_browser(page):
    from tests.support.browser import chromium

    with chromium() as browser:
        tab, began = browser.new_page(), time.perf_counter()
        tab.goto(Path(page).as_uri())
        tab.wait_for_selector("#runs tbody tr")
        return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--against", metavar="CHECKOUT", help="also measure another version of the source")
    args = parser.parse_args()
    count = 200 if args.quick else 10_000
    with tempfile.TemporaryDirectory() as scratch:
        add_runs(f"{scratch}/runs", count)
        for number, source in enumerate(filter(None, [Path(__file__).parents[1], args.against])):
            page = f"{scratch}/page-{number}.html"
            cpu, memory = measure(f"{scratch}/runs", page, source)
            reports = sum(path.stat().st_size for path in Path(scratch).glob(f"page-{number}_files/*"))
            print(
                f"{source}: {count:,} runs make a page of {os.path.getsize(page) / 1e6:.1f} MB and "
                f"{reports / 1e6:.1f} MB of linked reports, in {memory / 1e6:.0f} MB of memory "
                f"and {cpu:.0f} s of CPU"
            )
        print(f"Chromium shows the table after {time_in_browser(f'{scratch}/page-0.html'):.1f} s")


if __name__ == "__main__":
    main()
