"""Ends each window of steps, and does the training thread's chores that can wait for one."""

from __future__ import annotations

import threading
import time
from typing import Any

from .._core.records import Setting, Settings
from .._session.recording import events
from .._session.session import Session
from .amounts import AmountCounter
from .compiling import CompileWatch
from .devices import Devices
from .job import Job
from .metric_names import MetricNames
from .progress import Progress

_CROWDED_EVENTS = 8_000


class WindowChores:
    """Ends windows and journals late settings, on the training thread.

    `job` is replaced when training begins, and again when it closes.
    """

    def __init__(
        self,
        session: Session,
        progress: Progress,
        devices: Devices,
        compiles: CompileWatch,
        amounts: AmountCounter,
        metric_names: MetricNames,
    ) -> None:
        self.job = Job(0)
        self.settings: dict[str, Setting] = {}  # as the journal has them
        self._session, self._timeline, self._guard = session, session.timeline, session.guard
        self._progress, self._devices, self._compiles, self._amounts = progress, devices, compiles, amounts
        self._metric_names = metric_names
        self._first_step = 0
        self._has_ended_one = False
        session.end_window_early = self._end_window_early

    def start_window(self, step: int) -> None:
        length = self._session.options.log_every_n_steps
        self._progress.step = self._timeline.step = self._first_step = step
        self._progress.window_end = (step // length + 1) * length

    def end_window_if_due(self) -> None:
        progress = self._progress
        if progress.step >= progress.window_end and not progress.in_batch and progress.begun:
            self.end_window()

    def _end_window_early(self) -> None:
        """End a window that is not full, for a sink whose destination is about to close."""
        progress = self._progress
        is_between_steps = threading.get_ident() == self._timeline.thread and not progress.in_batch
        if is_between_steps and progress.step > self._first_step:
            self.end_window()

    def end_window(self, *, is_last: bool = False) -> None:
        values: dict[str, Any] = {}
        if self._progress.step > self._first_step:
            with self._guard("Reading the framework's figures"):
                given = self.job.window_values(is_last)
                values = {name: given[name] for name in self._metric_names.kept_of(given)}
        self.describe_counts()
        if not self._has_ended_one:
            self._has_ended_one = True
            self.count_parameters()
        timeline = self._timeline
        marker = self._devices.mark_other_gpus(values.values(), timeline.mark())
        timeline.append(events.WindowEnd(values, marker, self._session.timers.cut()))
        self.start_window(self._progress.step)
        if is_last:
            return
        self._session.free_read_values()
        self.write_to_loggers()
        self._devices.follow(self.job.device)
        self._compiles.watch_what_is_loaded()
        if (backlog := len(timeline.events)) > _CROWDED_EVENTS:
            self._session.wake()
            if backlog > 2 * _CROWDED_EVENTS:
                # Only steps of a few microseconds outrun the worker. They let it have the GIL.
                time.sleep(0.001)

    def describe(self, name: str, value: Setting) -> None:
        """Journal a setting that is learnt late, or has changed."""
        if value is not None and self.settings.get(name) != value:
            self.settings[name] = value
            self._timeline.append(events.Entry(Settings({name: value})))

    def describe_counts(self) -> None:
        """Journal where the counts come from, ahead of any figure that rests on them."""
        for name, source in self._amounts.sources().items():
            self.describe(name, source)

    def count_parameters(self) -> None:
        """Count the parameters anew: lazy layers get theirs in the first step, and fine-tuning unfreezes
        some.
        """
        with self._guard("Counting the parameters"):
            self.describe("parameter_count", self.job.count_parameters())

    def write_to_loggers(self) -> None:
        if self._session.dispatcher is not None and threading.get_ident() == self._timeline.thread:
            self._session.dispatcher.write_inline()
