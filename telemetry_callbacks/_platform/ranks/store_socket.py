"""A view of the socket under a c10d `TCPStore` client, on Linux.

A call to a store whose server has left prints a C++ stack trace before it raises, and a call to a frozen
server never returns. Torch offers no way to foresee the one or end the other; the socket gives both.
"""

from __future__ import annotations

import os
import select
import socket
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

_FIRST_PROBE_SECONDS, _LONGEST_PROBE_SECONDS = 1.0, 600.0


class StoreSocket:
    """Watches a store's connection, and can shut it down.

    It owns a duplicate of the descriptor, and never reads from it or writes to it.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = os.dup(descriptor)

    def peer_port(self) -> int | None:
        # Said to be non-blocking, or Python would apply its default timeout to the shared connection.
        view = socket.socket(socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, self._descriptor)
        try:
            peer = view.getpeername()
        finally:
            view.detach()
        return peer[1] if isinstance(peer, tuple) else None

    def hung_up(self) -> bool:
        poller = select.poll()
        poller.register(self._descriptor, select.POLLRDHUP)
        return bool(poller.poll(0))

    def shut_down(self) -> None:
        with suppress(OSError), socket.socket(fileno=os.dup(self._descriptor)) as view:
            view.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def open_sockets() -> dict[int, int]:
    """This process's sockets, as inode to descriptor. Empty where they cannot be listed."""
    found = {}
    if sys.platform == "linux":
        with suppress(OSError):
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with suppress(OSError):
                    status = os.fstat(descriptor)
                    if stat.S_ISSOCK(status.st_mode):
                        found[status.st_ino] = descriptor
    return found


def connections_to(port: int, descriptors: Iterable[int]) -> Iterator[StoreSocket]:
    """Yield the sockets among `descriptors` that are connected to `port`. The caller closes each."""
    for descriptor in descriptors:
        try:
            connection = StoreSocket(descriptor)
        except OSError:
            continue
        try:
            matches = connection.peer_port() == port
        except OSError:
            matches = False
        if matches:
            yield connection
        else:
            connection.close()


def wait_for_server(host: str, port: int) -> bool:
    """Block until the server shows that it is running, by closing a connection. False if there is none.

    Torch's own connect retries a departed server for many minutes, and nothing can interrupt it on a
    frozen one. A thread that waits here instead is harmless when the interpreter exits.
    """
    seconds = _FIRST_PROBE_SECONDS
    while True:
        try:
            with socket.create_connection((host, port), timeout=seconds) as probe:
                probe.shutdown(socket.SHUT_WR)
                probe.recv(1)
            return True
        except TimeoutError:
            # If the server's process forked a loader worker just then, that keeps the connection open.
            seconds = min(2 * seconds, _LONGEST_PROBE_SECONDS)
        except OSError as error:
            return not isinstance(error, ConnectionRefusedError)
