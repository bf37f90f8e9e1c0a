"""The report's figures, arranged as the template lists them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import structs

from ..._core import categories
from ..._core.alert_names import HANG
from ..schema import Figures
from ..text import phrases
from . import words

_STATISTIC = re.compile(r"(.+)_(avg|min|max|total)_seconds")
_STAGES = {
    "blocked": "Waiting for a batch",
    "first_batch": "Waiting for the first batch",
    "transfer": "Moving it to the device",
    "compute": "Working on it",
    "training": "Working on it",
    "get_ref_bundles": "Waiting for block references",
    "fetch_block": "Fetching a block",
    "block_to_batch": "Cutting a batch",
}


class Tile(NamedTuple):
    """One headline figure at the top of the page."""

    label: str
    value: str
    detail: str = ""


class InputTable(NamedTuple):
    """One input pipeline's table on the page: its stages' times, and its other figures."""

    title: str
    stages: dict[str, dict[str, float]]  # seconds by statistic
    facts: list[tuple[str, str]]


def is_hanging(figures: Figures) -> bool:
    """Whether the run is alive, and its newest attempt has reported a hang and finished no step since."""
    return figures.status == "running" and any(
        event.name == HANG and event.attempt == len(figures.attempts) and event.step >= figures.steps
        for event in figures.events
    )


def headline_tiles(figures: Figures) -> list[Tile]:
    step_time, rates, tiles = figures.step_time, figures.throughput, []
    if step_time.median_seconds is not None:
        slow = f"95th percentile {words.duration(step_time.p95_seconds)}"
        if figures.step_parts is None:
            tiles.append(Tile("Median step", words.duration(step_time.median_seconds), slow))
        else:  # the median step may hold no rollout
            tiles.append(Tile("Mean step", words.duration(step_time.mean_seconds), slow))
    name, amount = "tokens", (rates.tokens_per_second, rates.end_to_end_tokens_per_second)
    if rates.tokens_per_second is None or rates.guessed == ["tokens"]:
        name, amount = "samples", (rates.samples_per_second, rates.end_to_end_samples_per_second)
    rate = f"{name.capitalize()} per second{', a guess' if name in rates.guessed else ''}"
    for label, steady, overall, spell, meaning in (
        (rate, *amount, words.number, "while stepping"),
        ("MFU", rates.mfu, rates.end_to_end_mfu, words.percent, "of the devices' peak FLOP/s"),
    ):
        if steady is not None:
            detail = meaning if overall is None else f"{meaning}; {spell(overall)} over the whole run"
            tiles.append(Tile(label, spell(steady), detail))
    if disruptions := len(figures.disruptions):
        cost = figures.disruption_cost_seconds
        tiles.append(
            Tile("Disruptions", words.count(disruptions), f"took {words.duration(cost)}" if cost else "")
        )
    if (price := figures.cost) is not None:
        wasted = words.money(price.badput, price.total)
        tiles.append(Tile("Cost", words.money(price.total), f"{wasted} not productive"))
    left = figures.progress
    if left.remaining_seconds and (steps := phrases.steps_of_plan(figures)):
        cost_left, total = left.remaining_cost, price.total if price else None
        to_pay = "" if cost_left is None else f", {words.money(cost_left, total)} to pay"
        label = "To finish, at least" if left.is_lower_bound else "To finish, about"
        tiles.append(Tile(label, words.duration(left.remaining_seconds), steps + to_pay))
    return tiles


def findings(figures: Figures, whole_run_seconds: float, traces: Mapping[int, str]) -> list[dict[str, Any]]:
    """Arrange the findings as cards.

    Findings and cost are the whole run's, also in a report on an interval.
    """
    total_cost = figures.cost.total if figures.cost else None
    cards = []
    for finding in figures.findings:
        seconds = finding.seconds
        share = seconds / whole_run_seconds if seconds is not None and whole_run_seconds else None
        cards.append(
            {
                **structs.asdict(finding),
                "tone": words.category(finding.category).tone,
                "causes": [*map(phrases.cause_in_words, finding.causes[: phrases.MAX_CAUSES])],
                "traces": [
                    file
                    for step, file in traces.items()
                    if finding.category == "slowdown"
                    and (finding.start_step or 0) <= step <= (finding.end_step or 0) + 50
                ],
                "share": share,
                "cost": share * total_cost if share and total_cost else None,
            }
        )
    return cards


def breakdown(figures: Figures) -> list[dict[str, Any]]:
    """List the categories for the page: productive time first, then the rest by size."""
    wall = figures.wall_seconds
    costs = figures.cost.by_category if figures.cost and not figures.interval else None
    ranked = sorted(figures.seconds.items(), key=lambda item: (item[0] != categories.PRODUCTIVE, -item[1]))
    return [
        {
            **words.category(name, figures.compiler_ran, figures.stage)._asdict(),
            "seconds": seconds,
            "share": seconds / wall if wall else 0.0,
            "cost": None if costs is None else costs.get(name, 0.0),
        }
        for name, seconds in ranked
    ]


def stages(figures: Figures) -> list[dict[str, Any]]:
    """List the stages beside the fit, each with the `parts` of its time, largest first."""
    return [
        {
            **structs.asdict(stage),
            "parts": [
                {**words.category(name, False, stage.stage)._asdict(), "share": seconds / stage.wall_seconds}
                for name, seconds in stage.seconds.items()
                if seconds
            ],
        }
        for stage in figures.stages
    ]


def attempts(figures: Figures) -> list[dict[str, Any]]:
    costs = {disruption.attempt: disruption.cost_seconds for disruption in figures.disruptions}
    return [
        {
            **structs.asdict(attempt),
            "number": number,
            "disruption_seconds": costs.get(number),
            "ending": attempt.cause and phrases.ending_in_words(attempt.cause),
        }
        for number, attempt in enumerate(figures.attempts, 1)
    ]


def pipelines(figures: Figures) -> list[InputTable]:
    found = []
    for split, values in figures.input.items():
        pipeline = InputTable(
            "Ray Data" if split == "ray" else words.label(phrases.split_name(split, figures).capitalize()),
            {},
            [],
        )
        for key, value in values.items():
            if match := _STATISTIC.fullmatch(key):
                stage = _STAGES.get(match[1]) or words.title_and_unit(match[1])[0]
                pipeline.stages.setdefault(stage, {})[match[2]] = value
            else:
                title, unit = words.title_and_unit(key)
                pipeline.facts.append((title, words.quantity(value, unit)))
        found.append(pipeline)
    return found


def readings(figures: Figures, charts: Mapping[str, Any]) -> list[dict[str, Any]]:
    """List the hardware readings, devices before hosts, each with its chart's name if it has one."""
    chart_names = {chart.get("key"): name for name, chart in charts.items()}
    rows = []
    for key, gauge in sorted(figures.hardware.readings.items(), key=_reading_order):
        title, unit = words.title_and_unit(key)
        spelt = {name: words.quantity(value, unit) for name, value in structs.asdict(gauge).items()}
        rows.append({"title": title, "chart": chart_names.get(key), **spelt})
    return rows


def _reading_order(item: tuple[str, object]) -> tuple[int, bool, str]:
    return -item[0].count("/"), "utilization" not in item[0], item[0]
