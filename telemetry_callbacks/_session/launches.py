"""How ranks with no store arrive at one fresh run name: each counts the launches that it took part in."""

from __future__ import annotations

import re

from .._core.records import Start
from .._journal import runs, storage


def launch_folder(stem: str, log_dir: str, start: Start) -> str:
    """Choose this launch's name among `stem`, `stem-2` and so on.

    It is the newest if another rank has just begun that, and else the next.
    """
    found = (re.fullmatch(rf"{re.escape(stem)}(?:-(\d+))?", name) for name in storage.sizes(log_dir))
    newest = max((int(match[1] or 1) for match in found if match), default=0)
    if not newest or not _is_this_launch(storage.join(log_dir, _numbered(stem, newest)), start):
        newest += 1
    return _numbered(stem, newest)


def _numbered(stem: str, number: int) -> str:
    return stem if number == 1 else f"{stem}-{number}"


def _is_this_launch(run_dir: str, start: Start) -> bool:
    ranks = runs.ranks_in(run_dir)
    if start.rank in ranks:
        return False
    others = runs.outlines(run_dir, ranks[0]) if ranks else []
    if not others:
        return True
    skew = 0.0 if others[-1].start.host == start.host else runs.CLOCK_SKEW_SECONDS
    return others[-1].last_seen + skew >= start.origin or runs.is_running(others[-1], start.origin)
