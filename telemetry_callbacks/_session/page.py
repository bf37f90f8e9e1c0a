"""The page in a run's folder, which must never pass for current when it is not."""

from __future__ import annotations

import contextlib

from .._core.text import well_formed
from .._journal import storage
from .._report.model import Report, render_html

HTML_NAME = "report.html"
_BODY = b"<body>"
_OUT_OF_DATE = (
    b'<body><p role="alert" style="margin:0;padding:12px 24px;background:#8a4b00;color:#fff;font-weight:600">'
    b"This page is out of date: the run has gone on since it was made. "
    b"<code>telemetry-callbacks report --html report.html</code> in this folder makes it anew.</p>"
)


def write_page(report: Report) -> None:
    assert report._run.folder is not None
    page = well_formed(render_html(report)).encode()
    storage.write_whole(storage.join(report._run.folder, HTML_NAME), page)


def read_page(report: Report) -> str:
    assert report._run.folder is not None
    return storage.read(storage.join(report._run.folder, HTML_NAME)).decode()


def mark_out_of_date(run_dir: str) -> None:
    """Put a banner on the run's page that says that it is out of date.

    An attempt does so as it starts, since it may be killed, or run out of time, before it can write a new
    page.
    """
    location = storage.join(run_dir, HTML_NAME)
    with contextlib.suppress(OSError):  # the journal warns of a folder that is out of reach
        page = storage.read(location)
        if _OUT_OF_DATE not in page:
            storage.write_whole(location, page.replace(_BODY, _OUT_OF_DATE, 1))
