"""How ranks tell their own leader's word from what an earlier set of workers left in the store.

Torchrun's store outlives its workers, and its restart count is no guide: it differs between nodes and
stands still when nodes join or leave. So a follower draws a numbered ticket, and believes a greeting only
if it names that ticket or a later one. Its writer was then alive after the follower started.
"""

from __future__ import annotations

from .stores import Store


class Greeter:
    """Writes the leader's greeting for the followers. It costs one request while nobody new has come."""

    def __init__(self, store: Store, topic: str) -> None:
        self._store, self._topic = store, topic
        self._said: tuple[int, bytes] | None = None

    def greet(self, message: bytes) -> None:
        saying = (self._store.add(f"{self._topic}/tickets", 0), message)
        if saying != self._said:
            self._store.set(f"{self._topic}/greeting", b"%d %b" % saying)
            self._said = saying

    def withdraw(self) -> None:
        # In this order, so that no greeting outlives the count that it refers to.
        self._store.delete(f"{self._topic}/greeting")
        self._store.delete(f"{self._topic}/tickets")


class GreetingListener:
    """Reads the leader's greeting for a follower, and ignores one that is older than the follower."""

    def __init__(self, store: Store, topic: str) -> None:
        self._store, self._topic = store, topic
        self._ticket = store.add(f"{topic}/tickets", 1)

    def greeting(self) -> bytes | None:
        tickets, _, message = (self._store.get(f"{self._topic}/greeting") or b"0").partition(b" ")
        return message if int(tickets) >= self._ticket else None
