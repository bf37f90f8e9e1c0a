"""Stands in for torch's profiler, which cannot see the simulated GPUs."""

import json
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from . import tensors
from .runtime import Stream

_ORDINARY_KERNEL_SECONDS = 2e-6


class Profile(ExitStack):
    """Notes each kernel while it is open, and exports them as kineto does. Ordinary kernels take a moment."""

    def __enter__(self):
        self._kernels, launch, write = [], Stream.launch, tensors._write

        def noted_launch(stream, seconds):
            launch(stream, seconds)
            place = {
                "pid": stream.device_index,
                "tid": 7,
                "args": {"device": stream.device_index, "stream": 7},
            }
            time = {"ts": stream.end.ns / 1e3 - seconds * 1e6, "dur": seconds * 1e6}
            self._kernels.append({"ph": "X", "cat": "kernel", "name": "simulated"} | place | time)

        def noted_write(runtime, tensor, gpu):
            runtime.current_stream(gpu).launch(_ORDINARY_KERNEL_SECONDS)
            return write(runtime, tensor, gpu)

        self.enter_context(mock.patch.object(Stream, "launch", noted_launch))
        self.enter_context(mock.patch.object(tensors, "_write", noted_write))
        return self

    def export_chrome_trace(self, path):
        Path(path).write_text(json.dumps({"traceEvents": self._kernels}))
