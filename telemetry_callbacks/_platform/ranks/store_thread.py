"""Threads that call a store, and their safe end when the interpreter exits.

A daemon thread that returns from a store call while Python is finalising aborts the process.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable

from .stores import Store

_EXIT_SECONDS = 1.0


class StoreThread(threading.Thread):
    """A daemon thread that calls a store, and is stopped before the interpreter exits.

    `ask_to_stop(seconds)` must return at once. `store` gives the store in use, if any.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[], None],
        ask_to_stop: Callable[[float], None],
        store: Callable[[], Store | None],
    ) -> None:
        super().__init__(name=name, target=work, daemon=True)
        self.ask_to_stop, self.store = ask_to_stop, store


# Registered on import, so that it runs after the exit hooks of whoever uses these threads.
@atexit.register
def _stop_all() -> None:
    threads = [thread for thread in threading.enumerate() if isinstance(thread, StoreThread)]
    for thread in threads:
        thread.ask_to_stop(_EXIT_SECONDS / 2)
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
        store = thread.store()
        if thread.is_alive() and store is not None:
            _interrupt(thread, store)


def _interrupt(thread: StoreThread, store: Store) -> None:
    """Fail a call to a frozen host now, so that it cannot return at a worse time."""
    try:
        standard_error = os.dup(2)
    except OSError:
        return
    try:
        # Torch prints a C++ stack trace for the failure that we are about to cause.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        if store.interrupt():
            thread.join(_EXIT_SECONDS)
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)
