"""How each host's and device's memory moved, what its last reading was, and when it will run out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct, field, msgpack

from .._core import alert_names
from .._core.records import Event, System
from .._core.text import byte_size, duration
from .creep import creeps
from .trend import Trend

_MAX_PLACES = 1024
_LEAK_RATIO, _LEAST_SAMPLES, _LEAST_GROWTH = 1.1, 6, 64 << 20
_ALERT_SECONDS = 3600
_NEARLY_FULL = 0.95
_SAMPLE_SECONDS = 10


class MemoryReading(NamedTuple):
    """The memory in use on a host or device at one moment, and its limit."""

    at: int
    used: float  # by all processes
    limit: float


class Leak(NamedTuple):
    """A steady growth of memory on a host or device, and the seconds left until it runs out."""

    growth: float
    seconds: float
    host: str
    device: str  # empty for the host's own memory
    first: float
    seconds_left: float | None  # from the last reading


class _MemoryTrends(Struct, array_like=True):
    ours: Trend = field(default_factory=Trend)  # the process tree's bytes, or its tensors', by `at`
    last: MemoryReading | None = None
    before_last: MemoryReading | None = None
    first_used: MemoryReading | None = None  # since the first step
    checked: float = 0.0  # our bytes when a leak was last looked for


class _Conclusion(NamedTuple):
    leaks: list[Leak]
    fullest_host: str | None
    last_readings: bytes  # encoded, since they are seldom wanted


class Memory(Struct):
    """Follows each host's and device's memory over an attempt, to find leaks."""

    _places: dict[tuple[str, str], _MemoryTrends] = {}  # by host, and device or ""
    _has_alerted: bool = False
    _conclusion: _Conclusion | None = None  # in place of the places

    def add(self, sample: System, is_training: bool) -> Event | None:
        """Take a hardware sample, and give an alert if memory is running out, once in an attempt.

        Memory that fills before the first step is no leak.
        """
        alert = None
        for device, ours, used, percent in _readings(sample):
            key = (sample.host, device)
            if key not in self._places and len(self._places) >= _MAX_PLACES:
                continue
            place = self._places.get(key) or self._places.setdefault(key, _MemoryTrends())
            if used and percent and used > 0 < percent:
                place.before_last, place.last = (
                    place.last,
                    MemoryReading(sample.at, used, used * 100 / percent),
                )
            if ours is None or not is_training:
                continue
            place.first_used = place.first_used or place.last
            place.ours.add(sample.at, ours, sample.samples)
            if not self._has_alerted and ours >= place.checked + _LEAST_GROWTH / 4:
                place.checked = ours
                alert = self._alert(sample, _leak(key, place))
        return alert

    def conclude(self) -> None:
        """Keep only the answers, as no more samples will come."""
        if self._conclusion is None:
            readings = msgpack.encode(self._last_readings())
            self._conclusion, self._places = _Conclusion(self.leaks(), self.fullest_host(), readings), {}

    def leaks(self) -> list[Leak]:
        if self._conclusion is not None:
            return self._conclusion.leaks
        return [leak for key, place in self._places.items() if (leak := _leak(key, place))]

    def last_readings(self, host: str) -> dict[str, MemoryReading]:
        """Give a host's last memory readings by device, with "" for the host itself."""
        return self._last_readings().get(host, {})

    def fullest_host(self) -> str | None:
        """Give a host whose memory was all but full at its last reading, or about to be by the next."""
        if self._conclusion is not None:
            return self._conclusion.fullest_host
        shares = {}
        for (host, device), place in self._places.items():
            if not device and (last := place.last):
                before = place.before_last or last
                seconds = (last.at - before.at) / 1e6
                rise = (last.used - before.used) * min(1, _SAMPLE_SECONDS / seconds) if seconds > 0 else 0
                shares[host] = (last.used + max(0, rise)) / last.limit
        fullest = max(shares, key=shares.__getitem__, default=None)
        return fullest if fullest is not None and shares[fullest] >= _NEARLY_FULL else None

    def _last_readings(self) -> dict[str, dict[str, MemoryReading]]:
        by_host: dict[str, dict[str, MemoryReading]] = {}
        if self._conclusion is not None:
            by_host = msgpack.decode(self._conclusion.last_readings, type=dict[str, dict[str, MemoryReading]])
        for (host, device), place in self._places.items():
            if place.last:
                by_host.setdefault(host, {})[device] = place.last
        return by_host

    def _alert(self, sample: System, leak: Leak | None) -> Event | None:
        if leak is None or leak.seconds_left is None or leak.seconds_left > _ALERT_SECONDS:
            return None
        self._has_alerted = True
        what = f"{leak.device} of {leak.host}" if leak.device else leak.host
        message = (
            f"Memory on {what} has grown by {byte_size(leak.growth)} in {duration(leak.seconds)}. At that "
            f"pace it runs out in about {duration(leak.seconds_left)}."
        )
        return Event(sample.at, sample.step, alert_names.MEMORY_RUNNING_OUT, message, sample.rank)


def _readings(sample: System) -> Iterator[tuple[str, float | None, float | None, float | None]]:
    """For the host and each device: our bytes, and everyone's as bytes and as percent."""
    get = sample.values.get
    yield "", get("system/process_memory_bytes"), get("system/memory_bytes"), get("system/memory_percent")
    for device in sample.devices:
        get = device.values.get
        label = f"{device.kind.upper()} {device.index}"
        yield label, get("allocated_bytes"), get("memory_bytes"), get("memory_percent")


def _leak(key: tuple[str, str], place: _MemoryTrends) -> Leak | None:
    points = place.ours.points()
    if len(points) < _LEAST_SAMPLES:
        return None
    points = points[len(points) // 4 :]  # caches and allocators fill first
    growth, seconds = points[-1].value - points[0].value, (points[-1].position - points[0].position) / 1e6
    if growth < _LEAST_GROWTH or seconds <= 0 or not creeps([point.value for point in points], _LEAK_RATIO):
        return None
    left = None
    if (last := place.last) and (first := place.first_used):
        # The host's other ranks leak alike, and only the first is sampled.
        everyones = (last.used - first.used) / (last.at - first.at) * 1e6 if last.at > first.at else 0
        left = max(0.0, last.limit - last.used) / max(growth / seconds, everyones)
    return Leak(growth, seconds, *key, points[0].value, left)
