"""The reduction, against sums worked out by hand and rank by rank."""

from collections import Counter
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from telemetry_callbacks._core import row_math
from telemetry_callbacks._core.records import Phase, Spread, Steps, TimerRange, Window
from telemetry_callbacks._journal import codec
from telemetry_callbacks._ledger.reduction.reduction import Reducer
from telemetry_callbacks._ledger.reduction.shares import LAST, Share
from telemetry_callbacks._session.hangs import judge_ranks
from telemetry_callbacks._session.peers import Stuck
from telemetry_callbacks._session.recording import timeline as tl


def share(block, **figures):
    steps = len(block.compute)
    return Share(block.step, [block], Window(block.step + steps, steps, 1, 0, **figures))


def test_figures_are_means_and_timers_go_by_name():
    block = Steps(5, 10, [100])
    zero = share(block, samples=4, tokens=9, values={"a": 1, "lr": 0.1}, timers={"x": 5, "y": 7})
    one = share(block, samples=8, values={"lr": 0.1, "a": 2, "b": 6}, timers={"z": 1, "y": 2, "x": 9})
    zero.window.inputs, one.window.inputs = {"i": Spread(2, 10, 4, 6)}, {"i": Spread(2, 30, 5, 25)}
    reducer = Reducer(3)
    reduced = reducer.reduce({2: one, 0: zero})[0]
    assert (reduced.ranks, reduced.missing) == (2, [1])
    assert (reduced.window.samples, reduced.window.tokens) == (6, None)
    assert reduced.window.values == {"a": 1.5, "lr": 0.1, "b": 6}
    assert reduced.window.inputs == {"i": Spread(2, 20, 4, 25)}
    assert reduced.timers == {
        "x": TimerRange(5, 9, 0, 2, 2),
        "y": TimerRange(2, 7, 2, 0, 2),
        "z": TimerRange(1, 1, 2, 2, 1),
    }


def test_a_late_starter_is_padded_and_an_early_finisher_idles():
    reducer = Reducer(2)
    first = [Steps(0, 0, [100], phases=[Phase(0, "startup", 0, time)]) for time in (1000, 5000)]
    reduced = reducer.reduce(dict(enumerate(map(share, first))))[0]
    assert (reduced.lead, reduced.rows[0].phases) == (4000, [Phase(0, "startup", 0, 5000)])
    ends = [Steps(at, 1, [0], other=[time], stride=0) for at, time in ((1100, 600), (5100, 200))]
    assert reducer.reduce({rank: Share(LAST, [], None, row) for rank, row in enumerate(ends)})[
        0
    ].open.other == [600]


def test_past_the_rows_of_a_rank_that_died_rank_zeros_stand():
    zero = Steps(5, 0, [100, 100, 300], sync=[40, 40, 0], phases=[Phase(2, "evaluation", 0, 8)])
    [rows] = Reducer(2).reduce({0: share(zero), 1: Share(0, [Steps(5, 0, [100])])})[0].rows
    assert (rows.compute, rows.wait, rows.phases) == ([80, 100, 300], [20, 0, 0], zero.phases)


def test_waiting_for_another_ranks_checkpoint_is_no_lag():
    saving = Steps(5, 0, [100], sync=[1], phases=[Phase(0, "checkpoint_save", 0, 9_000_000)])
    reducer = Reducer(2)
    reduced, *_ = records = reducer.reduce({0: share(saving), 1: share(Steps(5, 0, [9_000_100]))})
    assert (reduced.rows[0].compute, reduced.rows[0].wait) == ([100], [4_500_000])
    assert [*records, *reducer.take_sums()][-1].late == [0, 0]


def test_an_unseen_wait_after_another_ranks_stall_blames_only_that_rank():
    blocks = [Steps(5, 0, [100, 5_000_000, 100]), Steps(5, 0, [5_000_000, 100, 100])]
    reducer = Reducer(2)
    records = reducer.reduce(dict(enumerate(map(share, blocks)))) + reducer.take_sums()
    assert records[-1].spikes == [0, 4_999_900]


@st.composite
def jobs(draw):
    rows, at = draw(st.integers(1, 6)), draw(st.sampled_from([0, 7]))
    times = st.integers(0, 3_000_000)
    column = st.lists(times, min_size=rows, max_size=rows)
    phase = st.builds(
        Phase, st.integers(0, rows - 1), st.sampled_from(["evaluation", "x"]), st.just(0), times
    )
    blocks = []
    for _ in range(draw(st.integers(1, 5))):
        compute, data, other, sync = draw(column), *(draw(column | st.just([])) for _ in range(3))
        sync = list(map(min, sync, compute))
        blocks.append(Steps(at, 3, compute, data, other, [], sync, draw(st.lists(phase, max_size=3))))
    return blocks


def naive_totals(blocks):
    """Each rank's own ledger, added up."""
    totals = Counter()
    for row in range(len(blocks[0].compute)):
        is_first = row == 0 == blocks[0].at
        cells = []
        for block in blocks:
            columns = (block.compute, block.data, block.other, block.sync)
            compute, data, other, sync = (column[row] if column else 0 for column in columns)
            away = sum(phase.duration for phase in block.phases if phase.row == row)
            cells.append(
                (compute, data + other + (0 if is_first else away), sync, compute + data + other + away)
            )
            totals.update(data=data, other=other)
        computes, outsides, syncs, lengths = zip(*cells, strict=True)
        for compute, outside, sync, length in cells:
            wait = sync - min(syncs)
            if 4 * (max(syncs) - min(syncs)) < max(outsides) - min(outsides):
                wait = max(wait, min(max(outsides) - outside, compute - min(computes)))
            totals.update(compute=compute - wait, wait=wait, startup=max(lengths) - length if is_first else 0)
    for block in blocks:
        for phase in block.phases:
            totals[phase.category] += phase.duration
    return totals


@given(jobs())
@settings(max_examples=150, deadline=None, derandomize=True)
def test_the_mean_rows_equal_each_ranks_ledger_and_add_up_to_wall_time(blocks):
    records = Reducer(len(blocks)).reduce(dict(enumerate(map(share, blocks))))
    assert [codec.decode(line) for line in codec.encode(records).splitlines()] == records
    [rows], expected = records[0].rows, naive_totals(blocks)
    found = Counter({name: sum(getattr(rows, name)) for name in ("compute", "data", "other", "wait")})
    for phase in rows.phases:
        found[phase.category] += phase.duration
    for name in expected.keys() | found.keys():
        assert found[name] == pytest.approx(expected[name] / len(blocks), abs=len(rows.compute) / 2 + 1e-6)
    wall = mean(map(row_math.length, blocks)) + expected["startup"] / len(blocks)
    assert row_math.length(rows) == pytest.approx(wall, abs=4 * len(rows.compute))


@pytest.mark.parametrize(
    ("stuck", "ended", "verdict"),
    [
        (
            {0: (5, tl.SYNC), 1: (5, tl.BACKWARD)},
            [],
            "Silent: rank 2. Behind: rank 1, at step 5 in backward. "
            "Waiting: rank 0, at step 5 in a collective.",
        ),
        (
            dict.fromkeys(range(3), (5, "checkpoint_save")),
            [],
            "Stuck: ranks 0-2, at step 5 in checkpoint_save.",
        ),
        ({0: (9, tl.PEERS)}, [1, 2], "Ended: ranks 1, 2. Waiting: rank 0, at step 9 in a collective."),
    ],
)
def test_a_hangs_verdict(stuck, ended, verdict):
    assert judge_ranks({rank: Stuck(*state) for rank, state in stuck.items()}, 3, ended) == verdict
