"""Asks whether a device has work queued, with no sync and no profiler."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from itertools import chain, filterfalse, islice, starmap
from operator import methodcaller
from typing import Any

from ..._core.guard import Guard
from ..._core.patches import Patches, around
from .cuda import gpu
from .identity import started_jax_devices

_NEWEST_ARRAYS = 256


class CudaQueue:
    """Tells whether a GPU has work queued.

    It asks the stream that the steps run on, and the default streams of any other GPUs that the model is on.

    It is for the thread that made it. A question about a stream that is being captured would ruin the graph,
    so a capture ends all questions before it begins.
    """

    def __init__(self, index: int, resources: contextlib.ExitStack, guard: Guard) -> None:
        cuda, self._gpu = sys.modules["torch"].cuda, gpu(index)
        self._lock = threading.Lock()
        resources.enter_context(self._gpu.entered())
        patches = resources.enter_context(Patches(guard))
        unsafe = "This version of torch differs, so the GPU's idle time inside steps is not measured."
        self._may_ask = True
        if not patches.wrap(cuda.CUDAGraph, "capture_begin", around(self._stop_asking), unsafe):
            self._may_ask = False
        others = [
            other for other in range(cuda.device_count()) if other != index and cuda.memory_reserved(other)
        ]
        stream = self._gpu.last_stream or cuda.current_stream(index)
        self._queries = [each.query for each in (stream, *map(cuda.current_stream, others))]
        with self._lock, self._gpu.surviving(), cuda.stream(stream):
            self._may_ask &= not cuda.is_current_stream_capturing()

    def is_empty(self) -> bool | None:
        with self._lock:
            if not self._may_ask:
                return None
            try:
                # In as little Python as can be: the job cannot launch meanwhile, and its queue drains.
                for query in self._queries:  # noqa: SIM110
                    if not query():
                        return False
                return True
            except RuntimeError as error:
                self._may_ask = False
                self._gpu.survive(error)
                return None

    def _stop_asking(self) -> None:
        with self._lock:
            self._may_ask = False


class JaxQueue:
    """Tells whether JAX has dispatched work whose results are not ready, whoever dispatched it.

    Its iterators list the live arrays and ask them with no Python in between, so the job cannot get the GIL
    meanwhile. The list would keep them allocated, and `is_ready` crashes the process for a deleted one.
    """

    def __init__(self) -> None:
        self._live_arrays = started_jax_devices()[0].client.live_arrays  # native; the newest come first

    def readiness(self) -> Iterator[bool]:
        """Iterate over whether each array is ready.

        It raises `RuntimeError` if a dispatch has just taken an array's memory for its results.
        """
        return map(methodcaller("is_ready"), self._newest())

    def identities(self) -> Iterator[int]:
        return map(object.__hash__, self._newest())  # `id` would call audit hooks, which are Python

    def _newest(self) -> Iterator[Any]:
        listed = chain.from_iterable(starmap(self._live_arrays, [()]))
        return islice(filterfalse(methodcaller("is_deleted"), listed), _NEWEST_ARRAYS)
