"""Reports on given step times, and seeded series with the noise of real jobs. Times are seconds."""

import math
import random
from dataclasses import dataclass

from telemetry_callbacks._core import records as r
from telemetry_callbacks._core import row_math
from telemetry_callbacks._report.build import report_from_records

WINDOW = 50


def records_of(compute, *, sizes=None, data=None, other=None, start=0, origin=1.7e9, status="completed"):
    def micro(column, first):
        return [round(time * 1e6) for time in column[first : first + WINDOW]] if column else []

    records = [r.Start(r.FORMAT_VERSION, "run", f"t{origin}", origin, framework="loop"), r.Begin(start)]
    at = 0
    for first in range(0, len(compute), WINDOW):
        block = r.Steps(at, start + first, micro(compute, first), micro(data, first), micro(other, first))
        block.sizes = row_math.packed(sizes[first : first + WINDOW]) if sizes else []
        at += row_math.length(block)
        time, tokens = sum(block.compute) + sum(block.data), sum(row_math.sizes(block)) or None
        steps = len(block.compute)
        records += [block, r.Window(row_math.end_step(block), steps, at, time, 8.0 * steps, tokens)]
    return [*records, r.End(status, r.Steps(at, start + len(compute), [0], stride=0))]


def report_of(compute, **columns):
    return report_from_records("run", [records_of(compute, **columns)], []).to_dict()


def findings_of(report, category):
    return [finding for finding in report["findings"] if finding["category"] == category]


@dataclass
class Series:
    compute: list
    data: list
    sizes: list | None

    def slower(self, ratio, start, end=None):
        """The steps as a whole, with their fetches, take that many times as long."""
        compute = list(self.compute)
        for step in range(start, end or len(compute)):
            compute[step] += (ratio - 1) * (compute[step] + self.data[step])
        return Series(compute, self.data, self.sizes)

    def rising(self, rise, start):
        """From `start` on, the steps get steadily slower, by that share in the end."""
        steps = len(self.compute) - start
        compute = [time * (1 + rise * max(0, step - start) / steps) for step, time in enumerate(self.compute)]
        return Series(compute, self.data, self.sizes)

    def report(self):
        return report_of(self.compute, data=self.data, sizes=self.sizes)


def report_of_rollouts(series, every=4):
    """Each of the series' times is a rollout that serves `every` steps. Its size is its length."""
    records = records_of([0.05 + (offset == 0) * time for time in series.compute for offset in range(every)])
    for block in [record for record in records if isinstance(record, r.Steps)]:
        steps = range(block.step, row_math.end_step(block))
        block.parts = [r.Column("rollout", [time - 50_000 for time in block.compute])]
        lengths = [
            0 if step % every else series.sizes[step // every] if series.sizes else 1 for step in steps
        ]
        block.tallies = [r.Column(name, lengths) for name in ("completion_tokens", "longest_tokens")]
        block.tallies.append(r.Column("completions", [min(1, length) for length in lengths]))
    return report_from_records("run", [records], []).to_dict()


def healthy(seed, steps=None):
    """A warm-up, jitter of 1 to 4% with heavy tails, hiccups, and a drift that wanders by about 1%.

    In half of the series the lengths vary: a step's time then follows its tokens, but not in proportion.
    """
    dice = random.Random(seed)
    steps = steps or dice.randint(600, 3000)
    usual, jitter = math.exp(dice.uniform(math.log(0.1), math.log(2))), dice.uniform(0.01, 0.04)
    memory, hiccups = dice.uniform(200, 1000), dice.uniform(0, 0.03)
    spread, fixed, square = (
        dice.choice([0, dice.uniform(0.1, 0.4)]),
        dice.uniform(0, 0.4),
        dice.uniform(0, 0.2),
    )
    drift, compute, sizes = dice.gauss(0, 0.01), [], []
    for _ in range(steps):
        drift += -drift / memory + dice.gauss(0, 0.01 * math.sqrt(2 / memory))
        # Student's t with four degrees of freedom, scaled to a standard deviation of one.
        noise = dice.gauss(0, 1) / math.sqrt(dice.gammavariate(2, 2) / 4) / math.sqrt(2)
        size = dice.lognormvariate(0, spread)
        work = fixed + (1 - fixed - square) * size + square * size**2
        hiccup = dice.expovariate(1) if dice.random() < hiccups else 0
        compute.append(usual * (work * math.exp(drift + jitter * noise) + hiccup))
        sizes.append(round(8192 * size))
    for step in range(dice.randint(1, 3)):
        compute[step] += usual * dice.uniform(1, 20) / (1 + 9 * step)
    data = [usual * 0.01 * dice.lognormvariate(0, 0.5) for _ in compute]
    return Series(compute, data, sizes if spread else None)
