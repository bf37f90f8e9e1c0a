"""Merges other hosts' hardware samples, so that rank zero's journal does not grow with the cluster. Pure.

Each host's own journal keeps every sample.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ..._core.records import Device, End, JournalRecord, System

_MOST_MERGED = 90
_RAMP = 8  # a record stands for at most this fraction of the host's samples so far, so a short run has trends
_SILENT_ROUNDS = 3
_MEMORY_ALARM, _MEMORY_RISE = 90.0, 1.0  # percent
_CUMULATIVE = frozenset({"energy_joules", "peak_allocated_bytes"})
_DIGITS = 5


class ReadingSums(NamedTuple):
    """The extremes, total and count of one hardware reading in a sample."""

    least: float
    most: float
    total: float
    samples: int


def readings(sample: System) -> dict[str, ReadingSums]:
    """The finite readings by metric key. A device's keys go without its index."""
    columns = {key: [value] for key, value in sample.values.items()}
    for device in sample.devices:
        for name, value in device.values.items():
            columns.setdefault(f"system/{device.kind}/{name}", []).append(value)
    found, count = {}, sample.samples
    for key, column in columns.items():
        if not math.isfinite(sum(column)):
            column = list(filter(math.isfinite, column))
        if column:
            least, most = sample.ranges.get(key) or (min(column), max(column))
            found[key] = ReadingSums(least, most, sum(column) * count, len(column) * count)
    return found


@dataclass
class _Host:
    seen: int = 0
    heard_in: int = 0  # the round of its latest sample
    fullest: float = _MEMORY_ALARM - _MEMORY_RISE
    waiting: list[System] = field(default_factory=list)


class HostSamples:
    """Merges hosts' hardware samples to about one record for two rounds, however many hosts there are.

    A sample stays whole if it may be a host's last: when its memory is nearly full and rising, when it falls
    silent, and when the attempt ends.
    """

    def __init__(self) -> None:
        self._hosts: dict[str, _Host] = {}
        self._round, self._is_over = 0, False

    def thinned(self, records: Sequence[JournalRecord]) -> list[JournalRecord]:
        """Rank zero's records, as its journal is to hold them."""
        kept: list[JournalRecord] = []
        for record in records:
            if isinstance(record, End):
                kept += self.finish()
            if not isinstance(record, System):
                kept.append(record)
            elif record.rank:
                kept += self.add(record)
            elif self._hosts:  # the roster has the devices' UUIDs
                kept += [
                    *self.next_round(),
                    replace(record, devices=[replace(d, uuid="") for d in record.devices]),
                ]
            else:
                kept.append(record)
        return kept

    def add(self, sample: System) -> list[System]:
        """Take another host's sample, and give what is now due for the journal."""
        host = self._hosts.setdefault(sample.host, _Host())
        host.seen, host.heard_in = host.seen + 1, self._round
        host.waiting.append(sample)
        percents = [device.values.get("memory_percent", 0.0) for device in sample.devices]
        fullest = max([sample.values.get("system/memory_percent", 0.0), *percents])
        if fullest >= host.fullest + _MEMORY_RISE:
            host.fullest = fullest
            return _release(host)
        count = min(2 * len(self._hosts) - 1, host.seen // _RAMP, _MOST_MERGED)
        if count <= 1 or self._is_over:
            return _release(host)
        if len(host.waiting) <= count:
            return []
        samples, host.waiting = host.waiting[:-1], host.waiting[-1:]
        return [_merged(samples)]

    def next_round(self) -> list[System]:
        """Begin a round, as rank zero's host has been sampled, and give the samples of hosts that fell
        silent.
        """
        self._round += 1
        silent = [host for host in self._hosts.values() if self._round - host.heard_in > _SILENT_ROUNDS]
        return [sample for host in silent for sample in _release(host)]

    def finish(self) -> list[System]:
        self._is_over = True
        return [sample for host in self._hosts.values() for sample in _release(host)]


def _release(host: _Host) -> list[System]:
    samples, host.waiting = host.waiting, []
    return [_merged(samples[:-1]), samples[-1]] if len(samples) > 1 else samples


def _merged(samples: Sequence[System]) -> System:
    last = samples[-1]
    if len(samples) == 1:
        return last
    by_device: dict[tuple[str, int], list[Mapping[str, float]]] = {}
    for sample in samples:
        for device in sample.devices:
            by_device.setdefault((device.kind, device.index), []).append(device.values)
    columns = _columns([sample.values for sample in samples])
    merged = replace(last, values=_means(columns), samples=len(samples), devices=[], ranges={})
    merged.at = sum(sample.at for sample in samples) // len(samples)
    for (kind, index), values in by_device.items():
        own = _columns(values)
        merged.devices.append(Device(kind, index, _means(own)))
        for name in own.keys() - _CUMULATIVE:
            columns.setdefault(f"system/{kind}/{name}", []).extend(own[name])
    merged.ranges = {key: (min(column), max(column)) for key, column in sorted(columns.items())}
    return merged


def _columns(rows: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    names = {name: None for row in rows for name in row}
    columns = {
        name: [row[name] for row in rows if name in row and math.isfinite(row[name])] for name in names
    }
    return {name: column for name, column in columns.items() if column}


def _means(columns: Mapping[str, list[float]]) -> dict[str, float]:
    return {
        name: column[-1] if name in _CUMULATIVE else float(f"{sum(column) / len(column):.{_DIGITS}g}")
        for name, column in columns.items()
    }
