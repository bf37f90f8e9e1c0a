"""The summary for a terminal or a log. Plain ASCII apart from users' names, and cheap to import."""

from __future__ import annotations

import time
from collections.abc import Iterator

from ..._core import categories
from ..._core.records import FIT
from ..._core.text import counted, duration, money, printable
from ..rates import hints
from ..schema import AttemptFigures, Figures
from . import phrases, step_words
from .lines import WIDTH, Line, labelled, number, shortened, wrapped
from .step_parts import step_part_facts

_BAR = 30
_IN_BRIEF = 3  # attempts, stragglers and findings
_NOTES_IN_BRIEF = 6


def summary_text(report: Figures) -> str:
    return "\n".join(line.text for line in summary_lines(report, brief=True))


def summary_lines(
    report: Figures, *, brief: bool, width: int = WIDTH, details: list[list[Line]] | None = None
) -> list[Line]:
    """Give the summary of a report, as lines.

    `details` are further sections. `brief` is for the end of a fit.
    """
    limit = _IN_BRIEF if brief else None
    facts = [
        *_progress(report),
        *_speed(report),
        *step_words.step_facts(report, brief=brief),
        *step_part_facts(report),
        *_restarts(report, limit),
        *_stages(report, limit),
        *_endings(report, limit),
        *_other_lengths(report),
        *_stragglers(report, limit),
        *_price(report),
        *_labels(report),
    ]
    sections = [
        [*_headline(report, width), *_breakdown(report, width)],
        [line for label, text in facts for line in labelled(label, text, width)],
        *(details or []),
        list(_findings(report, limit, width)),
        list(_notes(report, brief, width)),
    ]
    lines = [line for section in sections if section for line in (*section, Line(""))]
    if report.run_dir:
        # Never wrapped, so that it can be copied.
        return [*lines, Line(f"Folder: {printable(report.run_dir)}")]
    return lines[:-1]


def _headline(report: Figures, width: int) -> Iterator[Line]:
    status, error = report.status, report.attempts[-1].error
    ranks = f" on {report.world_size:,} ranks" if report.world_size > 1 else ""
    reason = f" ({error})" if error and status == "failed" else ""
    kind, step = ("Run", "step") if report.stage == FIT else (f"{report.stage.capitalize()} run", "batch")
    yield Line(
        printable(f"{kind} {report.run_name}: {status}{reason} at {step} {report.steps:,}{ranks}"),
        "bold" if status in ("completed", "exited", "running") else "bold red",
    )
    goodput = "unknown" if report.goodput is None else f"{report.goodput:.1%}"
    if hidden := step_words.hidden_in_the_step(report):
        goodput = f"at most {goodput}"
    elif report.settings.get("host_times"):
        goodput = f"at least {goodput}"
    text = f"Goodput {goodput} of {duration(report.wall_seconds)}{_interval(report)}"
    work = "steps that were kept" if report.stage == FIT else "batches"
    yield from wrapped(f"{text} (the share spent on {work})", width, style="bold")
    if hidden:
        yield from wrapped(f"That is an upper bound: {hidden} counts as productive here.", width)
    elif report.settings.get("host_times"):
        yield from wrapped("That is a lower bound: this device's queued work may count as a wait.", width)
    for finding in report.findings:
        if finding.category == "divergence":
            warning = f"The loss diverged in step {finding.start_step:,}, and goodput does not show that."
            yield from wrapped(warning, width, style="bold red")


def _interval(report: Figures) -> str:
    if not report.interval:
        return ""
    since, until = time.gmtime(report.interval.since), time.gmtime(report.interval.until)
    day = "" if since[:3] == until[:3] else "%Y-%m-%d "
    return (
        f", from {time.strftime('%Y-%m-%d %H:%M:%S', since)} to {time.strftime(day + '%H:%M:%S', until)} UTC"
    )


def _breakdown(report: Figures, width: int) -> Iterator[Line]:
    names = [
        shortened(phrases.category_name(name, report.compiler_ran, report.stage)) for name in report.seconds
    ]
    column = max(map(len, names))
    room = max(0, min(_BAR, width - column - 23))
    for name, (category, seconds) in zip(names, report.seconds.items(), strict=True):
        share = seconds / (report.wall_seconds or 1)
        text = f"  {name:<{column}} {duration(seconds):>10} {share:>7.1%}  {'#' * round(share * room)}"
        explained = f"{text.rstrip()}  (between steps, in no known phase)"
        if category == categories.OTHER and len(explained) <= width:
            text = explained
        yield Line(text.rstrip(), "green" if category == categories.PRODUCTIVE else "")


