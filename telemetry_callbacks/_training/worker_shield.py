"""Keeps a loader's workers alive through a SIGTERM that is sent to a whole process group.

They would die of it, and take the job down before it has saved. Their parent can still end them.
"""

from __future__ import annotations

import ctypes
import functools
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from .._core.patches import Patches, around

_SET_HANDLERS = "_set_worker_signal_handlers"
_UNSHIELDED = "Loader workers cannot be kept alive through a SIGTERM that reaches them too."


def shield_new_workers(patches: Patches, *, with_pools: bool) -> None:
    """Until `patches` are undone. A Keras `PyDataset` uses a pool, which looks like any other."""
    flags: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by process

    def wrapper(start: Callable[[Any], None]) -> Callable[[Any], None]:
        def start_shielded(process: Any) -> None:
            if not _makes_batches(getattr(process, "_target", None), with_pools):
                return start(process)
            flag = flags[process] = multiprocessing.RawValue(ctypes.c_bool, True)
            process._target = functools.partial(_work, flag, process._target)
            # A child inherits the mask, which covers its start-up. A fork server would keep it for good.
            method = process._start_method or multiprocessing.get_start_method()
            mask = signal.pthread_sigmask(
                signal.SIG_BLOCK, [] if method == "forkserver" else [signal.SIGTERM]
            )
            try:
                start(process)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            process._popen.terminate = functools.partial(_terminate, weakref.ref(process._popen), flag)
            return None

        return start_shielded

    def lower_all() -> None:
        for flag in flags.values():
            flag.value = False

    if os.name == "posix" and patches.wrap(BaseProcess, "start", wrapper, _UNSHIELDED):
        patches.on_undo(lower_all)


def _makes_batches(target: Any, with_pools: bool) -> bool:
    module, name = getattr(target, "__module__", None), getattr(target, "__name__", None)
    if name == "_worker_loop":
        return str(module).startswith("torch")  # also TorchData
    return with_pools and (module, name) == ("multiprocessing.pool", "worker")


def _terminate(handle: weakref.ref[Any], flag: Any) -> None:
    flag.value = False
    if (popen := handle()) is not None:
        type(popen).terminate(popen)


def _work(flag: Any, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In the worker. Torch's loop sets a handler of its own first, which ours must follow."""
    handling = sys.modules.get("torch.utils.data._utils.signal_handling")
    listening = around(after=lambda: _listen(flag))
    if target.__name__ != "_worker_loop" or not Patches().wrap(handling, _SET_HANDLERS, listening, ""):
        _listen(flag)
    return target(*args, **kwargs)


def _listen(flag: Any) -> None:
    """A thread decides. A handler would run late or never, as a worker is mostly in native code."""
    parent = os.getppid()

    def watch(reader: int) -> None:
        while numbers := os.read(reader, 16):
            if signal.SIGTERM in numbers and not (flag.value and os.getppid() == parent):
                os._exit(0)  # as torch's own handler does when the parent asks

    def forget() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)

    os.register_at_fork(after_in_child=forget)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    threading.Thread(target=watch, args=(reader,), name="telemetry-sigterm", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
