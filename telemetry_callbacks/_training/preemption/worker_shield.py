"""Keeps a loader's workers alive through a SIGTERM that is sent to a whole process group.

They would die of it, and take the job down before it has saved. Their parent can still end them.
This is the parent's side, and `shielded_worker.py` is the worker's.
"""

from __future__ import annotations

import functools
import gc
import multiprocessing
import os
import signal
import sys
import weakref
from collections.abc import Callable
from multiprocessing.heap import BufferWrapper
from multiprocessing.process import BaseProcess
from typing import Any

from ..._core.patches import Patches
from . import shielded_worker

_UNSHIELDED = "Loader workers cannot be kept alive through a SIGTERM that reaches them too."
_LOADER_ITERATORS = (
    ("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter"),
    ("torchdata.stateful_dataloader.stateful_dataloader", "_StatefulMultiProcessingDataLoaderIter"),
)
_FORK_SERVER_IS_GONE = 255  # the exit code that multiprocessing then gives to all of its children

# By process, one shared byte: while it is set, the worker ignores SIGTERM. Workers may outlive a fit.
_flags: weakref.WeakKeyDictionary[BaseProcess, BufferWrapper] = weakref.WeakKeyDictionary()
_open_fits: weakref.WeakSet[Patches] = weakref.WeakSet()


def shield_workers(patches: Patches, has_notice: Callable[[], bool], *, with_pools: bool) -> None:
    """Shield the loader workers that exist, and those that start until `patches` are undone.

    A Keras `PyDataset` uses a pool, which looks like any other, so `with_pools` shields them all.
    """

    def wrapper(start: Callable[[Any], None]) -> Callable[[Any], None]:
        def start_process(process: Any) -> None:
            if _makes_batches(getattr(process, "_target", None), with_pools):
                _start_shielded(process, start)
            else:
                start(process)

        return start_process

    def lower_shields() -> None:
        _open_fits.discard(patches)
        # A worker that is slow to look at the notice's signal would take it for an order to end.
        if not has_notice() and not _open_fits:
            _set_all(False)

    if os.name != "posix" or not patches.wrap(BaseProcess, "start", wrapper, _UNSHIELDED):
        return
    from multiprocessing import forkserver

    patches.wrap(forkserver, "connect_to_new_process", _choosing_a_fork_server, _UNSHIELDED)
    patches.on_undo(lower_shields)
    _open_fits.add(patches)
    _set_all(True)
    _shield_early_workers()


def _makes_batches(target: Any, with_pools: bool) -> bool:
    module, name = getattr(target, "__module__", None), getattr(target, "__name__", None)
    if name == "_worker_loop":
        return str(module).startswith("torch")  # also TorchData
    return with_pools and (module, name) == ("multiprocessing.pool", "worker")


def _start_shielded(process: Any, start: Callable[[Any], None]) -> None:
    flag = _new_flag(process)
    process._target = functools.partial(shielded_worker.work, flag, process._target)
    # A child inherits the mask, which covers its start-up.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        start(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _let_parent_terminate(process, flag)


def _choosing_a_fork_server(connect: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Send the starts that block SIGTERM to a fork server of their own, which inherits that mask.

    The usual server would die of the signal, or else hand the mask to children that never lift it.
    """

    def connect_to_new_process(descriptors: Any) -> Any:
        if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
            return connect(descriptors)
        return _shielded_fork_server(os.getpid()).connect_to_new_process(descriptors)

    return connect_to_new_process


@functools.cache
def _shielded_fork_server(pid: int) -> Any:
    """Give this process's fork server for shielded workers.

    Like the usual one, it ends when its owner and its children have.
    """
    from multiprocessing import forkserver

    server = forkserver.ForkServer()
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return server


def _shield_early_workers() -> None:
    """Reach the workers that started before the fit, through the queues that bring them their indices.

    Starting them afresh would change their random numbers, and so the weights.
    """
    early = {process for process in multiprocessing.active_children() if process not in _flags}
    kinds = [getattr(sys.modules.get(module), name, None) for module, name in _LOADER_ITERATORS]
    if not early or not any(kinds):
        return
    for iterator in gc.get_referrers(*filter(None, kinds)):
        if type(iterator) not in kinds or getattr(iterator, "_shutdown", True):
            continue
        for process, indices in zip(iterator._workers, iterator._index_queues, strict=False):
            if process in early:
                flag = _new_flag(process)
                _let_parent_terminate(process, flag)
                if process._popen.method == "forkserver":
                    process._popen.poll = functools.partial(_poll_orphan, weakref.ref(process._popen))
                indices.put(shielded_worker.ShieldOrder(flag))


def _new_flag(process: BaseProcess) -> BufferWrapper:
    flag = _flags[process] = BufferWrapper(1)
    flag.create_memoryview()[0] = True
    return flag


def _set_all(is_shielded: bool) -> None:
    for process in multiprocessing.active_children():
        if (flag := _flags.get(process)) is not None:
            flag.create_memoryview()[0] = is_shielded


def _let_parent_terminate(process: Any, flag: BufferWrapper) -> None:
    process._popen.terminate = functools.partial(_terminate, weakref.ref(process._popen), flag)


def _terminate(handle: weakref.ref[Any], flag: BufferWrapper) -> None:
    flag.create_memoryview()[0] = False
    if (popen := handle()) is not None:
        type(popen).terminate(popen)


def _poll_orphan(handle: Callable[[], Any], *args: Any) -> int | None:
    """Give a worker's exit code. Its fork server has no shield, and a worker may outlive it."""
    import psutil

    popen = handle()
    code: int | None = type(popen).poll(popen, *args)
    try:
        if code == _FORK_SERVER_IS_GONE and psutil.Process(popen.pid).status() != psutil.STATUS_ZOMBIE:
            code = popen.returncode = None
    except psutil.NoSuchProcess:
        pass
    return code
