"""Seeded series of step times: how often a slowdown is found, and how often a healthy job is accused."""

import argparse
import random
from statistics import median

from tests.support.step_series import Series, findings_of, healthy, report_of_rollouts

ABOUT_PACE = ("slowdown", "periodic_steps", "step_time_creep")


def planted(seeds, ratio, length=None):
    """For each series in which it is found: its start's error, the alert's delay, and its cost's error."""
    found = []
    for seed in seeds:
        series = healthy(seed)
        start = round(len(series.compute) * random.Random(-seed).uniform(0.25, 0.75))
        slow = series.slower(ratio, start, length and start + length)
        report = slow.report()
        if findings := findings_of(report, "slowdown"):
            alerts = [
                e["step"] - start for e in report["events"] if e["name"] == "slowdown" and e["step"] > start
            ]
            cost = (findings[0]["seconds"] or 0) / (sum(slow.compute) - sum(series.compute))
            found.append((abs(findings[0]["start_step"] - start), min(alerts, default=10**9), abs(cost - 1)))
    return found


def rising(seeds, rise, since):
    """For each series in which a steady rise from that share of its steps on is found: its cost's error."""
    errors = []
    for seed in seeds:
        series = healthy(seed)
        slow = series.rising(rise, round(since * len(series.compute)))
        if findings := findings_of(slow.report(), "step_time_creep"):
            errors.append(abs(findings[0]["seconds"] / (sum(slow.compute) - sum(series.compute)) - 1))
    return errors


def in_rollouts(seeds, ratio):
    """In how many series of 20 to 200 rollouts a slowdown in the second half is found, and announced."""
    found = announced = 0
    for seed in seeds:
        series = healthy(seed, count := random.Random(-seed).randint(20, 200))
        series = Series([10 * time for time in series.compute], series.data, series.sizes)
        report = report_of_rollouts(series.slower(ratio, count // 2))
        found += any(
            "length does not explain" in f["evidence"] or ratio == 1 for f in findings_of(report, "slowdown")
        )
        announced += bool(report["events"])
    return found, announced


def accused(seeds):
    return [
        seed for seed in seeds if any(f["category"] in ABOUT_PACE for f in healthy(seed).report()["findings"])
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--first-seed", type=int, default=100_000)
    parser.add_argument("--count", type=int, default=1000)
    args = parser.parse_args()
    count = 20 if args.quick else args.count
    seeds = range(args.first_seed, args.first_seed + count)
    for name, *plant in (
        ("A lasting 6%", 1.06),
        ("A lasting 20%", 1.2),
        ("Twice as slow for 50 steps", 2, 50),
    ):
        errors, delays, costs = zip(*planted(seeds, *plant), strict=True)
        print(
            f"{name}: found in {len(errors)} of {count}, with its start within 25 steps in "
            f"{sum(error <= 25 for error in errors)}, and announced within 100 steps in "
            f"{sum(delay <= 100 for delay in delays)}. Medians: start off by {median(errors):g} steps, "
            f"announced after {median(delays):g}, cost off by {median(costs):.0%}",
            flush=True,
        )
    for name, *plant in (("A steady rise of 20%", 0.2, 0), ("One of 40% in the second half", 0.4, 0.5)):
        costs = rising(seeds, *plant)
        print(
            f"{name}: found in {len(costs)} of {count}. Median: cost off by {median(costs):.0%}", flush=True
        )
    for name, ratio in (("20% slower", 1.2), ("50% slower", 1.5), ("as before", 1)):
        found, announced = in_rollouts(seeds, ratio)
        print(
            f"Rollouts {name}: a slowdown found in {found} of {count}, and announced in {announced}",
            flush=True,
        )
    print(f"Healthy: a finding on the pace in {len(accused(seeds))} of {count}")
