"""Reads TPU chips through libtpu's monitoring module."""

from __future__ import annotations

import importlib
import math
from contextlib import suppress
from typing import Any

from ..._core.guard import Guard
from ..._core.records import Device


class TpuProbe:
    """Samples the duty cycle and memory of the host's TPU chips.

    Make one only in a process that already uses its TPUs: libtpu takes a lock on them.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._monitoring: Any = None
        with suppress(ImportError):
            sdk = importlib.import_module("libtpu.sdk")
            self._monitoring = getattr(sdk, "tpumonitoring", None) or getattr(sdk, "monitoring", None)
        if self._monitoring is None:
            guard.note("There is no TPU duty cycle or HBM use: this libtpu has no monitoring module.")

    def sample(self) -> list[Device]:
        if self._monitoring is None:
            return []
        used, total = self._by_chip("hbm_capacity_usage"), self._by_chip("hbm_capacity_total")
        columns = {
            "utilization_percent": self._by_chip("duty_cycle_pct"),
            "tensor_core_percent": self._by_chip("tensorcore_util"),
            "memory_bytes": used,
            "memory_percent": {chip: 100 * used[chip] / total[chip] for chip in used if total.get(chip)},
        }
        return [
            Device("tpu", chip, {name: column[chip] for name, column in columns.items() if chip in column})
            for chip in sorted({chip for column in columns.values() for chip in column})
        ]

    def _by_chip(self, metric: str) -> dict[int, float]:
        values = {}
        with self._guard.outside(f"Reading the TPU's {metric}"):
            for chip, text in enumerate(self._monitoring.get_metric(metric).data()):
                with suppress(ValueError):
                    if math.isfinite(value := float(text)):
                        values[chip] = value
        return values
