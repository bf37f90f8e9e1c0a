"""The collective that this rank is waiting in, from torch's private flight recorder."""

from __future__ import annotations

import sys
import threading

import msgspec
from msgspec import Struct

from ..._core.guard import Guard
from .world import torch_distributed

_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")
_PATIENCE_SECONDS = 0.5


class Collective(Struct, array_like=True, frozen=True):
    """A collective that a rank is waiting in: its process group, sequence number, name and shapes."""

    group: str  # the process group's name, which its ranks share
    number: int  # counted in that group
    name: str
    shapes: str


class _RecordedCollective(Struct):
    process_group: list[str]
    collective_seq_id: int
    profiling_name: str
    input_sizes: list[list[int]]
    retired: bool
    is_p2p: bool = False


class _Dump(Struct):
    entries: list[_RecordedCollective] = []


def pending_collective(guard: Guard) -> Collective | None:
    """Give the oldest collective that has not finished.

    NCCL's dump asks the device, so it gets a thread and a deadline.
    """
    if torch_distributed() is None:
        return None
    native = sys.modules["torch"]._C._distributed_c10d
    dumps = [getattr(native, name) for name in _DUMPS if hasattr(native, name)]
    if not dumps:
        guard.note("This torch has no flight recorder, so a hang does not name the pending collectives.")
    pending: list[_RecordedCollective] = []

    def read() -> None:
        for dump in dumps:
            with guard.outside("Reading torch's flight recorder"):
                entries = msgspec.json.decode(dump(), type=_Dump).entries
                pending.extend(entry for entry in entries if not entry.retired and not entry.is_p2p)

    reader = threading.Thread(target=read, name="telemetry-flight-recorder", daemon=True)
    reader.start()
    reader.join(_PATIENCE_SECONDS)
    if not pending:
        return None
    first = pending[0]
    shapes = ", ".join(str(size) for size in first.input_sizes[:3])
    name = first.profiling_name.partition(":")[2] or first.profiling_name
    return Collective("".join(first.process_group[:1]), first.collective_seq_id, name, shapes)
