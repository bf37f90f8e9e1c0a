"""Which installed package a source file belongs to."""

from __future__ import annotations

import functools

_INSTALLED = ("/site-packages/", "/dist-packages/")


@functools.lru_cache(maxsize=4096)
def package_of(path: str) -> str:
    """Give the import name of a file's package, such as "torch", or "" if it is not installed."""
    path = path.replace("\\", "/")
    for folder in _INSTALLED:
        if folder in path:
            return path.rpartition(folder)[2].partition("/")[0].removesuffix(".py")
    return ""
