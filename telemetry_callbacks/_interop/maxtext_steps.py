"""Each step's mean over hosts. Files are folded in one at a time, so memory grows only with steps."""

from __future__ import annotations

import itertools
import math
import operator
import struct
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence

from telemetry_callbacks._core.text import printable
from telemetry_callbacks._interop.maxtext_columns import POSITION, WIDTH
from telemetry_callbacks._interop.maxtext_rows import REPLAYED, LeftOut, MetricRows, read_rows
from telemetry_callbacks._interop.text_files import OnRead

# Hosts that share a file write in lockstep: one may be a step behind, and further back is a restart.
_HOST_LAG_STEPS = 1
_ROWS_AT_ONCE = 512
# A file's direction is judged by this many changes of step, or else by this many rows.
_CHANGES_JUDGED, _ROWS_JUDGED = 100, 100_000

_NO_VALUES = array("d", [math.nan] * WIDTH)
_IS_A_NUMBER = bytes(byte & 0x7F != 0x7F for byte in range(256))
_NO_COUNTS = array("I", [0] * WIDTH)


class StepMeans:
    """Keeps each step's running means over hosts, in flat arrays. A figure that no host gave is NaN."""

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}
        self._means = array("d")
        self._counts = array("I")
        self._hosts = array("I")

    def __contains__(self, step: int) -> bool:
        return step in self._slots

    def add(self, step: int, values: Sequence[float], hosts: int = 1) -> None:
        means, counts = self._means, self._counts
        slot = self._slots.setdefault(step, len(self._hosts))
        if slot == len(self._hosts):
            means.extend(_NO_VALUES)
            counts.extend(_NO_COUNTS)
            self._hosts.append(0)
        self._hosts[slot] += hosts
        for at, value in enumerate(values, slot * WIDTH):
            if value == value:
                count = counts[at] = counts[at] + hosts
                # Unlike a sum divided later, this keeps a value that all hosts agree on exact.
                means[at] = value if count == hosts else means[at] + (value - means[at]) * hosts / count

    def add_host(self, steps: list[int], values: array[float]) -> None:
        """Add one host's values for several different steps.

        It is the same as `add` for each, and much faster where the hosts are alike.
        """
        present = _which_are_numbers(values)
        if present != present[:WIDTH] * len(steps) or not self._add_alike(steps, values, present[:WIDTH]):
            for row, step in enumerate(steps):
                self.add(step, values[_span(row)])

    def _add_alike(self, steps: list[int], values: array[float], columns: bytes) -> bool:
        """Add a host's rows in bulk, if every earlier host gave these steps just these columns.

        Otherwise give False, with nothing changed.
        """
        slots, rows = list(map(self._slots.get, steps)), len(steps)
        first = slots[0]
        if slots.count(None) == rows:
            first, earlier = len(self._hosts), 0
            self._slots.update(zip(steps, itertools.count(first)))
        elif first is not None and slots == list(range(first, first + rows)):
            earlier = self._hosts[first]
        else:
            return False
        block, hosts = slice(first * WIDTH, (first + rows) * WIDTH), float(earlier + 1)
        if earlier:
            if self._counts[block] != array("I", [earlier * given for given in columns]) * rows:
                return False
            if self._hosts[first : first + rows].count(earlier) != rows:
                return False
            pairs = zip(self._means[block], values, strict=True)
            values = _packed([mean + (value - mean) / hosts for mean, value in pairs])
        self._means[block] = values
        self._counts[block] = array("I", [(earlier + 1) * given for given in columns]) * rows
        self._hosts[first : first + rows] = array("I", [earlier + 1]) * rows
        return True

    def clear(self, step: int) -> None:
        slot = self._slots[step]
        self._means[_span(slot)] = _NO_VALUES
        self._counts[_span(slot)] = _NO_COUNTS
        self._hosts[slot] = 0

    def steps(self) -> list[int]:
        return sorted(self._slots)

    def hosts(self, step: int) -> int:
        return self._hosts[self._slots[step]]

    def values(self, step: int) -> Sequence[float]:
        return self._means[_span(self._slots[step])]

    def column(self, key: str, steps: list[int]) -> array[float]:
        by_slot = self._means[POSITION[key] :: WIDTH]
        return by_slot if steps == list(self._slots) else array("d", [by_slot[self._slots[s]] for s in steps])


class AveragedSteps:
    """Each step's mean over the hosts' files, in step order, and what was left out."""

    def __init__(self, means: StepMeans, left_out: LeftOut) -> None:
        self._means = means
        self.left_out = left_out
        self.numbers = means.steps()
        self.run_name = ", ".join(left_out.run_names) or None

    def __iter__(self) -> Iterator[tuple[int, int, Sequence[float]]]:
        """Each step, its count of hosts, and a mean per column."""
        return ((step, self._means.hosts(step), self._means.values(step)) for step in self.numbers)

    def hosts(self) -> Iterator[int]:
        return map(self._means.hosts, self.numbers)

    def column(self, key: str) -> array[float]:
        return self._means.column(key, self.numbers)


