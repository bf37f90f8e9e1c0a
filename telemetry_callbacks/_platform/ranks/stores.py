"""The key-value stores in which ranks meet: c10d's, and JAX's coordination service.

Any call may block for ever on a frozen host, so only a `StoreThread` makes them.
"""

from __future__ import annotations

import os
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from .store_socket import StoreSocket, connections_to, open_sockets, wait_for_server
from .world import jax_distributed, torch_distributed

_PREFIX = "telemetry_callbacks/"
_connecting: dict[int, threading.Lock] = {}  # by process, since a fork may copy a lock that is held


class StoreGone(Exception):
    """Raised when the store cannot be used any more, most often because its host has exited."""


class Store(Protocol):
    """A key-value store that all ranks share. No method waits for a peer, and each may raise `StoreGone`.

    A *board* collects posts from many ranks for anyone to read. A *rack* has a slot for each rank, which
    holds one payload until the rack's single reader takes it.
    """

    caveat: str  # for the report's notes, if this store works only in part

    def get(self, key: str) -> bytes | None: ...

    def set(self, key: str, value: bytes) -> None: ...

    def add(self, key: str, amount: int) -> int:
        """Add atomically and give the sum, which `get` reads as decimal digits."""

    def delete(self, key: str) -> None:
        """Remove a key or a board, if it exists."""

    def post(self, board: str, rank: int, payload: bytes) -> None: ...

    def posts(self, board: str) -> dict[int, bytes]: ...

    def open_rack(self, rack: str, size: int) -> None:
        """Make every slot empty. The reader does this before anyone offers."""

    def offer(self, rack: str, rank: int, payload: bytes) -> bool:
        """Fill the rank's slot unless it is full. A payload must differ from the rank's previous one."""

    def take(self, rack: str) -> Iterator[list[tuple[int, bytes]]]:
        """Empty the full slots, some at a time."""

    def rack_keys(self, rack: str) -> list[str]:
        """Give the keys that the reader deletes to remove its rack."""

    def interrupt(self) -> bool:
        """From another thread, make a blocked call fail. False if that cannot be done."""

    def close(self) -> None: ...


_ABSENT = b"\0absent"
_EMPTY = b"\0empty"
_POST_HEADER = struct.Struct("<II")
_SLOTS_PER_BELL = 64
_KEYS_PER_REQUEST = 512
_UNWATCHED = (
    "The connection to the ranks' store could not be watched, so torch may print a stack trace if its host "
    "leaves first."
)


class TorchStore:
    """A `Store` over a c10d store that no other thread uses."""

    def __init__(self, client: Any, connection: StoreSocket | None = None, caveat: str = "") -> None:
        self._client, self._connection, self.caveat = client, connection, caveat
        self._slots: dict[str, list[str]] = {}
        # A sender rings the bell of its group of slots, so an idle poll reads the bells alone.
        self._bells: dict[str, dict[str, bytes]] = {}

    @classmethod
    def cloned_from(cls, shared: Any) -> TorchStore:
        """Make a store from a clone of the process group's.

        A clone has its own connection, so our calls and the trainer's never queue behind each other.

        It does not keep the server alive: a process group made again would find its old keys there.
        """
        innermost = shared
        while hasattr(innermost, "underlying_store"):
            innermost = innermost.underlying_store
        port = getattr(innermost, "port", None)
        # The server that came before libuv's would log the probe as an error.
        if port and getattr(innermost, "libuvBackend", False) and not wait_for_server(innermost.host, port):
            raise StoreGone("its host has left")
        before = open_sockets() if port else {}
        try:
            client = shared.clone()
        except (RuntimeError, AttributeError) as error:
            raise StoreGone(f"cloning it failed with {type(error).__name__}") from error
        if not port:
            return cls(client)
        new = [descriptor for inode, descriptor in open_sockets().items() if inode not in before]
        found = list(connections_to(port, new))
        if len(found) == 1:
            return cls(client, found[0])
        # Another thread connected at the same moment, and its socket must not be taken for ours.
        for connection in found:
            connection.close()
        return cls(client, None, _UNWATCHED)

    def _call(self, method: str, *arguments: object) -> Any:
        if self._connection is not None and self._connection.hung_up():
            raise StoreGone("its host has left")
        try:
            return getattr(self._client, method)(*arguments)
        except (RuntimeError, AttributeError) as error:
            raise StoreGone(f"{method} failed with {type(error).__name__}") from error

    def get(self, key: str) -> bytes | None:
        # The store's own `get` waits for a missing key. A swap that cannot match reads without waiting.
        value: bytes = self._call("compare_set", _PREFIX + key, _ABSENT, _ABSENT)
        return None if value == _ABSENT else value

    def set(self, key: str, value: bytes) -> None:
        self._call("set", _PREFIX + key, value)

    def add(self, key: str, amount: int) -> int:
        return int(self._call("add", _PREFIX + key, amount))

    def delete(self, key: str) -> None:
        self._call("delete_key", _PREFIX + key)

    def post(self, board: str, rank: int, payload: bytes) -> None:
        self._call("append", _PREFIX + board, _POST_HEADER.pack(rank, len(payload)) + payload)

    def posts(self, board: str) -> dict[int, bytes]:
        data, at, found = self.get(board) or b"", 0, {}
        while at < len(data):
            rank, length = _POST_HEADER.unpack_from(data, at)
            at += _POST_HEADER.size + length
            found[rank] = data[at - length : at]
        return found

    def open_rack(self, rack: str, size: int) -> None:
        self._slots[rack] = [f"{_PREFIX}{rack}/{rank}" for rank in range(size)]
        self._bells[rack] = {_bell(rack, rank): b"0" for rank in range(0, size, _SLOTS_PER_BELL)}
        self._fill(list(self._bells[rack]), b"0")
        self._fill(self._slots[rack], _EMPTY)

    def offer(self, rack: str, rank: int, payload: bytes) -> bool:
        held = self._call("compare_set", f"{_PREFIX}{rack}/{rank}", _EMPTY, payload)
        if held == _EMPTY:
            # What the store answers when there is no such key.
            raise StoreGone("rank 0 has stopped reading")
        if held != payload:
            return False
        self._call("add", _bell(rack, rank), 1)
        return True

    def take(self, rack: str) -> Iterator[list[tuple[int, bytes]]]:
        slots, bells = self._slots[rack], self._bells[rack]
        names = list(bells)
        for group, (name, rings) in enumerate(zip(names, self._call("multi_get", names), strict=True)):
            if rings == bells[name]:
                continue
            bells[name] = rings
            first = group * _SLOTS_PER_BELL
            held = self._call("multi_get", slots[first : first + _SLOTS_PER_BELL])
            full = [(rank, payload) for rank, payload in enumerate(held, first) if payload != _EMPTY]
            self._fill([slots[rank] for rank, _ in full], _EMPTY)
            yield full

    def rack_keys(self, rack: str) -> list[str]:
        return [key.removeprefix(_PREFIX) for key in (*self._slots[rack], *self._bells[rack])]

    def _fill(self, keys: list[str], value: bytes) -> None:
        for at in range(0, len(keys), _KEYS_PER_REQUEST):
            some = keys[at : at + _KEYS_PER_REQUEST]
            self._call("multi_set", some, [value] * len(some))

    def interrupt(self) -> bool:
        if self._connection is not None:
            self._connection.shut_down()
        return self._connection is not None

    def close(self) -> None:
        connection, self._connection, self._client = self._connection, None, None
        if connection is not None:
            connection.close()