def _progress(report: Figures) -> Iterator[tuple[str, str]]:
    if text := phrases.steps_of_plan(report):
        seconds, cost = report.progress.remaining_seconds, report.progress.remaining_cost
        if seconds is not None:
            left = "{} to go" if report.status == "running" else "{} more to finish"
            text += f", about {left.format(duration(seconds))}"
            text += "" if cost is None else f", at a cost of {money(cost)}"
            text += ", plus any saves or evaluations not yet timed" if report.progress.is_lower_bound else ""
        yield "Progress", text


def _speed(report: Figures) -> Iterator[tuple[str, str]]:
    times, rates = report.step_time, report.throughput
    named = {"median": times.median_seconds, "p95": times.p95_seconds, "max": times.max_seconds}
    if report.step_parts is not None:
        named = {"mean": times.mean_seconds, **named}  # the median step may hold no rollout
    if known := [f"{name} {duration(seconds)}" for name, seconds in named.items() if seconds is not None]:
        yield "Step time", ", ".join(known)
    if steady := _rates(
        rates.samples_per_second, rates.tokens_per_second, rates.tflops_per_second_per_device, rates.mfu
    ):
        yield "Throughput", f"{steady} (while stepping)"
    if overall := _rates(
        rates.end_to_end_samples_per_second,
        rates.end_to_end_tokens_per_second,
        rates.end_to_end_tflops_per_second_per_device,
        rates.end_to_end_mfu,
    ):
        work = "kept work " if report.stage == FIT else ""
        yield "End to end", f"{overall} ({work}over the whole run)"
    if rates.guessed:
        options = " and ".join(f"{name}_per_batch" for name in rates.guessed)
        yield "Unsure", f"The {' and '.join(rates.guessed)} are a guess, and decide nothing: set {options}"


def _rates(samples: float | None, tokens: float | None, tflops: float | None, mfu: float | None) -> str:
    by_unit = {"samples/s": samples, "tokens/s": tokens, "TFLOP/s per device": tflops}
    known = [f"{number(rate)} {unit}" for unit, rate in by_unit.items() if rate is not None]
    return ", ".join(known if mfu is None else [*known, f"MFU {mfu:.1%}"])


def _restarts(report: Figures, limit: int | None) -> Iterator[tuple[str, str]]:
    attempts = report.attempts
    if len(attempts) < 2:
        return
    shown = attempts[-(limit or 20) :]
    earlier = f"{len(attempts) - len(shown)} earlier, then " if len(shown) < len(attempts) else ""
    yield "Attempts", earlier + "; ".join(map(_attempt, shown))
    if changes := phrases.rank_changes(attempts):
        yield "Ranks", "; ".join(changes[-_IN_BRIEF:])
    if report.disruptions and (cost := report.disruption_cost_seconds) is not None:
        parts: dict[str, float] = {}
        for disruption in report.disruptions:
            for part, seconds in disruption.seconds.items():
                name = phrases.category_name(part, report.compiler_ran)
                parts[name] = parts.get(name, 0.0) + seconds
        named = ", ".join(
            f"{part} {duration(parts[part])}" for part in sorted(parts, key=lambda p: -parts[p])
        )
        yield "Disruptions", f"{len(report.disruptions)}, costing {duration(cost)}{named and ': '}{named}"


def _stages(report: Figures, limit: int | None) -> Iterator[tuple[str, str]]:
    shown, named = report.stages[-(limit or 20) :], []
    for stage in shown:
        rate = "" if stage.samples_per_second is None else f", {number(stage.samples_per_second)} samples/s"
        rate += " (from a guessed count)" if rate and stage.samples_are_guessed else ""
        ending = "" if stage.status == "completed" else f", {stage.status}"
        named.append(f"{stage.stage} {duration(stage.wall_seconds)}{rate}{ending}")
    if named:
        earlier = len(report.stages) - len(shown)
        yield "Stages", (f"{earlier} earlier, then " if earlier else "") + "; ".join(named)


