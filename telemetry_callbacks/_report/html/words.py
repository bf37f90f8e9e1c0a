"""Names, colours and numbers as the page spells them."""

from __future__ import annotations

import time
import zlib
from typing import NamedTuple

from ..._core import categories
from ..._core import text as _text
from ..._core.records import FIT
from ..._core.text import byte_size, counted, well_formed

ABSENT = "\N{EN DASH}"
_MAX_NAME = 200
_MAX_SENTENCES = 2000
_CUSTOM_TONES = 4


class Category(NamedTuple):
    """How the page shows a category of time: its label, its colour and its meaning."""

    label: str
    tone: str  # the suffix of a colour in page.css; never a user's text
    meaning: str


# In the order in which the timeline stacks them.
CATEGORIES = {
    categories.PRODUCTIVE: Category("Productive", "productive", "Steps whose result was kept"),
    categories.LOST_PROGRESS: Category("Lost progress", "lost", "Steps that a restart threw away"),
    categories.DATA_LOADING: Category("Data loading", "data", "The device idle for want of input"),
    categories.STRAGGLER_WAIT: Category("Straggler wait", "straggler", "Waiting for a slower rank"),
    categories.STALL: Category("Stalls", "stall", "Steps far slower than the typical one"),
    categories.CHECKPOINT_SAVE: Category("Checkpoint saves", "save", "Blocked on writing a checkpoint"),
    categories.CHECKPOINT_RESTORE: Category(
        "Checkpoint restores", "restore", "Blocked on reading a checkpoint"
    ),
    categories.EVALUATION: Category("Evaluation", "evaluation", "Validation and sanity checks"),
    categories.WRITING_RESULTS: Category("Writing results", "save", "Blocked on writing predictions"),
    categories.COMPILATION: Category("Compilation", "compilation", "Compiling, and the first steps' warm-up"),
    categories.STARTUP: Category(
        "Start-up", "startup", "Imports and all else before the framework is called"
    ),
    categories.DEVICE_INIT: Category("Device init", "init", "Bringing up devices and process groups"),
    categories.TRAINING_PREPARATION: Category(
        "Preparation", "preparation", "Setting up model and data for the first step"
    ),
    categories.DOWNTIME: Category("Downtime", "downtime", "From a disruption to the next start"),
    categories.OTHER: Category("Other", "other", "Between steps, in no known phase: callbacks, logging"),
}

_WARM_UP = Category("Warm-up", "compilation", "What the first steps took beyond a typical one")
_LOADING_WEIGHTS = Category("Loading weights", "restore", "Blocked on reading the saved model")
# Findings that are no category of time.
_FINDING_TONES = {
    "divergence": "lost",
    "crash_loop": "lost",
    "no_checkpoint": "lost",
    "unsaved_work": "lost",
    "slowdown": "stall",
    "step_time_creep": "stall",
    "periodic_steps": "stall",
    "garbage_collection": "stall",
    "padding": "data",
    "host_bound": "compilation",
    "slow_setting": "compilation",
    "exposed_communication": "straggler",
    "blocking_copies": "evaluation",
    "dominant_part": "productive",
}

_TITLES = {
    "rollout/tokens_per_sec": "Generated tokens per second",
    "rollout/mean_length": "Tokens in the mean completion",
    "rollout/longest_length": "Tokens in the longest completion",
    "rollout/wait_for_longest": "Share of generation that waits for the longest",
    "learning/current_learning_rate": "Learning rate",
    "learning/raw_grad_norm": "Gradient norm",
    "learning/param_norm": "Parameter norm",
    "perf/epoch_seconds": "Epoch time",
}
_ACRONYMS = frozenset({"cpu", "gpu", "tpu"})
_UNITS = ("bytes_per_sec", "bytes", "percent", "watts", "celsius", "joules", "seconds", "gib_per_minute")


def category(name: str, compiler_ran: bool = True, stage: str = FIT) -> Category:
    if name == categories.CHECKPOINT_RESTORE and stage != FIT:
        return _LOADING_WEIGHTS
    if name == categories.COMPILATION and not compiler_ran:
        return _WARM_UP
    if name in CATEGORIES:
        return CATEGORIES[name]
    if name in categories.TRACES:
        title = "Trace of a slowdown" if name == categories.SLOWDOWN_TRACE else "Requested trace"
        return Category(title, "other", "What the profiler cost when telemetry-callbacks ran it")
    if name.startswith(categories.CUSTOM_PREFIX):
        tone = f"custom{zlib.crc32(well_formed(name).encode()) % _CUSTOM_TONES}"
        return Category(label(name.removeprefix(categories.CUSTOM_PREFIX)), tone, "Your own phase")
    return Category(label(name.replace("_", " ").capitalize()), _FINDING_TONES.get(name, "other"), "")


def metric_title(key: str) -> str:
    return _TITLES.get(key) or label(key)


def title_and_unit(key: str) -> tuple[str, str]:
    """Split one of our keys into a title and a unit: "system/gpu/power_watts" is ("GPU power", "watts")."""
    unit = next((unit for unit in _UNITS if key.endswith(f"_{unit}")), "")
    words = key.removeprefix("system/").removesuffix(f"_{unit}").replace("/", "_").split("_")
    title = " ".join(word.upper() if word in _ACRONYMS else word for word in words).replace(" per sec", "/s")
    if unit == "bytes" and title.endswith("memory"):
        title += " in use"
    return label(title[:1].upper() + title[1:]), unit


def label(text: object, limit: int = _MAX_NAME) -> str:
    shown = _text.printable(str(text)[: limit + 1])
    return shown if len(shown) <= limit else f"{shown[:limit]}\N{HORIZONTAL ELLIPSIS}"


def code_spans(text: object) -> list[str]:
    """Split text into its plain and its `quoted` parts, in turn."""
    whole = label(text, _MAX_SENTENCES)
    return whole.split("`") if whole.count("`") % 2 == 0 else [whole]


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    if seconds <= 0:
        return "0 s"
    return f"{seconds / 86400:.1f} days" if seconds >= 4 * 86400 else _text.duration(seconds)


def percent(share: float | None) -> str:
    if share is None:
        return ABSENT
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def count(value: float | None) -> str:
    return ABSENT if value is None else f"{value:,.0f}"


def number(value: float | None) -> str:
    if value is None:
        return ABSENT
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if size <= abs(value) < 1e15:
            return f"{value / size:,.4g}{suffix}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.4g}"


def money(value: float | None, total: float | None = None) -> str:
    return ABSENT if value is None else _text.money(value, total)


def event_name(name: str) -> str:
    return label(name.replace("non_finite", "non-finite").replace("_", " "))


def quantity(value: float | None, unit: str) -> str:
    if value is None:
        return ABSENT
    if unit.startswith("bytes"):
        return byte_size(value) + ("" if unit == "bytes" else "/s")
    if unit == "seconds":
        return duration(value)
    if unit == "joules":
        return f"{number(value / 3.6e6)} kWh"
    suffixes = {"percent": "%", "watts": " W", "celsius": " \N{DEGREE SIGN}C", "gib_per_minute": " GiB/min"}
    return f"{value:,.{0 if abs(value) >= 100 else 1}f}{suffixes[unit]}" if unit else number(value)


def moment(unix_time: float | None) -> str:
    if unix_time is None or not 0 <= unix_time < 2**36:
        return ABSENT
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_time))


def plural(amount: float, noun: str) -> str:
    return counted(round(amount), noun)
