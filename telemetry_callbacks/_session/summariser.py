"""Folds long journals in another process, at low priority. It outlives a short attempt."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
from dataclasses import replace

from .._core import clock
from .._journal import runs
from .._journal.loading import JournalSource, fold_all, open_runs, sources_of
from .._journal.reader import Outline
from .._journal.summaries import Summaries
from .._report.build import report_on
from .children import start_child
from .page import write_page

_LOWEST_PRIORITY = 19


def sources_up_to(summaries: Summaries, own: Outline) -> tuple[list[JournalSource], int]:
    """The attempts of the run that `own` ends, and which of the folder's runs that is."""
    token, number = own.file.token, own.file.number
    earlier = [
        each for each in summaries.outlines() if each.file.token != token and each.file.number < number
    ]
    groups = runs.split_runs([*earlier, own])
    number, group = next((n, group) for n, group in enumerate(groups, 1) if group[-1] is own)
    return sources_of(summaries.run_dir, group, summaries), number


def summarise_earlier(run_dir: str, own: Outline) -> subprocess.Popen[bytes]:
    return _start(run_dir, own.file.token, str(own.start_step))


def write_page_later(run_dir: str, token: str) -> None:
    threading.Thread(
        target=_start(run_dir, token, "page").wait, name="telemetry-summariser", daemon=True
    ).start()


def _start(*arguments: str) -> subprocess.Popen[bytes]:
    return start_child(__name__, arguments, _LOWEST_PRIORITY)


def main() -> None:
    run_dir, token, task = sys.argv[1:]
    with contextlib.suppress(OSError, ImportError):
        import fcntl

        # In a crash loop, the one that an earlier attempt started may still be at work.
        fcntl.flock(os.open(run_dir, os.O_RDONLY), fcntl.LOCK_EX)
    summaries = Summaries(run_dir)
    if task == "page":
        run = open_runs(run_dir, clock.current.wall(), summaries)[-1]
        report = report_on(run)
        # A later attempt has a page of its own to write.
        if summaries.outlines()[-1].file.token == token:
            write_page(report)
    else:
        [own] = [each for each in summaries.outlines() if each.file.token == token]
        own = replace(own, start_step=None if task == "None" else int(task))
        fold_all(sources_up_to(summaries, own)[0][:-1], own.resumed_step)
