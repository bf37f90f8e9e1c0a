"""The ledger against a naive account of the same random history."""

import random
import statistics
from collections import Counter

import pytest

from telemetry_callbacks import Telemetry
from telemetry_callbacks._ledger.histogram import Histogram, quantiles
from tests.support.accounting import Keeping, quiet, report, spent
from tests.support.loops import Crash, batches, make_killed, new_process
from tests.support.repeats import repeats

PHASES = {"checkpoint_save": "checkpoint_save", "evaluation": "evaluation", "export": "custom/export"}


class History:
    """Runs attempts for real, and notes each stretch of time in milliseconds as it passes."""

    def __init__(self, clock, seed):
        self.clock, self.random = clock, random.Random(seed)
        self.stretches = []  # [category, length, attempt, step]; a step's category is decided later
        self.starts = []

    def pass_time(self, category, length, step=None):
        self.clock.sleep(length / 1000)
        self.stretches.append((category, length, len(self.starts) - 1, step))

    def maybe_phase(self, telemetry):
        if self.random.random() < 0.1:
            name = self.random.choice(list(PHASES))
            with telemetry.phase(name):
                self.pass_time(PHASES[name], self.random.randint(1, 3000))
                self.maybe_phase(telemetry)

    def attempt(self, start, ending, sink):
        dice = self.random
        self.starts.append(start)
        new_process(self.clock, age := dice.randint(0, 3))
        self.stretches.append(("startup", age * 1000, None, None))
        typical, end = dice.choice([3, 200, 4000]), start + dice.randint(3, 40)
        try:
            with Telemetry(**quiet(sinks=[sink], log_every_n_steps=dice.randint(1, 20))) as telemetry:
                self.pass_time("training_preparation", dice.randint(0, 900))
                for step in range(start, end):
                    fetch = dice.choice([0, 2, 2, 2500])
                    list(telemetry.track(batches(self.clock, 1, fetch / 1000)))
                    self.stretches.append(("data_loading", fetch, None, None))
                    with telemetry.step(step):
                        slow = dice.random() < (0.5 if step < start + 3 else 0.05)
                        self.pass_time(
                            "step", typical * (dice.randint(2, 900) if slow else 1) + dice.randint(0, 2), step
                        )
                        self.maybe_phase(telemetry)
                    self.pass_time("other", dice.randint(0, 3))
                    self.maybe_phase(telemetry)
                    if dice.random() < 0.1:
                        telemetry.state_dict()  # drains the timeline at an odd moment
                if ending != "completed":
                    raise KeyboardInterrupt if ending == "interrupted" else Crash
        except (Crash, KeyboardInterrupt):
            pass
        if ending == "killed":
            make_killed()
        return end

    def naive_totals(self):
        totals = Counter()
        for category, length, _, _ in self.stretches:
            if category != "step":
                totals[category] += length
        for attempt in range(len(self.starts)):
            steps = [
                (step, length)
                for kind, length, owner, step in self.stretches
                if (kind, owner) == ("step", attempt)
            ]
            typical = statistics.median_low(length for _, length in steps)
            slow = [length > 1.05 * typical for _, length in steps[:10]]
            warm = [*slow, False].index(False, 1) if slow[1] else int(slow[0])
            for index, (step, length) in enumerate(steps):
                excess = max(0, length - typical)
                if index >= warm and not (length > 5 * typical and excess > 1000):
                    excess = 0
                totals["compilation" if index < warm else "stall"] += excess
                kept = all(step < later for later in self.starts[attempt + 1 :])
                totals["productive" if kept else "lost_progress"] += length - excess
        return {category: length / 1000 for category, length in totals.items() if length}


@pytest.mark.parametrize("seed", range(repeats(12, 40)))
def test_the_ledger_equals_a_naive_account_live_and_offline(clock, seed):
    history, sink, start = History(clock, seed), Keeping(), 0
    dice, began = history.random, clock.wall()
    for _ in range(dice.randint(0, 4)):
        ending = dice.choice(["killed", "failed", "interrupted"])
        end = history.attempt(start, ending, sink)
        start = dice.choice([0, end, dice.randint(0, end)])
        if ending == "interrupted":
            clock.sleep(50)
        else:
            history.pass_time("downtime", dice.randint(0, 20_000))
    history.attempt(start, "completed", sink)

    assert spent() == pytest.approx(history.naive_totals(), abs=1e-4)
    assert sink.records[-1].values["report"] == report()
    middle = dice.uniform(began, clock.wall())
    assert dict(Counter(spent(until=middle)) + Counter(spent(since=middle))) == pytest.approx(
        spent(), abs=1e-4
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_histogram_stays_small_and_close(seed):
    dice, histogram = random.Random(seed), Histogram()
    values = [int(dice.lognormvariate(13, 0.5)) for _ in range(100_000)]
    for first in range(0, len(values), 25):
        histogram.add(values[first : first + 25])
    values.sort()
    assert len(histogram.counts) < 8000
    assert quantiles(histogram.counts, 0.5, 0.95) == pytest.approx(
        [values[50_000], values[95_000]], rel=1.1e-3
    )
    assert quantiles(histogram.counts, 1.0) == [values[-1]]
