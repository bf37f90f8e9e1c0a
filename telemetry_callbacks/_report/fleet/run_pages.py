"""The reports that the page of runs links to: a run's own, or one that is made beside the page."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from urllib.parse import quote

from ..._core.guard import Guard
from ..._core.text import well_formed
from ..._journal import storage
from ..._journal.loading import open_run
from ..build import report_on
from ..html.links import link_to
from ..model import render_html
from . import words
from .row import DAMAGED, RunRow

MOST_PAGES = 50  # each is over 100 kB, and a long run's takes seconds to make
_ENDINGS = ("completed", "failed", "preempted", "interrupted")
_PAGE_NAME = re.compile(r"run-[0-9a-f]{16}\.html")


def link_runs(rows: Sequence[RunRow], now: float, destination: str) -> dict[int, str]:
    """Give each run's link by its row's `id`, and write the reports that are missing.

    A run that was killed or is still going has no current page, and its folder may be another user's. So such
    pages go into a folder beside `destination`, for live runs, those that need attention, then the newest.
    """
    newest = {row.run_dir: row for row in sorted(rows, key=lambda row: row.run or 0)}
    links = {id(row): link for row in newest.values() if (link := _own_page(row, destination))}
    stem, suffix = os.path.splitext(destination)
    if suffix.lower() not in (".html", ".htm"):  # such as standard output, or a pipe
        return links
    urgent = [row for row in rows if row.status == "running"] + [row for row, _ in words.attention(rows, now)]
    wanted = {id(row): row for row in (*urgent, *reversed(rows)) if row.status != DAMAGED}
    folder, names, guard = storage.absolute(f"{stem}_files"), set(), Guard()
    for row in [row for key, row in wanted.items() if key not in links][:MOST_PAGES]:
        name = f"run-{hashlib.sha256(ascii((row.run_dir, row.run)).encode()).hexdigest()[:16]}.html"
        with guard.outside("Making a run's page"):
            _write_page(row, now, storage.join(folder, name))
            links[id(row)] = quote(os.fsencode(f"{os.path.basename(folder)}/{name}"))
            names.add(name)
    for name in storage.sizes(folder).keys() - names:
        if _PAGE_NAME.fullmatch(name):  # from an earlier listing
            storage.remove(storage.join(folder, name))
    return links


def _own_page(row: RunRow, destination: str) -> str | None:
    """Link to the page in the run's folder, which is current only if the run has ended."""
    page = storage.join(row.run_dir, "report.html")
    if row.status in _ENDINGS and not storage.is_url(page) and os.path.exists(page):
        return link_to(page, destination)
    return None


def _write_page(row: RunRow, now: float, location: str) -> None:
    report = report_on(open_run(row.run_dir, now, row.run))
    storage.write_whole(location, well_formed(render_html(report, location)).encode())
