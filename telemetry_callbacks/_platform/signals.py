"""Reads and sets signal handlers in the operating system, also those that Python cannot see."""

from __future__ import annotations

import ctypes
import signal
import threading


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def native_handler(number: int = signal.SIGTERM) -> int | None:
    """Give the address of the operating system's handler, or None for the default action."""
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    handler: int | None = get(number)
    return handler


def swap_action(action: bytes | None) -> bytes:
    """Give SIGTERM's present `sigaction`, and install `action` in its place unless that is None."""
    before = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction(signal.SIGTERM, action, before)
    return before.raw


def set_default_action() -> None:
    """Let SIGTERM end the process. Unlike `signal.signal`, this works on any thread."""
    put = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
    put(signal.SIGTERM, None)
