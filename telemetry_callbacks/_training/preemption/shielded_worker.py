"""Runs in a loader's worker, and makes it ignore SIGTERM while its parent says so."""

from __future__ import annotations

import multiprocessing
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.heap import BufferWrapper
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from ..._core.guard import Guard
from ..._core.patches import Patches, around


def work(flag: BufferWrapper, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a new worker's loop behind a shield. Torch's loop first sets a handler, which ours must follow."""
    handling = sys.modules.get("torch.utils.data._utils.signal_handling")
    shielding = around(after=lambda: _raise_shield(flag))
    is_torchs = target.__name__ == "_worker_loop"
    if not (is_torchs and Patches().wrap(handling, "_set_worker_signal_handlers", shielding, "")):
        _raise_shield(flag)
    return target(*args, **kwargs)


class ShieldOrder:
    """A message for a running worker's queue of indices. Unpickling it raises the worker's shield."""

    def __init__(self, flag: BufferWrapper) -> None:
        self._pickled_flag = bytes(ForkingPickler.dumps(flag))

    def __reduce__(self) -> tuple[Callable[[bytes], NoReturn], tuple[bytes]]:
        return _obey, (self._pickled_flag,)


def _obey(pickled_flag: bytes) -> NoReturn:
    with Guard().outside("Shielding a loader worker"):
        _raise_shield(ForkingPickler.loads(pickled_flag))
    raise queue.Empty  # so the worker's loop sees no message, and asks again


def _raise_shield(flag: BufferWrapper) -> None:
    """Make this worker ignore SIGTERM while `flag` is set and its parent lives.

    A thread decides on each signal: a handler would run late or never, as a worker is in native code.
    """
    is_shielded, parent_lives = flag.create_memoryview(), _watch_parent()

    def watch(reader: int) -> None:
        while numbers := os.read(reader, 16):
            if signal.SIGTERM in numbers and not (is_shielded[0] and parent_lives()):
                os._exit(0)  # as torch's own handler does when the parent asks

    def forget() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)

    os.register_at_fork(after_in_child=forget)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    threading.Thread(target=watch, args=(reader,), name="telemetry-sigterm", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _watch_parent() -> Callable[[], bool]:
    """Give a test of whether the process that this worker serves is still alive."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if parent.pid == os.getppid():
        return lambda: parent.pid == os.getppid()
    # Torch's worker ends with the process that forked it, which here is the fork server and not the job.
    watchdog = getattr(sys.modules.get("torch.utils.data._utils.worker"), "ManagerWatchdog", None)
    Patches().wrap(watchdog, "is_alive", lambda _: lambda self: parent.is_alive(), "")
    return parent.is_alive
