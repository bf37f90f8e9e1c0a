"""Wakes a main thread that waits for input while a preemption's save is due."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from ..._platform.signals import native_handler, on_main_thread


class Interrupter:
    """Has the main thread call a function in the middle of whatever Python code or system call it is in.

    It uses SIGURG, which does nothing to a process that has no handler for it, and so may come late.
    """

    def __init__(self, action: Callable[[FrameType | None], None]) -> None:
        self._handler = lambda signum, frame: action(frame)
        self._is_installed = False

    def install(self) -> None:
        if os.name == "posix" and on_main_thread() and native_handler(signal.SIGURG) is None:
            signal.signal(signal.SIGURG, self._handler)
            self._is_installed = True

    def interrupt(self) -> None:
        """Have the main thread call the action. Any thread may call this."""
        if self._is_installed and (thread := threading.main_thread().ident) is not None:
            signal.pthread_kill(thread, signal.SIGURG)

    def remove(self) -> None:
        if self._is_installed and on_main_thread() and signal.getsignal(signal.SIGURG) is self._handler:
            signal.signal(signal.SIGURG, signal.SIG_DFL)
        self._is_installed = False
