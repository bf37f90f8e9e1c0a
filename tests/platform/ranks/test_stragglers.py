"""Who is named, in simulated jobs whose truth is known."""

import random

import pytest

from telemetry_callbacks._core.records import Note, RankSums, Reduced
from telemetry_callbacks._ledger.reduction.reduction import NO_SIGNAL, Reducer
from telemetry_callbacks._ledger.reduction.stragglers import LagTotals
from tests.support.simulated_ranks import shares_of

STEP = 70_000
DATA, WORK, OTHER = range(3)


class Job:
    """Each plant is `(rank, part, microseconds, steps)`, with None for every step."""

    def __init__(self, ranks, steps, *plants, noise=None, measured=True, step_time=STEP):
        def costs(rank, step):
            parts = [100, step_time, 300]
            for slow, part, time, when in plants:
                parts[part] += time if slow == rank and (when is None or step in when) else 0
            parts[WORK] += noise() if noise else 0
            return parts

        reducer, totals = Reducer(ranks), LagTotals()
        self.records, self.announced = [], set()
        for shares in shares_of(ranks, steps, costs, measured=measured):
            self.records += (records := reducer.reduce(shares))
            if isinstance(records[-1], RankSums):
                totals.add(records[-1])
                self.announced |= {straggler.rank for straggler in totals.stragglers(so_far=True)}
        for sums in reducer.take_sums():
            totals.add(sums)
        self.found = totals.stragglers()
        self.named = sorted(straggler[:2] for straggler in self.found)
        self.wait = sum(sum(b.wait) for r in self.records if isinstance(r, Reduced) for b in r.rows)


def busy_machine(seed):
    """Jitter in every step, a lost time slice in one of ten, and a long pause in one of a hundred."""
    chance = random.Random(seed)

    def noise():
        draw = chance.random()
        return round(chance.expovariate(1 / (100_000 if draw < 0.01 else 10_000 if draw < 0.1 else 1_500)))

    return noise


@pytest.mark.parametrize("ranks", [2, 4, 600])
@pytest.mark.parametrize(("part", "cause"), [(DATA, "data"), (WORK, "compute"), (OTHER, "other")])
def test_a_steady_lag_is_counted_exactly(ranks, part, cause):
    job = Job(ranks, 20, (1, part, 14_000, None))
    assert job.found == [(1, cause, 19 * 14_000)]  # the first step is not compared
    assert job.wait == pytest.approx(20 * 14_000 * (ranks - 1) / ranks, abs=20)


def test_another_ranks_hiccup_does_not_drown_a_steady_lag():
    job = Job(2, 20, (1, DATA, 20_000, None), (0, OTHER, 200_000, [7]))
    assert job.found == [(1, "data", 18 * 20_000)]


def test_two_of_four_ranks_are_slow_in_different_ways():
    job = Job(4, 20, (1, DATA, 30_000, None), (3, WORK, 20_000, None))
    assert job.found == [(1, "data", 19 * 30_000), (3, "compute", 19 * 20_000)]


def test_slowness_that_comes_and_goes():
    assert Job(2, 20, (1, DATA, 150_000, range(4, 20, 5))).found == [(1, "data", 600_000)]
    assert Job(4, 30, (2, WORK, 3_000_000, [9])).found == [(2, "compute", 3_000_000)]
    stretch = Job(4, 3000, (2, WORK, 20_000, range(1000, 1300)))
    assert (stretch.named, stretch.announced) == ([(2, "compute")], {2})
    assert stretch.found[0].lost == pytest.approx(300 * 20_000, rel=0.2)


@pytest.mark.parametrize(
    "plants",
    [
        [(0, OTHER, 200_000, [7])],
        [(0, OTHER, 8_000, None)],  # a progress bar
        [(1, WORK, 9_000_000, [0])],  # compiling
        [(1, WORK, 2_000, None)],
        [(0, DATA, 90_000, range(0, 30, 4)), (1, DATA, 90_000, range(2, 30, 4))],  # in turns
    ],
)
def test_what_is_no_straggler(plants):
    job = Job(2, 30, *plants)
    assert (job.found, job.announced) == ([], set())


def test_with_no_timed_collective_input_is_named_and_compute_gets_a_note():
    job = Job(4, 20, (2, DATA, 20_000, None), measured=False)
    assert (job.found, job.wait) == ([(2, "data", 19 * 20_000)], 20 * 15_000)
    job = Job(4, 20, (2, WORK, 20_000, None), measured=False)
    assert (job.found, job.wait, job.records.count(Note(NO_SIGNAL))) == ([], 0, 1)
    assert Note(NO_SIGNAL) not in Job(4, 20).records


@pytest.mark.parametrize(("ranks", "steps"), [(2, 20), (4, 30), (4, 400), (64, 30)])
def test_a_busy_machine(ranks, steps):
    seeds = range(60 if ranks * steps < 1000 else 15)
    healthy = [Job(ranks, steps, noise=busy_machine(seed)) for seed in seeds]
    assert [(job.found, job.announced) for job in healthy] == [([], set())] * len(seeds)
    planted = [Job(ranks, steps, (1, seed % 2, STEP // 5, None), noise=busy_machine(seed)) for seed in seeds]
    right = [job for seed, job in enumerate(planted) if job.named == [(1, ("data", "compute")[seed % 2])]]
    assert len(right) >= 0.95 * len(seeds)
    losses = sorted(job.found[0].lost for job in right)
    assert losses[len(losses) // 2] == pytest.approx(steps * STEP / 5, rel=0.2)
