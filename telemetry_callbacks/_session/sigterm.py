"""Notices SIGTERM where it would end the process anyway, and then lets it; or diverts it, if asked to.

A Python handler runs only between bytecodes, so with ours a main thread that is stuck in a collective would
survive the signal. On Linux a watching thread therefore hears it too, and ends the process itself.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

from .._platform.signals import native_handler, on_main_thread, set_default_action, swap_action

_MAIN_THREAD_GRACE_SECONDS = 0.5


class SigtermWatch:
    """Holds SIGTERM for one attempt. It calls `on_fatal`, for a bounded time, before the process ends.

    Of overlapping attempts, one holds the signal for all, and hands it to another when it is removed.
    """

    _open: ClassVar[list[SigtermWatch]] = []

    def __init__(self, on_fatal: Callable[[], None]) -> None:
        self.seen = False
        self._wants_signal = False
        self._on_fatal = on_fatal
        self._pid = os.getpid()
        self._handler = self._handle
        self._native: int | None = None
        self._handled = threading.Event()
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._watcher: threading.Thread | None = None
        self.was_diverted = False  # a signal went to `on_notice`
        self._on_notice: Callable[[], None] | None = None
        self._passes_on_at_once = self._is_passing_on = False
        self._previous: Any = signal.SIG_DFL
        self._previous_action: bytes | None = None  # of a handler that Python cannot see, such as JAX's
        self._open.append(self)

    def install(self) -> None:
        self._wants_signal = on_main_thread()
        # Process 1 ignores a signal that has no handler. JAX may have one that Python cannot see.
        if not on_main_thread() or self._pid == 1 or native_handler() is not None:
            return
        self._take_charge()

    def divert(self, on_notice: Callable[[], None], previous: Any, passes_on_at_once: bool) -> bool:
        """Call `on_notice` for each SIGTERM from now on. `previous` is the handler for `pass_on`."""
        if not on_main_thread():
            return False
        present = signal.getsignal(signal.SIGTERM)
        if present in (None, signal.SIG_DFL) and native_handler() is not None:
            self._previous_action = swap_action(None)
        if isinstance(holder := getattr(previous, "__self__", None), SigtermWatch):
            self._previous, self._previous_action = holder._previous, holder._previous_action
        elif previous is not None:
            self._previous = previous
        self._on_notice, self._passes_on_at_once = on_notice, passes_on_at_once
        self._take_charge()
        return True

    def pass_on(self, frame: FrameType | None = None) -> None:
        """Give a diverted signal to the handler that would have had it. It never takes the default action."""
        # The user's handler may call the one that it found in its place, which is ours.
        if not self.was_diverted or self._is_passing_on:
            return
        if self._previous_action is not None:
            self.was_diverted = False
            ours = swap_action(self._previous_action)
            signal.raise_signal(signal.SIGTERM)
            swap_action(ours)
        elif callable(self._previous):
            self.seen = self._is_passing_on = True
            try:
                self._previous(signal.SIGTERM, frame or sys._getframe())
            finally:
                self.was_diverted = self._is_passing_on = False

    def stop_diverting(self) -> None:
        """Let SIGTERM take its usual course after all, also one that has been diverted. From any thread."""
        self._on_notice = None
        self._handled.clear()
        if self.was_diverted:
            os.kill(self._pid, signal.SIGTERM)

    def _take_charge(self) -> None:
        signal.signal(signal.SIGTERM, self._handler)
        self._native = native_handler()
        if sys.platform == "linux" and self._watcher is None:
            self._start_watcher()

    def remove(self) -> None:
        """Put the previous handler back. A forked child does so too, as it must die as it would have."""
        self._on_notice = None
        with contextlib.suppress(ValueError):
            self._open.remove(self)
        if self._native is None or not on_main_thread():
            return
        if was_in_charge := self._is_in_charge():
            signal.signal(signal.SIGTERM, self._previous)
            if self._previous_action is not None:
                swap_action(self._previous_action)
        if self._sockets is not None:
            reader, writer = self._sockets
            self._sockets = None
            if (replaced := signal.set_wakeup_fd(-1)) != writer.fileno():
                signal.set_wakeup_fd(replaced)
            if os.getpid() == self._pid and self._watcher is not None:
                writer.shutdown(socket.SHUT_WR)
                self._watcher.join(0.1)
            reader.close()
            writer.close()
        if os.getpid() == self._pid:
            self._hand_over(was_in_charge)

    def _hand_over(self, was_in_charge: bool) -> None:
        for watch in self._open[::-1]:
            if watch._native is not None and (was_in_charge or watch._is_in_charge()):
                watch._take_charge()  # which also gives it the watcher's thread
                return
        if was_in_charge and (waiting := next((each for each in self._open if each._wants_signal), None)):
            waiting.install()

    def _is_in_charge(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self._handler and native_handler() == self._native

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        if self._divert():
            if self._passes_on_at_once:
                self.pass_on(frame)
            return
        self.seen = True
        self._handled.set()
        if callable(self._previous) or self._previous_action is not None:
            self.was_diverted = True
            self.pass_on(frame)
        # A later handler that passes the signal on to us has taken over the decision to exit.
        elif signal.getsignal(signal.SIGTERM) is self._handler and self._previous != signal.SIG_IGN:
            self._end_process()

    def _divert(self) -> bool:
        """Tell each attempt that takes SIGTERM as a notice. It gives whether there was one."""
        listening = [(each, notice) for each in self._open[:] if (notice := each._on_notice) is not None]
        for watch, on_notice in listening:
            watch.was_diverted = True
            on_notice()
        return bool(listening)

    def _end_process(self) -> None:
        set_default_action()
        try:
            for watch in {self, *self._open}:
                if os.getpid() == watch._pid:
                    watch._on_fatal()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def _start_watcher(self) -> None:
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        # A forked child inherits the socket, so each signal has to say whose it is.
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        if (taken := signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)
            reader.close()
            writer.close()
            return
        self._sockets = (reader, writer)
        self._watcher = threading.Thread(
            target=self._watch, args=(reader,), name="telemetry-sigterm", daemon=True
        )
        self._watcher.start()

    def _watch(self, reader: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                numbers, credentials, _, _ = reader.recvmsg(1, socket.CMSG_SPACE(12))
                if not numbers:
                    return
                ours = credentials and struct.unpack_from("i", credentials[0][2])[0] == self._pid
                if ours and numbers[0] == signal.SIGTERM and not self._divert():
                    self.seen = True
                    is_fatal = self._previous == signal.SIG_DFL and self._previous_action is None
                    if (
                        is_fatal
                        and self._is_in_charge()
                        and not self._handled.wait(_MAIN_THREAD_GRACE_SECONDS)
                    ):
                        self._end_process()
