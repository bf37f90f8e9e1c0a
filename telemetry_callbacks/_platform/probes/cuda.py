"""Marks and reads CUDA devices. It is the one place where this library's threads touch one.

Three rules of CUDA make that delicate. A new thread's current device is 0, and a call there creates a
context of several hundred megabytes. A query or a copy on any thread ruins a graph that another thread
is capturing, unless the caller's capture mode is relaxed. And streams do not wait for each other, so a
value may be read only after a marker that follows it has been reached.

After a device-side error every call raises. That error is the trainer's to report, so here a marker
falls back to the host's time, and a value is absent.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ..._core import clock
from ..._core.clock import Marker
from ..._core.errors import is_device_error

# The device's clock drifts from the host's, and CUDA gives intervals as float32 milliseconds.
_ANCHOR_LIFE_NS = 2_000_000_000
_ANCHOR_TOLERANCE_NS = 200_000
_ANCHOR_QUERIES = 200
_POOLED_EVENTS = 4096
_CAPTURE_MODE_RELAXED = 2

_gpus: dict[int, Gpu] = {}


def gpu(index: int) -> Gpu:
    """The device with that CUDA ordinal. The process must have a context on it already."""
    return _gpus.get(index) or _gpus.setdefault(index, Gpu(index))


def started_cuda() -> Any:
    """`torch.cuda` if it is initialised, else None."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None


def working_index() -> int | None:
    """The device that the calling thread trains on, or None while it uses none.

    That is the current device, unless the program names `cuda:k` without ever calling `set_device`.
    """
    torch = sys.modules["torch"]
    cuda, current = torch.cuda, torch.cuda.current_device()
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    if has_context is None:
        return int(current)
    started = [index for index in range(cuda.device_count()) if has_context(index)]
    if len(started) < 2:
        return started[0] if started else None
    if current in started and cuda.memory_reserved(current):
        return int(current)
    return max(started, key=lambda index: (cuda.memory_reserved(index), index == current))


def is_capturing() -> bool:
    """Whether this thread's work is going into a CUDA graph, where it does not run."""
    cuda = started_cuda()
    return cuda is not None and bool(cuda.is_current_stream_capturing())


def error_count() -> int:
    """How many of this process's calls through `Gpu` have met an error of the device."""
    return sum(device.errors for device in list(_gpus.values()))


class _Visit(threading.local):
    """The devices that a thread has entered within `locating_many`, and what leaves them again."""

    resources: ExitStack | None = None
    devices: tuple[Gpu, ...] = ()


_visit = _Visit()


@contextmanager
def locating_many() -> Iterator[None]:
    """Enter each device once for all the markers that this thread reads. Entering costs more than a read."""
    try:
        with ExitStack() as _visit.resources:
            yield
    finally:
        _visit.resources, _visit.devices = None, ()


