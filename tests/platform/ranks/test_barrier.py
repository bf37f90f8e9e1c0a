"""Ranks as threads, over a real store. `test_stores.py` has them as processes."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from telemetry_callbacks._core.text import name_ranks
from telemetry_callbacks._platform.ranks.barrier import Barrier, complaint
from tests.support.stores import LoopbackStore

pytest.importorskip("torch")

LONG, SHORT = 30.0, 0.4


class Job:
    def __init__(self, store, size):
        self.store = store
        self.ranks = [Barrier(store.source, rank, range(size)) for rank in range(size)]

    def run(self, work, ranks=None):
        """Run `work(rank, barrier)` on the ranks at once."""
        with ThreadPoolExecutor(len(self.ranks)) as pool:
            chosen = range(len(self.ranks)) if ranks is None else ranks
            return list(pool.map(lambda rank: work(rank, self.ranks[rank]), chosen))

    def meet(self, name, timeout=LONG, ranks=None):
        return self.run(lambda _, barrier: barrier.meet(name, timeout), ranks)

    def end(self):
        for barrier in self.ranks:
            barrier.retire()
            barrier.rest(5)


@pytest.fixture
def job():
    job = Job(LoopbackStore(), 3)
    yield job
    job.end()


def all_came(outcomes):
    return all(complaint(outcome, "it", 1) is None for outcome in outcomes)


def joined(posts):
    return b"".join(posts[rank] for rank in sorted(posts))


def test_nobody_leaves_before_all_have_come_and_keys_do_not_pile_up(job):
    events = []

    def work(rank, barrier):
        rng = random.Random(rank)
        for step in range(60):
            time.sleep(rng.random() * 0.002)
            events.append((step, "came"))
            outcome = barrier.meet("ab"[step % 2], LONG, b"%d.%d " % (step, rank), joined)
            assert outcome.result == b"%d.0 %d.1 %d.2 " % (step, step, step)
            events.append((step, "left"))

    assert all_came(job.meet("a") + job.meet("b"))
    keys = job.store.size()[0]
    job.run(work)
    for step in range(60):
        assert [what for at, what in events if at == step] == ["came"] * 3 + ["left"] * 3
    assert job.store.size()[0] == keys


def test_a_dead_rank_is_named_and_costs_one_timeout(job):
    assert all_came(job.meet("a"))
    for outcome in job.meet("a", SHORT, ranks=[0, 2]):
        assert "waited 0.4 s for rank 1" in complaint(outcome, "it", SHORT)
    keys = []
    for _ in range(10):
        for outcome in job.meet("a", ranks=[0, 2]) + job.meet("other", ranks=[0, 2]):
            assert (outcome.missing, outcome.timed_out) == ((1,), False)
        keys.append(job.store.size()[0])
    assert len(set(keys)) == 1


def test_the_living_still_wait_for_each_other(job):
    job.meet("a")
    job.meet("a", SHORT, ranks=[0, 2])
    outcomes = job.run(lambda rank, barrier: time.sleep(rank / 10) or barrier.meet("a", LONG), [0, 2])
    assert [outcome.missing for outcome in outcomes] == [(1,), (1,)]


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize("met_before", [False, True])
def test_a_late_rank_falls_back_in_step(job, late, met_before):
    if met_before:
        job.meet("a")
    others = [rank for rank in range(3) if rank != late]
    assert all(list(each.missing) == [late] for each in job.meet("a", SHORT, ranks=others))
    job.meet("a", ranks=others)
    began = time.monotonic()
    job.meet("a", ranks=[late])
    job.meet("a", ranks=[late])
    for _ in range(4):
        time.sleep(0.05)
        outcomes = job.run(lambda rank, barrier: time.sleep(rank / 50) or barrier.meet("a", LONG))
    assert all_came(outcomes)
    assert time.monotonic() - began < LONG / 2


def test_a_rank_that_is_for_ever_one_call_behind_does_not_cost_every_step(job):
    job.meet("a")
    timeouts = 0
    for step in range(12):
        # `meet` returns once all have, as a gradient all-reduce would hold the ranks together.
        timeouts += job.meet("a", SHORT, ranks=[0, 1] if step == 0 else None)[0].timed_out
    assert timeouts <= 2


def test_a_skipped_meeting_keeps_the_count(job):
    job.meet("a")
    for barrier in job.ranks:
        barrier.skip("a")
    assert all_came(job.meet("a"))


def test_restarted_workers_ignore_what_the_last_ones_left(job):
    for _ in range(3):
        job.run(lambda _, barrier: barrier.meet("a", LONG, b"old", joined))
    job.end()
    again = Job(job.store, 3)
    outcomes = again.run(
        lambda rank, barrier: time.sleep(0.2 - rank / 10) or barrier.meet("a", LONG, b"n", joined)
    )
    again.end()
    assert [outcome.result for outcome in outcomes] == [b"nnn"] * 3


def test_a_rested_barrier_has_no_thread_and_still_meets(job):
    job.meet("a")
    threads = [barrier._thread for barrier in job.ranks]
    for barrier in job.ranks:
        barrier.rest(10)
    assert not any(thread.is_alive() for thread in threads)
    assert all_came(job.meet("a"))


def test_ranks_are_named_briefly():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([1, 2, *range(8, 16)]) == "ranks 1, 2, 8-15"
    assert name_ranks(range(0, 16384, 2)).endswith("30, ... (8192 in all)")