def _bell(rack: str, rank: int) -> str:
    return f"{_PREFIX}{rack}/bell{rank // _SLOTS_PER_BELL}"


class JaxStore:
    """A `Store` over JAX's coordination client, which threads may share. Boards and racks are directories."""

    caveat = ""

    def __init__(self, client: Any) -> None:
        self._client = client

    def _call(self, method: str, key: str, *arguments: object, unless: str | None = None) -> Any:
        """Call a method of the client. Give `_ABSENT` when the service answers with the status `unless`."""
        try:
            return getattr(self._client, method)(_PREFIX + key, *arguments)
        except (RuntimeError, AttributeError) as error:
            if unless is not None and str(error).startswith(unless):
                return _ABSENT
            raise StoreGone(f"{method} failed with {type(error).__name__}") from error

    def get(self, key: str) -> bytes | None:
        value: bytes = self._call("key_value_try_get_bytes", key, unless="NOT_FOUND")
        return None if value is _ABSENT else value

    def set(self, key: str, value: bytes) -> None:
        self._call("key_value_set_bytes", key, value, True)

    def add(self, key: str, amount: int) -> int:
        return int(self._call("key_value_increment", key, amount))

    def delete(self, key: str) -> None:
        self._call("key_value_delete", key)

    def post(self, board: str, rank: int, payload: bytes) -> None:
        self.set(f"{board}/{rank}", payload)

    def posts(self, board: str) -> dict[int, bytes]:
        entries = self._call("key_value_dir_get_bytes", board)
        return {int(key.rpartition("/")[2]): payload for key, payload in entries}

    def open_rack(self, rack: str, size: int) -> None:
        self.delete(rack)

    def offer(self, rack: str, rank: int, payload: bytes) -> bool:
        answer = self._call("key_value_set_bytes", f"{rack}/{rank}", payload, False, unless="ALREADY_EXISTS")
        return answer is not _ABSENT

    def take(self, rack: str) -> Iterator[list[tuple[int, bytes]]]:
        for rank, payload in self.posts(rack).items():
            self.delete(f"{rack}/{rank}")
            yield [(rank, payload)]

    def rack_keys(self, rack: str) -> list[str]:
        return [rack]

    def interrupt(self) -> bool:
        return False

    def close(self) -> None:
        self._client = None


@dataclass(frozen=True)
class StoreSource:
    """The way to the store of one process group. `connect` may block; `is_current` is cheap."""

    connect: Callable[[], Store]
    is_current: Callable[[], bool]


def find_store() -> StoreSource | None:
    """The store of the world that `detect_world` reports. Does no I/O."""
    distributed = torch_distributed()
    if distributed is not None:
        return _torch_source(distributed)
    state = jax_distributed()
    if state is None or not hasattr(state.client, "key_value_increment"):
        return None
    client = state.client
    return StoreSource(lambda: JaxStore(client), lambda: state.client is client)


def store_available() -> bool:
    return find_store() is not None


def _torch_source(distributed: Any) -> StoreSource | None:
    default_store = getattr(getattr(distributed, "distributed_c10d", None), "_get_default_store", None)
    # These two backends are given a placeholder that connects nobody.
    if default_store is None or distributed.get_backend() in ("mpi", "fake"):
        return None
    group = weakref.ref(distributed.group.WORLD)

    def is_current() -> bool:
        current = distributed.group.WORLD
        return current is not None and current is group()

    def connect() -> Store:
        try:
            shared = default_store() if is_current() else None
        except (ValueError, RuntimeError, KeyError):
            shared = None
        if shared is None:
            raise StoreGone("its process group was destroyed")
        # One at a time, or a thread could take another's socket for its own.
        with _connecting.setdefault(os.getpid(), threading.Lock()):
            return TorchStore.cloned_from(shared)

    return StoreSource(connect, is_current)
