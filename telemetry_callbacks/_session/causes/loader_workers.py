"""Takes a burst into the processes that make batches, however and whenever they were started.

A worker unpickles each index that it is sent. During a burst the index travels inside a `_Carrier`, which
starts a sampler there as it is unpickled, and turns into the very same index. So nothing is installed in a
healthy job's workers, and no seed, order or `worker_init_fn` is touched. Samples come back through a file.
On Linux it has no name, so that no kill can leave it behind, and workers reach it through /proc.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from msgspec import DecodeError, json

from ..._core.guard import Guard
from ..._core.patches import Patches
from ..recording.owners import CodeLocation
from .frames import LazyAction, StackReading, run_at_once
from .sampler import Alarm, looks
from .stacks import Owner, Stacks, owner_of

_REPORT_SECONDS = 0.1  # a worker is ended without notice when its epoch is
_SAMPLING = "Sampling in a loader's worker"
_decode = json.Decoder(list[tuple[CodeLocation, int]]).decode
_followed: dict[int, bytes] = {}  # in a worker: by process id, the latest order's token


class _Order(NamedTuple):
    path: str
    token: bytes  # the file's first bytes, since its path may come to mean another file
    interval: float
    until: float  # Unix time


class _Carrier:
    def __init__(self, index: Any, order: _Order) -> None:
        self._arguments = index, order

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


class LoaderWorkers:
    """Starts a burst in the loader's workers, and reads their samples.

    It lives in the training process, on the burst's thread.
    """

    def __init__(
        self, interval: float, seconds: float, is_training: Callable[[], bool], guard: Guard
    ) -> None:
        self._patches, self._is_training = Patches(guard), is_training
        self._file: Any = None
        self._rest = b""
        with guard.outside("Preparing to look inside the loader's workers"):
            self._file, path = _file_for_samples()
            self._order = _Order(path, os.urandom(16), interval, time.time() + seconds)
            self._file.write(self._order.token)
            unseen = "This version of torch differs, so lines inside loader workers are not found."
            if (torch := sys.modules.get("torch.utils.data.dataloader")) is not None:
                iterator = getattr(torch, "_MultiProcessingDataLoaderIter", None)
                self._patches.wrap(iterator, "_next_index", self._in_torch, unseen)
            if "keras" in sys.modules and (pools := sys.modules.get("multiprocessing.pool")) is not None:
                self._patches.wrap(pools.Pool, "apply_async", self._in_keras, unseen)

    def take(self) -> list[tuple[CodeLocation, int]]:
        """Lines, with the nanoseconds that workers have spent on each since the last call."""
        if self._file is None:
            return []
        *lines, self._rest = (self._rest + self._file.read()).split(b"\n")
        found: list[tuple[CodeLocation, int]] = []
        for line in lines:
            with contextlib.suppress(DecodeError):
                found += _decode(line)
        return found

    def close(self) -> None:
        """Undo the patches and close the samples' file. The workers stop once they find it gone."""
        self._patches.undo()
        if self._file is not None:
            self._file.close()

    def _in_torch(self, next_index: Callable[[Any], Any]) -> Callable[..., Any]:
        def next_carried_index(iterator: Any) -> Any:
            index, caller = next_index(iterator), sys._getframe(1)
            while caller.f_back is not None and owner_of(caller.f_code.co_filename) == Owner.US:
                caller = caller.f_back  # past the patch's own frames, and those of an overlapping fit's
            # Only torch's own caller is known to do nothing with an index but send it.
            is_sent = caller.f_code.co_name == "_try_put_index" and (
                caller.f_globals.get("__name__") == "torch.utils.data.dataloader"
            )
            return _Carrier(index, self._order) if is_sent and self._is_training() else index

        return next_carried_index

    def _in_keras(self, apply_async: Callable[..., Any]) -> Callable[..., Any]:
        def apply_carried(pool: Any, *args: Any, **kwargs: Any) -> Any:
            # A pool of threads is a subclass, and pickles nothing.
            if (
                type(pool) is sys.modules["multiprocessing.pool"].Pool
                and len(args) == 2
                and type(args[1]) is tuple
                and str(getattr(args[0], "__module__", "")).endswith(".py_dataset_adapter")
                and self._is_training()
            ):
                args = args[0], _Carrier(args[1], self._order)
            return apply_async(pool, *args, **kwargs)

        return apply_carried


def _file_for_samples() -> tuple[IO[bytes], str]:
    """An open file that is gone once it is closed, and the path by which another process opens it."""
    if os.path.isdir(descriptors := f"/proc/{os.getpid()}/fd"):
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        return file, f"{descriptors}/{file.fileno()}"
    named = tempfile.NamedTemporaryFile(buffering=0, prefix="telemetry-burst-")  # noqa: SIM115
    return named, named.name


# The rest runs in a worker, which must survive any fault of ours.


def _arrive(index: Any, order: _Order) -> Any:
    with Guard().outside(_SAMPLING):
        if _followed.get(os.getpid()) != order.token:
            _followed[os.getpid()] = order.token
            arguments = order, threading.get_ident(), threading.get_native_id()
            threading.Thread(target=_sample, args=arguments, name="telemetry-burst", daemon=True).start()
    return index


def _sample(order: _Order, thread: int, native_id: int) -> None:
    stacks, found, due = Stacks(), Counter[CodeLocation](), 0.0

    def see(sleep: LazyAction, due_ns: int) -> CodeLocation | None:
        reading = StackReading([thread])
        run_at_once(sleep, reading.action)
        return stacks.of_producer(reading.stacks[thread])

    moments = looks(see, native_id, lambda: order.interval if time.time() < order.until else None, Alarm())
    # The file is gone once the burst is over.
    with Guard().outside(_SAMPLING), contextlib.suppress(OSError), contextlib.closing(moments):
        for line, _, parts, _ in moments:
            if line is not None:
                for owner, ns in parts:
                    found[owner or line] += ns
            if time.monotonic() >= due:
                due = time.monotonic() + _REPORT_SECONDS
                if not _send(order, json.encode(list(found.items())) + b"\n"):
                    return
                found.clear()


def _send(order: _Order, line: bytes) -> bool:
    """Appends to the order's file. False if the burst is over, and its descriptor now serves the job."""
    if not stat.S_ISREG(os.stat(order.path).st_mode):
        return False
    with open(order.path, "rb", buffering=0) as file:
        if file.read(len(order.token)) != order.token:
            return False
        # Through the file that was just checked, where there is a way to it.
        checked = f"/proc/self/fd/{file.fileno()}" if order.path.startswith("/proc/") else order.path
        handle = os.open(checked, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(handle, line)
        finally:
            os.close(handle)
    return True
