"""Gathers one rank's amounts, losses and metrics into windows, off the training thread."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

from ..._core import metrics
from ..._core.guard import Guard
from ..._core.records import Event, Spread, Window
from ..._core.spreads import merge_spreads
from ..._core.text import well_formed
from .events import BatchEnd
from .losses import MAX_SERIES, LossWatch, is_loss

_MOST_WEIGHT = 50  # of a running mean, so that a reset of the metrics makes no spike
_MAX_HELD_BATCHES = 50_000  # of a step that never ends


class Means:
    """Running means of the user's metrics."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._sums: dict[str, tuple[float, int]] = {}

    def add(self, values: Mapping[str, float | None]) -> None:
        sums = self._sums
        for name, value in values.items():
            if value is None:
                message = f"Values that are not scalars are left out, such as {name!r}."
                self._guard.warn("not a scalar", message)
            else:
                total, count = sums.get(name, (0.0, 0))
                sums[name] = (total + value, count + 1)

    def take(self) -> dict[str, float]:
        sums, self._sums = self._sums, {}
        return {well_formed(name): total / count for name, (total, count) in sums.items()}


class WindowBuilder:
    """Adds up one rank's batches, metrics and input times, and closes them into windows."""

    def __init__(self, guard: Guard) -> None:
        self.recorded = Means(guard)
        self.evaluated = Means(guard)
        self.inputs: defaultdict[str, list[int]] = defaultdict(list)  # nanoseconds
        self.batches: list[tuple[int, BatchEnd]] = []  # not yet looked at, each with the steps before it
        self.total_samples: float | None = 0.0
        self._total_tokens: float | None = 0.0
        self._amounts: list[float | None] = [0.0] * 4
        self._spreads: dict[str, Spread] = {}
        self._loss_sum = 0.0
        self._loss_count = 0
        self._watch = LossWatch()
        self._logged_losses: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        self._loss_names: list[str] = []  # those that are watched
        self._has_own_loss = False  # the batches bring one, which outranks any that is logged
        self._skipped_losses: list[tuple[int, float]] = []
        self._ends_in_skipped_loss = False
        self._mean, self._batches_in_mean = 0.0, 0

    def add_logged_losses(self, step: int, values: Mapping[str, float | None]) -> None:
        if self._has_own_loss:
            return
        names = self._loss_names
        if len(names) < MAX_SERIES:
            new = (name for name in filter(is_loss, values) if name not in names)
            names += list(islice(new, MAX_SERIES - len(names)))
        for name in names:
            if (value := values.get(name)) is not None:
                self._logged_losses[name].append((step, value))

    def add_skipped_losses(self, step: int, values: Mapping[str, float | None]) -> None:
        """Take what a batch with no loss of its own has logged. A step may give none because it is NaN."""
        self.add_logged_losses(step, values)
        if bad := [value for value in values.values() if value is not None and not math.isfinite(value)]:
            self._skipped_losses.append((step, bad[0]))

    def expect_policy_loss(self) -> None:
        """Report no spikes: a policy's loss hovers about zero, and leaps whenever the rewards differ."""
        self._watch.reports_spikes = False

    def end_epoch(self) -> None:
        self._batches_in_mean = 0

    def digest(self, at: int, unfinished: int | None = None) -> list[Event]:
        """Reduce what has piled up to sums.

        The batches of step `unfinished` are left for the window in which that step ends.
        """
        for name, durations in self.inputs.items():
            if durations:
                spread = Spread(len(durations), sum(durations), min(durations), max(durations))
                self._spreads[name] = merge_spreads(self._spreads.get(name), spread)
                durations.clear()
        self._has_own_loss = self._has_own_loss or any(b.loss is not None for _, b in self.batches[:8])
        events: list[Event] = []
        while self._logged_losses:
            name, losses = self._logged_losses.popitem()
            events += [] if self._has_own_loss else self._watch.check(well_formed(name), losses, at)
        done = len(self.batches)
        while 0 < done < _MAX_HELD_BATCHES and self.batches[done - 1][0] == unfinished:
            done -= 1
        batches = self.batches[:done]
        del self.batches[:done]
        if not batches:
            return events
        columns = zip(*[(b.samples, b.tokens, b.flops, b.positions) for _, b in batches], strict=True)
        sums = [_sum_amounts(column) for column in columns]
        self._amounts = [_plus(a, b) for a, b in zip(self._amounts, sums, strict=True)]
        self.total_samples = _plus(self.total_samples, sums[0])
        self._total_tokens = _plus(self._total_tokens, sums[1])
        return events + self._add_losses(at, batches)

    def totals(self) -> dict[str, float]:
        """The samples and tokens of all batches so far, where each batch's are known."""
        totals = {"samples": self.total_samples, "tokens": self._total_tokens}
        return {name: total for name, total in totals.items() if total is not None}

    def close(
        self,
        step: int,
        steps: int,
        at: int,
        time: int,
        values: Mapping[str, float | None],
        timers: dict[str, int],
    ) -> Window:
        figures = self.recorded.take()
        if self._ends_in_skipped_loss:
            figures[metrics.LOSS] = math.nan  # a finite one would pass for a recovery
        elif self._loss_count:
            figures[metrics.LOSS] = self._loss_sum / self._loss_count
        elif "loss" in figures:
            figures.setdefault(metrics.LOSS, figures["loss"])
        figures.update(numbers_in(values))
        samples, tokens, flops, positions = self._amounts if steps else (None,) * 4
        inputs = {
            name: Spread(count, total // 1000, shortest // 1000, longest // 1000)
            for name, (count, total, shortest, longest) in self._spreads.items()
            if longest
        }
        self._amounts, self._spreads = [0.0] * 4, {}
        self._loss_sum, self._loss_count = 0.0, 0
        return Window(step, steps, at, time, samples, tokens, flops, figures, timers, inputs, positions)

    def _add_losses(self, at: int, batches: Sequence[tuple[int, BatchEnd]]) -> list[Event]:
        given = [(step, batch) for step, batch in batches if batch.loss is not None]
        if given and given[0][1].loss_is_mean:
            losses = [(step, self._behind_mean(batch.loss * batch.loss_factor)) for step, batch in given]
            # A running mean is no batch's loss, but it does show that the window's is not finite.
            counted = [loss for _, loss in losses if not math.isfinite(loss)]
        else:
            losses = [(step, batch.loss * batch.loss_factor) for step, batch in given]
            counted = [loss for _, loss in losses]
        self._loss_sum += sum(counted)
        self._loss_count += len(counted)
        skipped, self._skipped_losses = self._skipped_losses, []
        if skipped and self._has_own_loss:
            losses = sorted(skipped + losses, key=itemgetter(0))
        if losses:
            self._ends_in_skipped_loss = bool(skipped) and losses[-1] is skipped[-1]
        return self._watch.check("", losses, at)

    def _behind_mean(self, mean: float) -> float:
        """Estimate the loss that moved an epoch's running mean to `mean`."""
        before, self._mean = self._mean, mean
        self._batches_in_mean += 1
        if self._batches_in_mean == 1 or not math.isfinite(before + mean):
            return mean
        return before + (mean - before) * min(self._batches_in_mean, _MOST_WEIGHT)


def numbers_in(values: Mapping[str, float | None]) -> dict[str, float]:
    """The values that could be read, under names that can be written."""
    return {well_formed(name): value for name, value in values.items() if value is not None}


def _plus(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a + b


def _sum_amounts(column: Sequence[Any]) -> float | None:
    """Add up the batches' amounts, or give None unless all are known: a part would give a wrong rate."""
    if None in column:
        return None
    total = float(sum(column))
    return total if math.isfinite(total) and total >= 0 else None
