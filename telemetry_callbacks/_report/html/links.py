"""Links from a page to other files. They are relative, so that they survive a copy of the whole folder."""

from __future__ import annotations

import os
from urllib.parse import quote

from ..._journal import storage

NO_PLACE = "-"  # the destination of a page that is not saved, as in a notebook or on standard output


def link_to(target: str, destination: str) -> str | None:
    """Give the address of the file `target` for a page that is saved as `destination`, if there is one."""
    if destination == NO_PLACE or storage.is_url(destination) or storage.is_url(target):
        return None
    try:
        relative = os.path.relpath(target, os.path.dirname(storage.absolute(destination)))
    except ValueError:  # on another drive
        return None
    return quote(os.fsencode(relative.replace(os.sep, "/")))
