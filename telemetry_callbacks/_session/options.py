"""The options, checked once so that nothing later has to doubt them."""

from __future__ import annotations

import math
import numbers
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from .._core.text import well_formed
from .._journal import storage
from ..sinks import Sink
from ..sinks._registry import check_sinks
from .naming import name_problem

PerBatch = float | Callable[[Any], Any] | None
_MAX_LABELS = 100
_MAX_LABEL_LENGTH = 1000


@dataclass
class Options:
    """The user's options, as `Telemetry` documents them. Making one checks them."""

    run_name: str | None
    log_dir: str | os.PathLike[str]
    sinks: Sequence[Sink | str] | None
    log_every_n_steps: int
    upload_interval_seconds: float
    timer_barriers: bool
    timer_log_level: int
    timer_log_option: str
    barrier_timeout_seconds: float
    samples_per_batch: PerBatch
    tokens_per_batch: PerBatch
    flops_per_batch: PerBatch | str
    data_parallel_size: int | None
    peak_flops_per_second: float | None
    cost_per_device_hour: float | None
    log_norms: bool | None
    ray_dataset: Any
    system_interval_seconds: float | None
    hang_timeout_seconds: float | None
    on_hang: Callable[[str], object] | None
    max_downtime_seconds: float
    close_timeout_seconds: float
    print_summary: bool
    html_report: bool
    enabled: bool
    total_steps: int | None
    labels: Mapping[str, str] | None
    find_causes: bool
    trace_on_slowdown: bool
    save_on_preemption: str | os.PathLike[str] | None
    patch_torch: bool = True
    is_automatic: bool = False  # no option, but the mark of a callback that `run` has added

    @property
    def summary_stream(self) -> TextIO:
        """The stream that the summary is printed to. Under `run`, standard output stays the script's own."""
        return sys.stderr if self.is_automatic else sys.stdout

    def __post_init__(self) -> None:
        self._check_place()
        self._check_last_save()
        self._check_numbers()
        self._check_amounts()
        self._check_labels()
        switches = ("timer_barriers", "print_summary", "html_report", "enabled", "log_norms")
        for name in (*switches, "find_causes", "trace_on_slowdown", "patch_torch"):
            value = getattr(self, name)
            if not isinstance(value, bool) and (value is not None or name != "log_norms"):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        if type(self.timer_log_level) is not int or self.timer_log_level not in (0, 1, 2):
            raise ValueError(f"timer_log_level must be 0, 1 or 2, not {self.timer_log_level!r}.")
        if self.timer_log_option not in ("max", "minmax", "all"):
            raise ValueError(
                f'timer_log_option must be "max", "minmax" or "all", not {self.timer_log_option!r}.'
            )
        if self.on_hang is not None and not callable(self.on_hang):
            raise TypeError(f"on_hang must be a function that takes a message, not {self.on_hang!r}.")
        if self.ray_dataset is not None and not hasattr(self.ray_dataset, "iter_batches"):
            raise TypeError(
                "ray_dataset must be a Ray dataset or shard, as ray.train.get_dataset_shard() gives."
            )
        self.sinks = check_sinks(self.sinks)

    def _check_place(self) -> None:
        if self.run_name is not None:
            if not isinstance(self.run_name, str):
                raise TypeError(f"run_name must be text, not {self.run_name!r}.")
            self.run_name = _exact(self.run_name)
            if problem := name_problem(self.run_name):
                raise ValueError(
                    f"run_name names a folder inside log_dir, so it {problem}: {self.run_name!r}."
                )
        if not isinstance(self.log_dir, str | os.PathLike):
            raise TypeError(f"log_dir must be a path or a URL, not {self.log_dir!r}.")
        self.log_dir = os.fspath(self.log_dir)
        if not isinstance(self.log_dir, str) or not self.log_dir or "\0" in self.log_dir:
            raise ValueError(f"log_dir must be a path or a URL, not {self.log_dir!r}.")
        self.log_dir = _exact(self.log_dir)
        if storage.is_url(self.log_dir) and self.enabled:
            storage.check_protocol(self.log_dir)

    def _check_last_save(self) -> None:
        given = self.save_on_preemption
        if given is None:
            return
        message = f"save_on_preemption must be a folder's path, or None, not {given!r}."
        if not isinstance(given, str | os.PathLike) or not isinstance(folder := os.fspath(given), str):
            raise TypeError(message)
        if "://" in folder:
            raise ValueError("save_on_preemption takes a folder's path, not a URL. A mounted bucket will do.")
        if not folder or "\0" in folder:
            raise ValueError(message)
        self.save_on_preemption = _exact(folder)

    def _check_labels(self) -> None:
        labels = {} if self.labels is None else self.labels
        if not isinstance(labels, Mapping) or not all(
            isinstance(text, str) for pair in labels.items() for text in pair
        ):
            raise TypeError(f'labels must be text by name, such as {{"team": "vision"}}, not {labels!r}.')
        self.labels = {well_formed(_exact(name)): well_formed(_exact(text)) for name, text in labels.items()}
        longest = max((len(text) for pair in self.labels.items() for text in pair), default=0)
        if len(self.labels) > _MAX_LABELS or longest > _MAX_LABEL_LENGTH:
            raise ValueError(
                f"labels takes up to {_MAX_LABELS} names and texts of up to {_MAX_LABEL_LENGTH} characters."
            )

    def _check_numbers(self) -> None:
        self._positive("total_steps", whole=True, optional=True)
        self._positive("log_every_n_steps", whole=True)
        self._positive("data_parallel_size", whole=True, optional=True)
        for name in ("upload_interval_seconds", "barrier_timeout_seconds", "close_timeout_seconds"):
            self._positive(name)
        self._positive("max_downtime_seconds", or_zero=True)
        self._positive("cost_per_device_hour", optional=True, or_zero=True)
        for name in ("peak_flops_per_second", "system_interval_seconds", "hang_timeout_seconds"):
            self._positive(name, optional=True)

    def _check_amounts(self) -> None:
        for name in ("samples_per_batch", "tokens_per_batch", "flops_per_batch"):
            value = getattr(self, name)
            if name == "flops_per_batch" and isinstance(value, str):
                if value != "auto":
                    raise ValueError(
                        f'{name} must be a number, a function of the batch or "auto", not {value!r}.'
                    )
            elif not callable(value):
                self._positive(name, optional=True, also=" or a function of the batch")

    def _positive(
        self, name: str, *, whole: bool = False, optional: bool = False, or_zero: bool = False, also: str = ""
    ) -> None:
        value = getattr(self, name)
        if value is None and optional:
            return
        wanted = f"a {'whole ' if whole else ''}number {'of 0 or more' if or_zero else 'above 0'}{also}"
        message = f"{name} must be {wanted}{', or None' if optional else ''}, not {value!r}."
        if isinstance(value, bool) or not isinstance(value, numbers.Integral if whole else numbers.Real):
            raise TypeError(message)
        number = float(value)
        if not (number > 0 or (or_zero and number == 0)) or (
            math.isinf(number) and name != "max_downtime_seconds"
        ):
            raise ValueError(message)
        if name.endswith("_seconds") and name != "max_downtime_seconds":
            number = min(number, threading.TIMEOUT_MAX / 2)  # longer waits raise
        # NumPy's numbers become plain ones, which the journal can hold.
        setattr(self, name, int(number) if whole else number)


def _exact(text: str) -> str:
    """Give text as a plain `str`.

    A subclass, such as an enum's member, may print as something else, and would spoil a checkpoint.
    """
    return str.__str__(text)
