"""CPU, memory, disk and network of the container, or of the host where nothing limits it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from typing import Any

import psutil

from ..._core import clock
from ..._core.guard import Guard
from .cgroup import Cgroup

# The kernel counts CPU time in ticks of 10 ms, so a rate over less than this is mostly rounding.
_SHORTEST_INTERVAL_NS = 100_000_000
# CPU seconds a sample for the process tree: 0.2% of one core at the default interval.
_TREE_BUDGET = 0.02
# These carry nothing off the host, or repeat what another device has counted.
_STACKED_DISK = re.compile(r"loop|z?ram|dm-|md\d|bcache|zd\d|nvme\d+c\d")
_STACKED_INTERFACE = re.compile(
    r"lo\d*$|Loopback|docker|veth|br[-\d]|virbr|cni|flannel|cali|cilium|lxc|ifb|bond|team|u?tun|vxlan|.*\.\d+$"
)

_Counters = Mapping[Any, tuple[float, float]]


class _Growth:
    """How much pairs of counters grew, leaving out those that are new or were reset."""

    def __init__(self) -> None:
        self._last: _Counters = {}
        self._last_ns = 0

    def update(self, counters: _Counters) -> tuple[float, float, float] | None:
        """Take new readings, and give the growth of each half of the pairs and the seconds that it took."""
        now = clock.current.now_ns()
        if self._last and now - self._last_ns < _SHORTEST_INTERVAL_NS:
            return None
        steps = [
            (first - self._last[name][0], second - self._last[name][1])
            for name, (first, second) in counters.items()
            if name in self._last
        ]
        steps = [step for step in steps if min(step) >= 0]
        seconds = (now - self._last_ns) / 1e9
        self._last, self._last_ns = counters, now
        return (sum(step[0] for step in steps), sum(step[1] for step in steps), seconds) if steps else None


class HostProbe:
    """Samples the CPU, memory, disk and network of the container or host.

    Rates need two readings, so the first sample has none.
    """

    def __init__(self, guard: Guard, cgroup: Cgroup | None = None) -> None:
        self._guard = guard
        self._cgroup = cgroup or Cgroup()
        self._cpu, self._disks, self._interfaces = _Growth(), _Growth(), _Growth()
        self._tree_debt = 0.0

    def sample(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for what, read in [
            ("CPU use", self._cpu_use),
            ("memory use", self._memory),
            ("the process tree's memory", self._tree_memory),
            ("disk counters", self._disk),
            ("network counters", self._network),
        ]:
            with self._guard.outside(f"Reading {what}"):
                values.update(read())
        return values

    def _cpu_use(self) -> dict[str, float]:
        allowed, quota = self._cgroup.cores(), self._cgroup.cpu()
        if quota is not None and quota[1] < (len(allowed) if allowed else os.cpu_count() or 1):
            used, cores = quota
            growth = None if used is None else self._cpu.update({"group": (used, 0)})
            share = None if growth is None else growth[0] / growth[2] / cores
        else:
            times = enumerate(psutil.cpu_times(percpu=True))
            growth = self._cpu.update({n: _busy_and_idle(t) for n, t in times if not allowed or n in allowed})
            share = growth[0] / (growth[0] + growth[1]) if growth and growth[0] + growth[1] else None
        return {} if share is None else {"system/cpu_percent": min(100.0, 100 * share)}

    def _memory(self) -> dict[str, float]:
        host = psutil.virtual_memory()
        used, limit = self._cgroup.memory(host.total) or (host.total - host.available, host.total)
        if used is None:
            return {}
        return {"system/memory_bytes": float(used), "system/memory_percent": 100 * used / limit}

    def _tree_memory(self) -> dict[str, float]:
        # The kernel walks every page to split shared ones fairly, so a large tree skips some samples.
        self._tree_debt = max(0.0, self._tree_debt - _TREE_BUDGET)
        if self._tree_debt:
            return {}
        began = time.thread_time()
        try:
            return {"system/process_memory_bytes": float(_tree_bytes())}
        except psutil.AccessDenied:
            self._guard.note("The process tree's memory is left out while a child process cannot be read.")
            return {}
        finally:
            self._tree_debt = time.thread_time() - began

    def _disk(self) -> dict[str, float]:
        whole = os.listdir("/sys/block") if os.path.isdir("/sys/block") else None  # no partitions there
        counters = {
            name: (disk.read_bytes, disk.write_bytes)
            for name, disk in psutil.disk_io_counters(perdisk=True, nowrap=False).items()
            if not _STACKED_DISK.match(name) and (whole is None or name in whole)
        }
        return _rates(self._disks.update(counters), "disk_read", "disk_write")

    def _network(self) -> dict[str, float]:
        counters = {
            name: (interface.bytes_recv, interface.bytes_sent)
            for name, interface in psutil.net_io_counters(pernic=True, nowrap=False).items()
            if not _STACKED_INTERFACE.match(name)
        }
        return _rates(self._interfaces.update(counters), "network_received", "network_sent")


def _rates(growth: tuple[float, float, float] | None, first: str, second: str) -> dict[str, float]:
    if growth is None:
        return {}
    return {
        f"system/{first}_bytes_per_sec": growth[0] / growth[2],
        f"system/{second}_bytes_per_sec": growth[1] / growth[2],
    }


def _busy_and_idle(times: Any) -> tuple[float, float]:
    busy = sum(getattr(times, name, 0.0) for name in ("user", "nice", "system", "irq", "softirq", "steal"))
    return busy, times.idle + getattr(times, "iowait", 0.0)


def _tree_bytes() -> int:
    root = psutil.Process()
    total = 0
    for process in [root, *root.children(recursive=True)]:
        try:
            memory = process.memory_full_info()
        except psutil.NoSuchProcess:
            continue
        # Only Linux has proportional sizes. Elsewhere the root stands for the pages that are shared.
        total += getattr(memory, "pss", memory.rss if process is root else memory.uss)
    return total
