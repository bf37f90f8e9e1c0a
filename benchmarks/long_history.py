"""What a run's history costs, at a day and at a month of 1 s steps, 200 metrics and 64 hosts of 8 GPUs.

The day is written record for record, as a live job writes it, and folded by the real code. To fit the time
limit, the two months are built more cheaply, in ways that leave a reader just as much to load:

- "month" is that day, after an attempt of 29 days whose lines hold 15,000 steps each. Every step is there,
  with enough windows and samples to fill each bounded part of its summary. Its journal is smaller than a
  real one, but still takes seconds to fold, so a reader that went through it would show.
- "restarts" is one attempt of 86 minutes, whose lines are linked into 500 journals. Attempts 1, 2, 4, 8 and
  so on are summarised for real. The rest get a copy of the one before, which is no smaller than their own.

The version 1 history is three hours long. The job never reads it itself, so it need only keep the other
process busy for as long as the job is measured.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from telemetry_callbacks import load_report
from telemetry_callbacks._journal import codec
from telemetry_callbacks._journal.loading import kept_steps, open_run
from telemetry_callbacks._journal.summary import load_summary, tail_checksum
from tests.support.long_runs import DAY, Job, write_attempt
from tests.support.processes import run_python

OLD_DAY_MEGABYTES = 857
RESTARTS = 500


def build_day_and_month(root, seconds, now):
    """Gives the day's journal, and the step that both end at."""
    first = 29 * seconds // 15_000 * 15_000
    day = write_attempt(root / "day/run", Job(), 2, now - 1.01 * seconds - 300, first, seconds)
    coarse = Job(window=15_000, block=15_000, save_every=15_000)
    write_attempt(root / "month/run", coarse, 1, now - 30.5 * seconds - 600, 0, first)
    os.link(day, root / "month/run" / day.relative_to(root / "day/run"))
    load_report(root / "day/run")
    shutil.copytree(root / "day/run/summary", root / "month/run/summary")
    load_report(root / "month/run")
    return day, first + seconds


def build_restarts(folder, count, seconds, now):
    origin = now - count * (seconds + 120) - 300
    path = write_attempt(folder, Job(), 1, origin, 0, seconds)
    head, body = path.read_bytes().split(b"\n", 1)
    (shared := folder.parent / "body").write_bytes(body)
    path.unlink()
    for number in range(1, count + 1):
        start = replace(codec.decode(head), token=f"{number:012x}", origin=origin + number * (seconds + 120))
        stem = path.with_name(f"attempt-{number:04d}-{start.token}")
        Path(f"{stem}.part-000000.jsonl").write_bytes(codec.encode([start]))
        os.link(shared, f"{stem}.part-000001.jsonl")
    sources = open_run(str(folder), now + DAY).sources
    for number, (source, kept) in enumerate(zip(sources, kept_steps(sources), strict=True), 1):
        if number.bit_count() == 1 or number == count:
            source.fold(kept)
            model = max(folder.glob(f"summary/{source.start.token}.*"), key=lambda p: "open" not in p.name)
            continue
        summary, file = load_summary(model.read_bytes()), source.stored.outline.file
        summary.attempt.start, summary.offset = source.start, file.size
        summary.tail_checksum, summary.seen = tail_checksum(file, file.size), (file.size, file.modified)
        name = [file.token, file.size, *model.name.split(".")[2:4], source.stored.earlier, "bin"]
        (folder / "summary" / ".".join(map(str, name))).write_bytes(summary.dump())
    return seconds


def timed(*arguments):
    began = time.perf_counter()
    run_python(*arguments, timeout=600)
    return time.perf_counter() - began


def report_ratio(root, rounds=7):
    """`report` on the month of restarts over the month with none, by turns, as the median of the rounds."""
    command = ["-m", "telemetry_callbacks", "report"]
    pairs = [
        [timed(*command, str(root / name / "run")) for name in ("restarts", "month")] for _ in range(rounds)
    ]
    return statistics.median(restarts / month for restarts, month in pairs)


def job(name, *arguments):
    output = run_python("-m", "benchmarks._history_jobs", name, *map(str, arguments), timeout=600).stdout
    return json.loads(output.partition("FIGURES")[2].splitlines()[0])


def show(what, figures, unit, target):
    measured = ", ".join(f"{name} {value:{unit}}" for name, value in figures.items())
    print(f"{what}: {measured} (target: {target})", flush=True)


def main(root, quick):
    seconds, now = 3000 if quick else DAY, time.time()
    journal, step = build_day_and_month(root, seconds, now)
    steps = {"day": step, "month": step}
    steps["restarts"] = build_restarts(
        root / "restarts/run", 12 if quick else RESTARTS, 600 if quick else 5150, now
    )
    write_attempt(root / "version 1/run", Job(version=1), 1, now - 12_000, 0, 600 if quick else 10_800)
    print(f"Built in {time.time() - now:.0f} s")

    megabytes = journal.stat().st_size * DAY / seconds / 1e6
    show("Rank zero's journal for a day, MB", {"now": megabytes}, ".0f", f"{OLD_DAY_MEGABYTES / 10:.0f}")
    for what, more, target in (("report", [], 1), ("The page", ["--html", str(root / "page.html")], 3)):
        command = ["-m", "telemetry_callbacks", "report", *more]
        times = {name: timed(*command, str(root / name / "run")) for name in steps}
        show(f"{what}, whole command, s", times, ".2f", f"{target} for a day, twice that for a month")
    show("report, restarts over month", {"ratio": report_ratio(root, 1 if quick else 7)}, ".1f", "3")
    hour = write_attempt(root / "hour/run", Job(), 1, now - 4000, 0, 600 if quick else 3600).parents[3]
    show("A refresh of --watch, s", job("watch", hour, *(root / name for name in steps)), ".3f", "no growth")

    steps["version 1"] = 600 if quick else 10_800
    resumed = [item for name, last in steps.items() for item in (root / name, last - 300)]
    figures = job("restart", 2 if quick else 6, *resumed)
    show("Slowest 5 s after a restart, against no history", figures["rate"], ".0%", "95%")
    show("What a kill would lose during it, s", figures["loss"], ".2f", "1")
    show("The end of that fit, page included, s", figures["end"], ".2f", "3")
    show("Whether its page then covered the whole run", figures["whole"], "", "True, but for version 1")
    fits = job("fits", root / "fits", 40 if quick else 150)
    show("A Keras fit of 4 steps, ms", fits, ".1f", "the last as the 10th, at most 25 over a bare one")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), parser.parse_args().quick)
