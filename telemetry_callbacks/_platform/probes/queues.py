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
_QUESTION_SECONDS = 1.0  # the most that a capture waits for a question to end


class CudaQueue:
    """Tells whether a GPU has work queued.

    It asks the stream that the steps run on, and the default streams of any other GPUs that the model is on.

    It is for the thread that made it. A question about a stream that is being captured would ruin the graph,
    so a capture ends all questions before it begins.
    """

    def __init__(self, index: int, resources: contextlib.ExitStack, guard: Guard) -> None:
        torch, device = sys.modules["torch"], gpu(index)
        cuda = torch.cuda
        self.asking = threading.Lock()  # to be held around each question
        self._query = torch.Stream.query  # native, unlike that of `torch.cuda.Stream`
        self._streams: list[Any] = []
        resources.enter_context(device.entered())
        patches = resources.enter_context(Patches(guard))
        others = [
            other for other in range(cuda.device_count()) if other != index and cuda.memory_reserved(other)
        ]
        stream = device.last_stream or cuda.current_stream(index)
        unsafe = "This version of torch differs, so the GPU's idle time inside steps is not measured."
        with self.asking, device.surviving(), cuda.stream(stream):
            is_guarded = patches.wrap(cuda.CUDAGraph, "capture_begin", around(self._stop_asking), unsafe)
            if is_guarded and not cuda.is_current_stream_capturing():
                self._streams += [stream, *map(cuda.current_stream, others)]

    @property
    def may_ask(self) -> bool:
        return bool(self._streams)

    def emptiness(self) -> Iterator[bool]:
        """Iterate over whether each stream is empty, with no Python in between.

        It raises `RuntimeError` after an error of the device.
        """
        return map(self._query, self._streams)

    def _stop_asking(self) -> None:
        is_ours = self.asking.acquire(timeout=_QUESTION_SECONDS)
        self._streams.clear()
        if is_ours:
            self.asking.release()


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