def read_steps(paths: Iterable[str], progress: OnRead | None = None) -> AveragedSteps:
    means, left_out = StepMeans(), LeftOut()
    shared_files, noted_restart = 0, False
    for path in paths:
        file = _FileSteps(_oldest_first(read_rows(path, left_out, progress)))
        shared_files += file.is_shared
        left_out.skipped[REPLAYED] += file.rows - file.add_to(means)
        if file.behind is not None and not noted_restart:
            noted_restart = True
            left_out.notes.append(
                f"{printable(path)} ends at step {file.behind} after a restart; "
                "the later steps, and so the final loss, are an earlier attempt's"
            )
        del file  # before the next one is read
    if shared_files:
        left_out.notes.append(
            f"in {shared_files} of the files most steps repeat at once: read as several hosts sharing a file"
        )
    return AveragedSteps(means, left_out)


def _oldest_first(blocks: Iterator[MetricRows]) -> Iterator[MetricRows]:
    """Yield a file's rows with the oldest first.

    Log viewers export the newest line first. Only such a file is held whole, to be turned round.
    """
    head, steps, falls, rises = [], list[int](), 0, 0
    for rows in blocks:
        head.append(rows)
        pairs = list(itertools.pairwise(steps[-1:] + rows.steps))
        falls += sum(itertools.starmap(operator.gt, pairs))
        rises += sum(itertools.starmap(operator.lt, pairs))
        steps += rows.steps
        if falls + rises >= _CHANGES_JUDGED or len(steps) >= _ROWS_JUDGED:
            break
    if falls <= rises:
        yield from itertools.chain(head, blocks)
        return
    held = [(array("q", rows.steps), array("d", rows.values)) for rows in itertools.chain(head, blocks)]
    while held:
        numbers, values = held.pop()
        for position in range(WIDTH):
            values[position::WIDTH] = values[position::WIDTH][::-1]
        yield MetricRows(numbers[::-1].tolist(), values.tolist())


class _FileSteps:
    """Holds the last values that one file gives for each step.

    A repeated step is a replay, unless several hosts share the file. That shows only at its end,
    so close repeats are averaged on the side.
    """

    def __init__(self, blocks: Iterable[MetricRows]) -> None:
        self.rows = 0
        self._slots: dict[int, int] = {}
        self._latest = array("d")
        self._passes = array("I")  # the pass over the steps, counted in restarts, that last wrote a slot
        self._repeats = StepMeans()
        repeated_at_once: set[int] = set()
        this_pass, furthest, previous = 0, -1, -1
        for steps, values in blocks:
            self.rows += len(steps)
            are_rising = steps[0] > furthest and all(map(operator.lt, steps, steps[1:]))
            if are_rising and self._slots.keys().isdisjoint(steps):
                self._slots.update(zip(steps, itertools.count(len(self._passes))))
                self._latest += _packed(values)
                self._passes += array("I", [this_pass]) * len(steps)
                furthest = previous = steps[-1]
                continue
            for row, step in enumerate(steps):
                if step == previous:
                    repeated_at_once.add(step)
                if step < furthest - _HOST_LAG_STEPS:
                    this_pass, furthest = this_pass + 1, step
                furthest, previous = max(furthest, step), step
                self._keep(step, values[_span(row)], this_pass)
        # Steps that all precede the file's first, with none repeated, are an older export put behind a newer.
        is_older_part = furthest < next(iter(self._slots)) and self.rows == len(self._slots)
        self.behind = furthest if this_pass and furthest < max(self._slots) and not is_older_part else None
        self.is_shared = len(repeated_at_once) > max(1, len(self._slots) / 2)

    def _keep(self, step: int, values: Sequence[float], this_pass: int) -> None:
        slot = self._slots.setdefault(step, len(self._passes))
        if slot == len(self._passes):
            self._latest.extend(values)
            self._passes.append(this_pass)
            return
        if self._passes[slot] == this_pass:
            if not self._repeated(step):
                self._repeats.add(step, self._latest[_span(slot)])
            self._repeats.add(step, values)
        elif step in self._repeats:
            self._repeats.clear(step)
        self._latest[_span(slot)] = array("d", values)
        self._passes[slot] = this_pass

    def _repeated(self, step: int) -> bool:
        return step in self._repeats and self._repeats.hosts(step) > 0

    def add_to(self, means: StepMeans) -> int:
        """Add the file's steps to `means`, and give the count of rows that were used."""
        if not self.is_shared:
            steps = list(self._slots)
            for first in range(0, len(steps), _ROWS_AT_ONCE):
                last = first + _ROWS_AT_ONCE
                means.add_host(steps[first:last], self._latest[first * WIDTH : last * WIDTH])
            return len(steps)
        used = 0
        for step, slot in self._slots.items():
            if self._repeated(step):
                hosts, values = self._repeats.hosts(step), self._repeats.values(step)
            else:
                hosts, values = 1, self._latest[_span(slot)]
            means.add(step, values, hosts)
            used += hosts
        return used


def _which_are_numbers(values: array[float]) -> bytes:
    """Give a byte for each value: 1 for a number and 0 for NaN.

    Figures are far below 1e300, so each one's top byte tells.
    """
    return values.tobytes()[7 if sys.byteorder == "little" else 0 :: 8].translate(_IS_A_NUMBER)


def _packed(values: list[float]) -> array[float]:
    return array("d", struct.pack(f"{len(values)}d", *values))  # three times faster than from the list


def _span(slot: int) -> slice:
    return slice(slot * WIDTH, (slot + 1) * WIDTH)
