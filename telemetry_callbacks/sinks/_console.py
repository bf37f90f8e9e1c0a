"""The sink that prints a plain line for each window."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Sequence
from typing import Literal

from .._core import metrics
from .._core.streams import print_harmlessly
from .._core.text import duration
from ._base import Record, RunInfo, Sink
from ._scalars import numbers, timer_names

_COLUMNS = 120
_LONGEST_NAME = 40
_FIGURES = {
    metrics.SAMPLES_PER_SECOND: "{:,.1f} samples/s",
    metrics.TOKENS_PER_SECOND: "{:,.0f} tokens/s",
    metrics.GUESSED + metrics.SAMPLES_PER_SECOND: "{:,.1f} samples/s (a guess)",
    metrics.GUESSED + metrics.TOKENS_PER_SECOND: "{:,.0f} tokens/s (a guess)",
    metrics.MFU: "MFU {:.1%}",
    metrics.LOSS: "loss {:.4g}",
    metrics.LEARNING_RATE: "lr {:.3g}",
    metrics.GOODPUT: "goodput {:.1f}%",
}


class ConsoleSink(Sink):
    """Prints each window's figures, and its timers per step, in plain lines that suit a batch job's log."""

    def __init__(self, stream: Literal["stdout", "stderr"] = "stdout") -> None:
        if stream not in ("stdout", "stderr"):
            raise ValueError(f'stream must be "stdout" or "stderr", not {stream!r}')
        self._stream = stream
        self._goodput: dict[str, float] = {}
        self._window_start = 0

    def open(self, run: RunInfo) -> None:
        self._goodput, self._window_start = {}, run.start_step

    def write(self, records: Sequence[Record]) -> None:
        # A window's goodput may come just after it.
        by_step = {record.step: _goodput_of(record) for record in records if record.kind == "goodput"}
        lines: list[str] = []
        for record in records:
            if record.kind == "goodput":
                self._goodput = _goodput_of(record)
            elif record.kind == "metrics":
                values = {self._encodable(key): value for key, value in numbers(record.values).items()}
                steps = record.step - self._window_start
                if metrics.STEP_TIME in values or timer_names(values):
                    self._window_start = record.step
                if _parts(values, steps):
                    parts = _parts(by_step.get(record.step, self._goodput) | values, steps)
                    lines += _wrapped(f"telemetry: step {record.step}", parts)
        if lines:
            self._print("\n".join(lines))

    def _encodable(self, text: str) -> str:
        encoding = getattr(getattr(sys, self._stream), "encoding", None) or "utf-8"
        return text.encode(encoding, "backslashreplace").decode(encoding)

    def _print(self, text: str) -> None:
        stream = getattr(sys, self._stream)
        if stream is None:
            return
        bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
        if getattr(bars, "_instances", None):
            with bars.external_write_mode(file=stream):  # type: ignore[union-attr]
                print_harmlessly(text, stream)
        else:
            # On a terminal, take the line over from a progress bar, which draws itself again below.
            print_harmlessly(f"\r\x1b[K{text}" if stream.isatty() else text, stream)


def _goodput_of(record: Record) -> dict[str, float]:
    return numbers({metrics.GOODPUT: record.values.get(metrics.GOODPUT)})


def _wrapped(head: str, parts: list[str]) -> list[str]:
    """Join `parts` into lines that fit the terminal.

    Every line starts with `head`, so that each makes sense alone in the output of `grep`.
    """
    lines = [f"{head} | {parts[0]}"]
    for part in parts[1:]:
        if _width(longer := f"{lines[-1]} | {part}") <= _COLUMNS:
            lines[-1] = longer
        else:
            lines.append(f"{head} | {part}")
    return lines


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _shortened(name: str) -> str:
    """Shorten a long name in the middle, since names tend to differ at their ends."""
    if _width(name) <= _LONGEST_NAME:
        return name
    half = (_LONGEST_NAME - 3) // (2 if name.isascii() else 4)
    return f"{name[:half]}...{name[-half:]}"


def _parts(values: dict[str, float], steps: int) -> list[str]:
    parts = [f"{duration(values[metrics.STEP_TIME])}/step"] if metrics.STEP_TIME in values else []
    if values.pop(metrics.SAMPLES_ARE_GUESSED, None) and metrics.SAMPLES_PER_SECOND in values:
        values[metrics.GUESSED + metrics.SAMPLES_PER_SECOND] = values.pop(metrics.SAMPLES_PER_SECOND)
    parts += [form.format(values[key]) for key, form in _FIGURES.items() if key in values]
    if values.get("loss") == values.get(metrics.LOSS):
        values = {key: value for key, value in values.items() if key != "loss"}
    parts += [
        f"{_shortened(key)} {value:.4g}"
        for key, value in values.items()
        if metrics.describe(key) is None and not key.startswith(("timers/", "data/", "system/", "ranks/"))
    ]
    # What is timed after the last step belongs to no step, so it is shown whole.
    divisor, unit = (steps, "/step") if steps > 0 else (1, "")
    for name in timer_names(values):
        longest = values[f"timers/{name}/max_seconds"]
        most = duration(longest / divisor)
        least = duration(values.get(f"timers/{name}/min_seconds", longest) / divisor)
        rank = values.get(f"timers/{name}/max_rank")
        span = most if least == most else f"{least} to {most}"
        parts.append(f"{_shortened(name)} {span}{unit}" + ("" if rank is None else f" (rank {rank:.0f})"))
    return parts