class Gpu:
    """Marks, waits for and reads from one CUDA device.

    `mark` and `synchronize` are for a thread that queues work. Any thread may use the rest.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.errors = 0
        self.last_stream: Any = None  # that of the latest mark
        self.spare_events: list[Any] = []
        self._torch = sys.modules["torch"]
        self._cuda, self._now_ns = self._torch.cuda, clock.current.now_ns
        self._anchor: _Anchor | None = None
        # Never freed: after an error of the device, torch warns of each event that is destroyed at exit, and
        # thousands of such lines would bury the job's traceback.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def mark(self) -> Marker | None:
        """Mark the end of the work on the current stream.

        Give None in a graph capture, where no work runs.
        """
        cuda = self._cuda
        try:
            if cuda.is_current_stream_capturing():
                return None
            anchor = self._anchor
            if anchor is None or self._now_ns() - anchor.recorded_ns > _ANCHOR_LIFE_NS:
                anchor = self._anchor = self._next_anchor(anchor)
            try:
                event = self.spare_events.pop()
            except IndexError:
                event = cuda.Event(enable_timing=True)
            recorded_ns = self._now_ns()
            stream = self.last_stream = cuda.current_stream(self.index)
            event.record(stream)
        except RuntimeError as error:
            self.survive(error)
            return None
        return _EventMarker(self, event, anchor, recorded_ns)

    def synchronize(self) -> None:
        with self.surviving():
            if not self._cuda.is_current_stream_capturing():
                self._cuda.synchronize(self.index)

    def read(self, tensors: Sequence[Any]) -> list[float]:
        """Copy one-element tensors of one dtype, which the device has finished writing, to the host.

        This waits only for a stream of our own, but that can be held up by a hung one. The list is
        empty where the device cannot be read.
        """
        torch = self._torch
        # Someone who is hunting for syncs would be shown this one, though it holds up no training.
        if not self._cuda.get_sync_debug_mode():
            with self.surviving(), self.entered(), self._cuda.stream(self._stream), torch.no_grad():
                # Each operator lets go of the GIL, which the job pays for, so most values get none.
                scalars = [tensor.reshape(()) if tensor.ndim else tensor for tensor in tensors]
                numbers: list[float] = torch.stack(scalars).tolist()
                return numbers
        return []

    def read_array(self, tensor: Any) -> Any:
        """Copy one finished tensor of any shape to a NumPy array, as `read` does, or give None."""
        if not self._cuda.get_sync_debug_mode():
            with self.surviving(), self.entered(), self._cuda.stream(self._stream):
                return tensor.cpu().numpy()
        return None

    def locate(self, event: Any, anchor: _Anchor) -> int | None:
        """When the device reached `event`, or None if it has not yet. After an error, 0."""
        if _visit.resources is None:
            with locating_many():
                return self.locate(event, anchor)
        try:
            if self not in _visit.devices:
                _visit.resources.enter_context(self.surviving())
                _visit.resources.enter_context(self.entered())
                _visit.devices += (self,)
            anchor_ns = anchor.ns() if event.query() else None
            if anchor_ns is None:
                return None
            return min(anchor_ns + _between(anchor.event, event), self._now_ns())
        except RuntimeError as error:
            self.survive(error)
            return 0

    def wait_for(self, *events: Any) -> None:
        with self.surviving(), self.entered():
            for event in events:
                event.synchronize()

    @functools.cached_property
    def _stream(self) -> Any:
        # Torch hands streams out from a shared pool, whose high-priority half is the less used.
        return self._cuda.Stream(device=self.index, priority=-1)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the calling thread's device, and keep its calls from ruining another's capture."""
        exchange_mode = _capture_mode_exchanger()
        with self._cuda.device(self.index):
            mode = exchange_mode(_CAPTURE_MODE_RELAXED)
            try:
                yield
            finally:
                exchange_mode(mode)

    @contextmanager
    def surviving(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.survive(error)

    def survive(self, error: RuntimeError) -> None:
        """Count an error of the device, and raise any other."""
        if not is_device_error(error):
            raise error
        self.errors += 1

    def _next_anchor(self, previous: _Anchor | None) -> _Anchor:
        with self.entered():
            if previous is not None and previous.ns() is None:
                return previous
            event, stream = self._cuda.Event(enable_timing=True), self._stream
            if previous is None:
                event.record(stream)  # the first record on a stream is too slow to be timed
            before = self._now_ns()
            event.record(stream)
            for _ in range(_ANCHOR_QUERIES):
                reached, after = event.query(), self._now_ns()
                if after - before > _ANCHOR_TOLERANCE_NS:
                    break
                if reached:
                    return _Anchor(event, (before + after) // 2, None)
        # Our stream was held up, as when streams share one hardware queue.
        return _Anchor(event, before, previous)


class _Anchor:
    """An event whose place on the host's clock is known, or follows from the anchor before it."""

    def __init__(self, event: Any, ns: int, previous: _Anchor | None) -> None:
        self.event, self.recorded_ns, self._ns, self._previous = event, ns, ns, previous

    def ns(self) -> int | None:
        if not self.event.query():
            return None
        previous = self._previous
        if previous is not None:
            self._ns = max(self.recorded_ns, previous._ns + _between(previous.event, self.event))
            self._previous = None
        return self._ns


class _EventMarker:
    __slots__ = ("_anchor", "_event", "_gpu", "_reached_ns", "_recorded_ns")

    def __init__(self, device: Gpu, event: Any, anchor: _Anchor, recorded_ns: int) -> None:
        self._gpu, self._event, self._anchor, self._recorded_ns = device, event, anchor, recorded_ns
        self._reached_ns: int | None = None

    def reached_ns(self) -> int | None:
        if self._reached_ns is None:
            ns = self._gpu.locate(self._event, self._anchor)
            if ns is not None:
                self._reached_ns = max(ns, self._recorded_ns)
        return self._reached_ns

    def wait(self) -> None:
        if self._reached_ns is None:
            self._gpu.wait_for(self._event, self._anchor.event)

    def __del__(self) -> None:
        # Only now is it certain that no thread is still reading the event.
        if len(self._gpu.spare_events) < _POOLED_EVENTS or self._gpu.errors:
            self._gpu.spare_events.append(self._event)


def _between(earlier: Any, later: Any) -> int:
    return int(earlier.elapsed_time(later) * 1e6)


@functools.cache
def _capture_mode_exchanger() -> Callable[[int], int]:
    """Give a function that sets the calling thread's stream-capture mode and returns the old one.

    Torch has no binding for it.
    """
    library, name = "libcuda.so.1", "cuThreadExchangeStreamCaptureMode"
    if (torch := sys.modules["torch"]).version.hip:
        # Through torch's own library, so that no second copy of HIP is loaded.
        library, name = torch._C.__file__, "hipThreadExchangeStreamCaptureMode"
    elif sys.platform == "win32":
        library = "nvcuda.dll"
    try:
        # Unlike CDLL, this keeps the GIL, which a call this short would lose for milliseconds.
        exchange = getattr(ctypes.PyDLL(library), name)
    except (OSError, AttributeError):
        return lambda mode: mode

    def exchange_mode(mode: int) -> int:
        value = ctypes.c_int(mode)
        exchange(ctypes.byref(value))
        return value.value

    return exchange_mode
