"""Options as text: from `--set`, and from the TELEMETRY_SET_* variables that carry them to each process."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection
from typing import Any

from .startup._telemetry_autostart import OPTION_PREFIX

_TEXTS = ("run_name", "log_dir", "save_on_preemption")  # even if they look like numbers
_WORDS = {"true": True, "false": False, "none": None, "null": None}


class Automatic:
    """Marks the classes of the callbacks that `run` adds, as against a script's own."""


def variable_for(option: str) -> str:
    return OPTION_PREFIX + option.upper()


def texts_in_environment() -> dict[str, str]:
    """The options that the variables set, by name. An empty variable sets nothing."""
    return {
        variable.removeprefix(OPTION_PREFIX).lower(): text
        for variable, text in os.environ.items()
        if variable.startswith(OPTION_PREFIX) and text
    }


def value_of(option: str, text: str) -> Any:
    """Read a number, true, false, none, JSON or plain text. Lists and labels may be joined by commas."""
    if text.lower() in _WORDS and option not in ("run_name", "log_dir"):
        return [] if option == "sinks" and text.lower() == "none" else _WORDS[text.lower()]
    if option in _TEXTS:
        return text
    for read in (json.loads, float):
        with contextlib.suppress(ValueError):
            return read(text)
    parts = [part.strip() for part in text.split(",")]
    if option == "sinks":
        return parts
    if option == "labels" and all("=" in part for part in parts):
        return dict(part.split("=", 1) for part in parts)
    return text


def unknown_option(option: str, known: Collection[str]) -> str:
    """The message for a name that is no option, with the nearest one that is."""
    import difflib

    begun = [name for name in known if option and option in name]
    nearest = difflib.get_close_matches(option, known, 1) or begun
    nearest = nearest or difflib.get_close_matches(option, known, 1, 0)
    return f"There is no option {option!r}. The nearest is {nearest[0]}."
