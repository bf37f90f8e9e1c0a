import random
import threading
import time

import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.ranks import mailbox as module
from telemetry_callbacks._platform.ranks.greeting import Greeter
from telemetry_callbacks._platform.ranks.mailbox import Mailbox, deliver
from telemetry_callbacks._platform.ranks.stores import StoreGone
from telemetry_callbacks._platform.ranks.world import World
from tests.support.stores import LoopbackStore, eventually

pytest.importorskip("torch")


@pytest.fixture
def store():
    return LoopbackStore()


@pytest.fixture
def open_mailbox(store):
    opened = []

    def open_one(rank, size, channel="fit", connect=store.connect, guard=None):
        opened.append(Mailbox(World(rank, size), channel, guard or Guard(), connect))
        return opened[-1]

    yield open_one
    for mailbox in opened:
        mailbox.close(0.2)


def collect(zero, count):
    messages = []
    eventually(lambda: messages.extend(zero.received()) or len(messages) >= count)
    return messages


class Observed:
    """A store that counts its calls, and makes them wait while `running` is clear."""

    def __init__(self, store):
        self.inner, self.calls, self.running = store.connect(), 0, threading.Event()
        self.running.set()
        call = self.inner._call

        def observed(*arguments):
            self.running.wait()
            self.calls += 1
            return call(*arguments)

        self.inner._call = observed

    def connect(self):
        return self.inner


def test_messages_arrive_in_order_and_close_leaves_no_key(store, open_mailbox):
    empty = store.size()
    rng = random.Random(0)
    sent = {rank: [rng.randbytes(rng.choice([0, 5, 1500, 70_000])) for _ in range(40)] for rank in (1, 2)}
    senders = {rank: open_mailbox(rank, 3) for rank in sent}
    for rank, payloads in sent.items():
        for payload in payloads:
            senders[rank].send(payload)
    zero = open_mailbox(0, 3)
    zero.announce(b"")
    messages = collect(zero, 80)
    for rank, sender in senders.items():
        assert [payload for source, payload in messages if source == rank] == sent[rank]
        eventually(lambda sender=sender: sender.announcement() == b"")
        sender.send(b"last")
        sender.close(10)
        assert (sender.dropped, sender.broken) == (0, False)
    zero.close(10)
    assert sorted(zero.received()) == [(1, b"last"), (2, b"last")]
    assert store.size() == empty
    assert not [thread for thread in threading.enumerate() if thread.name == "telemetry-mailbox"]


def test_a_short_fit_still_hands_over_its_announcement(open_mailbox):
    zero, one = open_mailbox(0, 2), open_mailbox(1, 2)
    zero.announce(b"run")
    zero.close(10)
    assert one.announcement() == b"run"


def test_what_killed_workers_left_is_not_believed(store, open_mailbox):
    earlier, topic = store.connect(), module._topic("fit")
    earlier.add(f"{topic}/tickets", 1)
    earlier.add(f"{topic}/heard", 1)
    earlier.open_rack(f"{topic}/slots", 2)
    Greeter(earlier, topic).greet(b"!old run")
    assert deliver(earlier, "fit", 1, 0, [b"old window"])

    one = open_mailbox(1, 2)
    one.send(b"new window")
    time.sleep(0.2)
    assert one.announcement() is None
    zero = open_mailbox(0, 2)
    zero.announce(b"new run")
    assert eventually(one.announcement) == b"new run"
    assert collect(zero, 1) == [(1, b"new window")]


def test_a_frozen_reader_costs_the_oldest_messages_and_no_store_memory(store, open_mailbox):
    reader = Observed(store)
    zero, one = open_mailbox(0, 2, connect=reader.connect), open_mailbox(1, 2)
    zero.announce(b"run")
    eventually(one.announcement)
    reader.running.clear()
    for number in range(3000):
        one.send(b"%1500d" % number)
    time.sleep(0.2)
    assert store.size()[1] < 70_000
    assert one.dropped > 2000
    reader.running.set()
    numbers = [int(payload) for _, payload in collect(zero, 3000 - one.dropped)]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] == 2999


def test_an_unread_inbox_stops_growing(monkeypatch, open_mailbox):
    monkeypatch.setattr(module, "_INBOX_BYTES", 10_000)
    zero, one = open_mailbox(0, 2), open_mailbox(1, 2)
    zero.hurry()
    for _ in range(20):
        one.send(bytes(40_000))
    eventually(lambda: zero._inbox)
    time.sleep(0.2)
    assert len(zero.received()) == 1
    assert len(collect(zero, 19)) == 19


def test_thousands_of_ranks_neither_grow_the_store_nor_make_polls_dear(store, open_mailbox):
    size, reader, sender = 4096, Observed(store), store.connect()
    zero = open_mailbox(0, size, connect=reader.connect)
    eventually(lambda: store.server.num_keys() > size + 64 + 2)
    sizes = []
    for window in range(2):
        assert all(deliver(sender, "fit", rank, window, [bytes(1500)]) for rank in range(1, size))
        assert sorted(rank for rank, _ in collect(zero, size - 1)) == list(range(1, size))
        sizes.append(store.size())
    assert sizes[0][0] == sizes[1][0]
    assert sizes[1][1] < 10 * size
    before = reader.calls
    time.sleep(0.3)
    assert reader.calls - before < 200


def test_close_is_bounded_when_the_store_is_frozen(store, open_mailbox):
    frozen = Observed(store)
    frozen.running.clear()
    one = open_mailbox(1, 2, connect=frozen.connect)
    one.send(b"x")
    began = time.monotonic()
    one.close(0.1)
    assert time.monotonic() - began < 3
    one.send(b"y")
    assert one.dropped == 2
    frozen.running.set()
    one._thread.join(10)


def test_no_store_is_a_note_and_counted_drops(open_mailbox):
    def connect():
        raise StoreGone("its host has left")

    notes = []
    one = open_mailbox(1, 2, connect=connect, guard=Guard(notes.append))
    one.send(b"x")
    eventually(lambda: one.broken and one.dropped == 1)
    assert len(notes) == 1
    assert "its host has left" in notes[0]