def _endings(report: Figures, limit: int | None) -> Iterator[tuple[str, str]]:
    attempts = report.attempts
    endings = [
        phrases.ending_in_words(attempt.cause) + (f" in attempt {number}" if attempts[1:] else "")
        for number, attempt in enumerate(attempts, 1)
        if attempt.cause
    ]
    if endings:
        yield "Ended when", "; ".join(endings[-(limit or 10) :])
    if failed := report.checkpoints.failed_saves:
        yield "Saves", f"{failed:,} failed, {report.checkpoints.saves:,} succeeded"


def _other_lengths(report: Figures) -> Iterator[tuple[str, str]]:
    """Yield the goodput of allocated and of elapsed time, where it tells something that the headline does
    not.
    """
    lengths = [
        ("Allocated", report.allocated_seconds, report.allocated_goodput, "while an attempt was alive"),
        ("Elapsed", report.elapsed_seconds, report.elapsed_goodput, "with every wait between attempts"),
    ]
    for label, seconds, goodput, meaning in lengths:
        if goodput and not report.interval and abs(seconds / report.wall_seconds - 1) > 0.01:
            yield label, f"goodput {goodput:.1%} of {duration(seconds)} ({meaning})"


def _labels(report: Figures) -> Iterator[tuple[str, str]]:
    if labels := report.labels:
        yield "Labels", ", ".join(f"{shortened(name)}={shortened(text)}" for name, text in labels.items())


def _attempt(attempt: AttemptFigures) -> str:
    if attempt.start_step is None or attempt.end_step is None:
        return f"{attempt.status} before its first step"
    return f"steps {attempt.start_step:,} to {attempt.end_step:,} {attempt.status}"


def _stragglers(report: Figures, limit: int | None) -> Iterator[tuple[str, str]]:
    stragglers = report.stragglers
    shown = stragglers[: limit or 10]
    named = [
        f"rank {s.rank}{' on ' + s.host if s.host else ''} "
        f"({s.cause.replace('other', 'between steps')}, "
        f"{duration(s.seconds_lost)})"
        for s in shown
    ]
    if named:
        more = len(stragglers) - len(shown)
        yield "Stragglers", ", ".join(named) + (f" and {more} more" if more else "")


def _price(report: Figures) -> Iterator[tuple[str, str]]:
    if (cost := report.cost) and cost.total is not None and cost.badput is not None:
        price = f"{cost.per_device_hour:g} a device-hour"
        text = f"{money(cost.total)} at {price}, of which badput {money(cost.badput)}"
        if cost.allocated is not None and cost.allocated < 0.99 * cost.total:
            text += f"; {money(cost.allocated)} without downtime"
        yield "Cost", text


def _findings(report: Figures, limit: int | None, width: int) -> Iterator[Line]:
    findings = report.findings
    if not findings:
        if not limit and report.steps:
            yield from wrapped(f"No findings. {step_words.what_was_examined(report)}", width, style="green")
        return
    yield Line("What to fix first", "bold")
    for place, finding in enumerate(findings[:limit], 1):
        worth = "" if not finding.seconds else f": up to {duration(finding.seconds)} to win back"
        yield from wrapped(finding.title + worth, width, f"{place:>3}. ", "bold yellow")
        yield from wrapped(finding.evidence, width, "     ")
        for cause in finding.causes[: limit or phrases.MAX_CAUSES]:
            yield from wrapped(phrases.cause_in_words(cause), width, "       * ", "cyan")
        yield from wrapped(finding.advice, width, "     -> ")
    if more := len(findings) - len(findings[:limit]):
        yield Line(f"     And {more} more: run `telemetry-callbacks report` on the folder.")


def _notes(report: Figures, brief: bool, width: int) -> Iterator[Line]:
    optional = hints(report.throughput)
    notes = [note for note in report.notes if not (brief and note in optional)]
    if report.dropped_records:
        notes.insert(0, f"{counted(report.dropped_records, 'record')} did not reach a sink or the journal.")
    shown = notes[:_NOTES_IN_BRIEF] if brief else notes
    for note in shown:
        yield from wrapped(note, width, "Note: ", "dim" if note in optional else "")
    if len(notes) > len(shown):
        yield Line(f"And {counted(len(notes) - len(shown), 'more note')} in the report.")
