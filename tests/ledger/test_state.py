"""A fold that is stored and taken up again ends exactly where an unbroken one does."""

import random

import msgspec
import pytest

from telemetry_callbacks._core import row_math
from telemetry_callbacks._core.records import Phase, Steps
from telemetry_callbacks._journal import runs
from telemetry_callbacks._journal.reader import JournalReader
from telemetry_callbacks._ledger.attempt import Attempt
from telemetry_callbacks._ledger.ledger import Ledger
from telemetry_callbacks._ledger.measurements import Measurements
from telemetry_callbacks._ledger.reduction.reduction import Reducer
from telemetry_callbacks._ledger.state import dump_state, load_state
from tests.support.simulated_ranks import shares_of
from tests.support.synthetic import write_run


def restored(state):
    return load_state(dump_state(state), type(state))


def uneven_rows(dice, count):
    """With a warm-up, stalls, recurring heavy steps, a slow spell and saves."""
    usual, every, slow = dice.choice([20_000, 300_000]), dice.choice([7, 50]), dice.randrange(count)
    compute = [
        round(usual * dice.lognormvariate(0, 0.03) * (1.6 if slow < row < slow + 300 else 1))
        + 1_500_000 * (row < 2 or row % every == 0)
        + 9_000_000 * (dice.random() < 0.003)
        for row in range(count)
    ]
    data, other = ([dice.randrange(900) for _ in compute] for _ in range(2))
    saves = [Phase(row, "checkpoint_save", 0, 2_000_000) for row in range(100, count, 100)]
    return Steps(0, dice.choice([0, 500]), compute, data, other, phases=saves, stride=dice.choice([1, 4]))


def blocks_of(dice, rows):
    first, longest = 0, dice.choice([3, 60, 700])
    while first < len(rows.compute):
        last = first + dice.randint(1, longest)
        yield row_math.cut(rows, first, last, at=0)
        first = last


def judged(ledger):
    rules = ledger.rules(*ledger.typical(), None, True)
    return rules, ledger.totals(rules), ledger.step_time_counts(rules), ledger.steady_time(rules)


@pytest.mark.parametrize("seed", range(12))
def test_a_restored_ledger_goes_on_as_an_unbroken_one(seed):
    dice, unbroken, ledger = random.Random(seed), Ledger(), Ledger()
    blocks = list(blocks_of(dice, uneven_rows(dice, dice.choice([8, 400, 6000]))))
    breaks = dice.choices(range(len(blocks)), k=5)
    for index, block in enumerate(blocks):
        slowest = {block.step: 40_000_000} if dice.random() < 0.1 else None
        unbroken.add(block, slowest)
        ledger.add(block, slowest)
        ledger = restored(ledger) if index in breaks else ledger
    assert ledger == unbroken == restored(ledger)
    assert judged(restored(ledger)) == judged(unbroken)


@pytest.mark.parametrize("seed", range(12))
def test_how_rows_are_cut_into_blocks_changes_nothing(seed):
    dice = random.Random(seed)
    rows, whole, ledger = uneven_rows(dice, dice.choice([30, 2000])), Ledger(), Ledger()
    whole.add(rows)
    for block in blocks_of(dice, rows):
        ledger.add(block)
    assert judged(ledger) == judged(whole)


def test_what_was_kept_can_be_set_on_a_restored_ledger():
    rows = uneven_rows(random.Random(0), 500)
    known, late = Ledger(row_math.end_step(rows)), Ledger()
    known.add(rows)
    late.add(rows)
    late = restored(late)
    late.kept_until = late.end_step
    assert late == known


def test_restored_measurements_go_on_as_unbroken_ones(tmp_path):
    folder = write_run(tmp_path, steps=2000, world_size=4, straggler=2, gpus=True, ray=True)
    [outline] = runs.outlines(str(folder))
    unbroken, attempt = Attempt(outline.start), Attempt(outline.start)
    for index, record in enumerate(JournalReader(outline.file)):
        attempt.add(record)
        if index % 7 == 0:
            attempt.measurements = restored(attempt.measurements)
    for record in JournalReader(outline.file):
        unbroken.add(record)
    assert attempt.measurements == unbroken.measurements
    assert [straggler.rank for straggler in attempt.measurements.lags.stragglers()] == [2]


def test_a_restored_reducer_goes_on_as_an_unbroken_one():
    unbroken, reducer = Reducer(40), Reducer(40)
    for shares in shares_of(40, 100, lambda rank, step: (100, 9000 + 4000 * (rank == 3), 50)):
        assert reducer.reduce(shares) == unbroken.reduce(shares)
        reducer = restored(reducer)
    assert reducer == unbroken


@pytest.mark.parametrize("data", [b"", dump_state([1]), dump_state({"_world_size": 1, "dropped": 3})])
def test_other_data_is_refused(data):
    with pytest.raises(msgspec.DecodeError):
        load_state(data, Measurements)
