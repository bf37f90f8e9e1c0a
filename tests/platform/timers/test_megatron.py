"""The same calls, on the same scripted clock, to ours and to megatron-core's `timers.py`."""

import random

import pytest

from telemetry_callbacks._platform.timers import Timers, spread
from tests.support.megatron import load_megatron_timers

torch = pytest.importorskip("torch")

NAMES = ["forward", "b", "a name that is a good deal longer than the forty-eight columns", "unused"]


@pytest.fixture
def megatron(clock):
    module = load_megatron_timers()
    if module is None:
        pytest.skip("needs megatron-core")
    module.time = type("ScriptedTime", (), {"time": lambda: clock.ns / 1e9})
    return module


def outcome(call):
    try:
        return call()
    except Exception:  # Theirs raises `Exception` itself.
        return "raised"


@pytest.mark.parametrize("option", ["max", "minmax", "all"])
@pytest.mark.parametrize("level", [0, 1, 2])
def test_random_calls_give_the_same_answers(megatron, clock, level, option):
    rng = random.Random(f"{level} {option}")
    theirs, ours = megatron.Timers(level, option), Timers(level, option)
    texts = set()
    for _ in range(1500):
        # Their sums are float32, in which these are exact.
        clock.sleep(rng.randrange(1, 8) / 4)
        name, at_level = rng.choice(NAMES[:3]), rng.choice([None] * 8 + [0, 1, 2, 3])
        reset, barrier, normalizer = rng.random() < 0.5, rng.random() < 0.2, rng.choice([1, 2.0])
        method, *arguments = rng.choice(
            [("start", barrier), ("stop", barrier)] * 3
            + [("reset",), ("elapsed", reset, barrier), ("active_time",), ("set_elapsed", 1.5), ("text",)]
        )
        names = rng.sample(NAMES, 3)

        def call(timers):
            if method == "text":  # noqa: B023
                return timers.get_all_timers_string(names, normalizer, reset, barrier)  # noqa: B023
            return getattr(timers(name, at_level), method)(*arguments)  # noqa: B023

        expected, got = outcome(lambda: call(theirs)), outcome(lambda: call(ours))
        # Their idle timer lacks `set_elapsed`; ours ignores it.
        assert got == expected or (method, got) == ("set_elapsed", None)
        if method == "text":
            texts.add(got)
    assert len(texts) > 20


@pytest.mark.parametrize("option", ["max", "minmax", "all"])
def test_the_text_for_many_ranks_is_the_same(megatron, option):
    rng = random.Random(0)
    table = [[rng.choice([0, 0.25, 3.5, 120.0]) for _ in NAMES[:3]] + [0] for _ in range(12)]
    theirs = megatron.Timers(2, option)
    theirs._get_elapsed_time_all_ranks = lambda *_: torch.tensor(table)
    megatron.torch.distributed.get_world_size = lambda: len(table)
    shares = {
        rank: spread.msgspec.msgpack.encode(
            spread.RankTimes(dict(zip(NAMES, row, strict=True)), option == "all")
        )
        for rank, row in enumerate(table)
    }
    spreads = spread.decode(spread.combine(shares))
    ours = spread.render({name: spreads[name] for name in NAMES[:3]}, option, 2.0)
    assert ours == theirs.get_all_timers_string(NAMES, 2.0)
