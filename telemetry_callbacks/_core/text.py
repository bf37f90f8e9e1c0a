"""Makes users' text safe to show, and puts figures into words."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection
from itertools import groupby

_MAX_RANGES_NAMED = 16
_JOINERS = "\u200c\u200d"  # part of the spelling in Persian, in Indic scripts and in emoji


def is_plain(text: str) -> bool:
    """Whether `text` holds no control character. Unlike `str.isprintable`, it accepts every kind of space."""
    return text.isprintable() or all(
        c.isprintable() or c in _JOINERS or unicodedata.category(c) == "Zs" for c in text
    )


def printable(text: object) -> str:
    """Spell out control characters, so that a name cannot steer a terminal or break a line."""
    if is_plain(whole := str(text)):
        return whole
    return "".join(c if is_plain(c) else c.encode("unicode_escape").decode() for c in whole)


def well_formed(text: str) -> str:
    """Spell out lone surrogates, as from a file name that is not UTF-8. No file or message can hold them."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def without_password(location: str) -> str:
    """Remove the password from a URL such as `sftp://user:password@host/logs`, so that it can be shown."""
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", location)


def spreadsheet_text(text: str) -> str:
    """Make text safe for a spreadsheet's cell.

    A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
    """
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else "1.0 s"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def fine_duration(seconds: float) -> str:
    """Format a duration finely enough to tell apart two step times that differ by a few percent."""
    return f"{seconds:.2f} s" if 1 <= seconds < 10 else duration(seconds)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def money(amount: float, total: float | None = None) -> str:
    """Format an amount of money, with the decimals of any `total` that it is a part of.

    It has no currency sign, as the user's price comes with none.
    """
    decimals = 4 if 0 < (total or amount) < 0.1 else 2
    return f"<{10**-decimals:.{decimals}f}" if 0 < amount < 10**-decimals / 2 else f"{amount:,.{decimals}f}"


def name_ranks(ranks: Collection[int]) -> str:
    """Name ranks in words, as in "rank 3" or "ranks 1, 2, 8-15"."""
    parts: list[str] = []
    for _, pairs in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    if len(parts) > _MAX_RANGES_NAMED:
        parts[_MAX_RANGES_NAMED:] = [f"... ({len(ranks)} in all)"]
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(parts)


def byte_size(amount: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(amount) >= scale:
            return f"{amount / scale:.1f} {unit}"
    return f"{amount:.0f} B"
