"""The file through which `telemetry-callbacks profile` asks a running job for a trace."""

from __future__ import annotations

from typing import Annotated

import msgspec
from msgspec import Meta

from . import storage

DEFAULT_STEPS, MAX_STEPS = 3, 100
MAX_RANKS = 1024
_MAX_BYTES = 1 << 14
_Number = Annotated[int, Meta(ge=0, lt=2**53)]


class TraceRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A request to a running job for a trace.

    It holds only numbers, so whoever can write it can still name no code and no file.
    """

    id: Annotated[int, Meta(gt=0, lt=2**53)]
    attempt: _Number  # rank zero's token, so that a request which is left behind starts nothing later
    ranks: Annotated[list[_Number], Meta(min_length=1, max_length=MAX_RANKS)]
    steps: Annotated[int, Meta(ge=1, le=MAX_STEPS)] = DEFAULT_STEPS
    stacks: Annotated[int, Meta(ge=0, le=1)] = 0


def request_file(run_dir: str) -> str:
    return storage.join(run_dir, "trace-request.json")


def write_request(run_dir: str, request: TraceRequest) -> None:
    storage.write_whole(request_file(run_dir), msgspec.json.encode(request))


def read_request(run_dir: str) -> TraceRequest | None:
    """Read a run's request for a trace, or give None if it has no valid one.

    An outage of the folder is the journal's to report.
    """
    try:
        found = storage.entry(request_file(run_dir))
        if found is None or found.is_folder or not 0 < found.size <= _MAX_BYTES:
            return None
        return msgspec.json.decode(storage.read(request_file(run_dir), 0, found.size), type=TraceRequest)
    except (OSError, ValueError, RecursionError):
        return None
