"""A simulated CUDA machine under the real torch, as strict as a real one.

    with simulate(gpus=2) as cuda:
        loss = torch.ones((), device="cuda:1")
        torch.cuda._sleep(10**9)  # a cycle is a nanosecond
        assert cuda.contexts == {0, 1}

Tensors live on the CPU and are computed at once, but each remembers its GPU and when its stream would
have made it. Time is the library's clock, so it may be the scripted one. Ordinary kernels take no time.
"""

import threading
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from operator import methodcaller
from types import SimpleNamespace
from unittest import mock

import torch

from ..nvml import UUIDS, Library
from . import nccl
from .runtime import GARBAGE, Event, Graph, Runtime
from .tensors import watching_tensors

__all__ = ["GARBAGE", "UUIDS", "simulate"]


def bound(kind, runtime):
    """A class, since libraries use these names in annotations."""
    return type(kind.__name__, (kind,), {"__init__": partialmethod(kind.__init__, runtime)})


def pooled(runtime):
    return type("Stream", (), {"__new__": lambda _, *args, **kwargs: runtime.pooled_stream(*args, **kwargs)})


@contextmanager
def simulate(gpus=2):
    from telemetry_callbacks._platform.probes import cuda as access

    runtime = Runtime(gpus)
    bootstrap = threading.Thread._bootstrap_inner

    def in_new_thread(thread):
        with watching_tensors(runtime):
            bootstrap(thread)

    with ExitStack() as stack:

        def replace(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))

        for name, value in _torch_cuda(runtime).items():
            replace(torch.cuda, name, value)
        replace(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
        asked_by_adam = SimpleNamespace(is_capturing=runtime.is_capturing)
        replace(torch.accelerator, "current_stream", lambda device=None: asked_by_adam)
        replace(torch.cuda.random, "get_rng_state", lambda device="cuda": torch.get_rng_state())
        replace(torch._C, "_cuda_hasPrimaryContext", runtime.contexts.__contains__)
        replace(access, "_capture_mode_exchanger", lambda: runtime.exchange_capture_mode)
        replace(access, "_gpus", {})
        replace(threading.Thread, "_bootstrap_inner", in_new_thread)
        replace(torch, "Generator", _HostGenerator)
        replace(torch, "Stream", _AnyStream)
        runtime.nvml = Library()
        runtime.nvml.install(replace)
        nccl.install(runtime, replace)
        stack.enter_context(watching_tensors(runtime))
        yield runtime


class _AnyStream(torch.Stream):
    query = methodcaller("query")


class _HostGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


def _torch_cuda(runtime):
    """Torch's own `device` and `stream` context managers stay, and run on these."""

    def properties(device=None):
        uuid = UUIDS[runtime.index(device)].removeprefix("GPU-")
        return SimpleNamespace(name="NVIDIA A100-SXM4-40GB", uuid=uuid, major=8, minor=0)

    def memory_stats(device=None):
        held = runtime.reserved[runtime.index(device)]
        kinds = ("allocated_bytes", "reserved_bytes")
        return {f"{kind}.all.{when}": held for kind in kinds for when in ("current", "peak")}

    def nothing(*args, **kwargs):
        return None

    return {
        "_initialized": False,
        "_lazy_init": runtime.initialize,
        "_exchange_device": runtime.exchange_device,
        "_maybe_exchange_device": runtime.maybe_exchange_device,
        "_sleep": lambda cycles: runtime.current_stream().launch(cycles / 1e9),
        "is_available": lambda: True,
        "device_count": lambda: runtime.gpus,
        "current_device": runtime.current_device,
        "set_device": lambda device: runtime.set_device(runtime.index(device)),
        "current_stream": runtime.current_stream,
        "set_stream": runtime.set_stream,
        "is_current_stream_capturing": runtime.is_capturing,
        "synchronize": runtime.synchronize,
        "Stream": pooled(runtime),
        "Event": bound(Event, runtime),
        "CUDAGraph": bound(Graph, runtime),
        "graph": lambda graph, **options: graph.capture(**options),
        "get_device_properties": properties,
        "memory_stats": memory_stats,
        "memory_reserved": lambda device=None: runtime.reserved[runtime.index(device)],
        "get_sync_debug_mode": lambda: runtime.sync_debug_mode,
        "get_rng_state_all": list,
        **dict.fromkeys(("set_rng_state_all", "manual_seed_all", "manual_seed", "empty_cache"), nothing),
    }
