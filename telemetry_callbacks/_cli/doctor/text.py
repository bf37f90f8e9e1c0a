"""The results as plain text, fit to paste into a bug report."""

from __future__ import annotations

import platform
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from itertools import groupby

from ..._core.text import byte_size, duration
from ..._core.version import __version__
from .results import Check, Figure

_FRAMEWORKS = ("torch", "lightning", "pytorch-lightning", "transformers", "keras", "jax", "tensorflow")
_PACKAGES = (*_FRAMEWORKS, "tensorflow-cpu", "nvidia-ml-py", "fsspec")
_WIDTH, _INDENT = 110, " " * 9


def versions() -> dict[str, str]:
    import pynvml

    found = {"telemetry-callbacks": __version__, "python": platform.python_version()}
    found["system"] = f"{platform.system()} {platform.machine()}"
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        found["nvidia-driver"] = pynvml.nvmlSystemGetDriverVersion()
        pynvml.nvmlShutdown()
    return found


def heading(found: dict[str, str]) -> str:
    # The no-break spaces keep a version on the line of its name.
    text = ", ".join(f"{name} {version}".replace(" ", "\xa0") for name, version in found.items())
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False).replace("\xa0", " ")


def lines(checks: Sequence[Check]) -> Iterator[str]:
    """Write checks as lines. Checks that were skipped for one reason share an entry."""
    for _, group in groupby(checks, lambda check: check.reason if check.status == "skipped" else check.name):
        first, *others = group
        status = "FAILED" if first.status == "failed" else first.status
        yield _wrap(f"{status:9}{_names([first, *others])}: {first.reason}")
        yield from map(_figure, first.figures)


def summary(checks: Sequence[Check], devices: Sequence[str], seconds: float) -> str:
    counts = Counter(check.status for check in checks)
    tally = f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
    return f"{tally} in {seconds:.0f} s, on {' and '.join(['the CPU', *devices])}."


def _names(checks: Sequence[Check]) -> str:
    parts = (check.name.rpartition("/") for check in checks)
    groups = [(place, [part[2] for part in group]) for place, group in groupby(parts, lambda part: part[0])]
    return "; ".join(f"{place}/{', '.join(names)}" for place, names in groups)


def _figure(figure: Figure) -> str:
    def shown(value: float | None) -> str:
        if value is None:
            return "nothing"
        if figure.unit == "seconds":
            return duration(value)
        return byte_size(value) if figure.unit == "bytes" else f"{value:g}"

    line = f"{_INDENT}  {figure.name:22}truth {shown(figure.truth):>9}   measured {shown(figure.measured):>9}"
    if figure.is_right:
        is_over = (figure.measured or 0) > 1.05 * figure.truth and figure.unplanted
        return f"{line}   with the framework's own work" if is_over else line
    if figure.least == figure.most:
        return f"{line}   WRONG"
    return f"{line}   WRONG: not within {shown(figure.least)} to {shown(figure.most)}"


def _wrap(text: str) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=_INDENT, break_on_hyphens=False)
