"""A summary is only a cache: whatever becomes of it, the journal gives the same answer."""

import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from telemetry_callbacks import load_report
from telemetry_callbacks._cli.locating import reader as reader_of
from telemetry_callbacks._core import row_math
from telemetry_callbacks._journal import peer_stamps, reader, storage, summaries, summary
from telemetry_callbacks._journal.intervals import totals_between
from telemetry_callbacks._journal.loading import fold, open_run
from telemetry_callbacks._ledger.attempt import Attempt, Listener
from telemetry_callbacks._ledger.curve import starts
from telemetry_callbacks._ledger.series import stretches
from telemetry_callbacks._ledger.state import dump_state, load_state
from telemetry_callbacks._report.build import report_from_records, report_on
from telemetry_callbacks._report.html.charts import chart_data
from telemetry_callbacks._report.html.series import read_series
from tests.support.long_runs import Job, write_attempt
from tests.support.synthetic import EPOCH, write_run

RUN = Path("run")


@pytest.fixture
def small_tails(monkeypatch):
    monkeypatch.setattr(summaries, "TAIL_BYTES", 6000)
    monkeypatch.setattr(reader, "_SEEK_BYTES", 3000)
    monkeypatch.setattr(storage, "_CHUNK_BYTES", 4000)


@pytest.fixture
def bytes_read(monkeypatch):
    """Of journals."""
    sizes, read = [], storage.read

    def counted(location, *span):
        content = read(location, *span)
        sizes.append(len(content) if location.endswith(".jsonl") else 0)
        return content

    monkeypatch.setattr(storage, "read", counted)
    return sizes


def answers(folder):
    report = load_report(folder)
    return report.to_dict() | {"run_dir": None}, chart_data(
        read_series(report._figures, report._run, report._account), report._account, False
    )


def answers_from_journals_alone(folder):
    shutil.rmtree("bare", ignore_errors=True)
    shutil.copytree(folder / "journal", "bare/journal")
    return answers("bare")


def figures_of_a_plain_fold(folder):
    run = open_run(str(folder), EPOCH * 2)
    return report_from_records("run", [list(source.records()) for source in run.sources], []).to_dict()


def spoil(path, dice):
    content, roll = path.read_bytes(), dice.random()
    if roll < 0.3:
        path.unlink()
    elif roll < 0.55:
        path.write_bytes(content[: dice.randrange(len(content) + 1)])
    elif roll < 0.8 and content:
        index = dice.randrange(len(content))
        path.write_bytes(content[:index] + bytes([content[index] ^ 4]) + content[index + 1 :])
    else:
        path.write_bytes(dice.choice(sorted(path.parent.iterdir())).read_bytes())


@pytest.mark.parametrize("seed", range(8))
def test_a_run_that_is_read_as_it_grows_gives_what_its_journals_give(seed, small_tails, monkeypatch):
    dice, origin, first = random.Random(seed), EPOCH, 0
    for number in range(1, dice.randint(2, 3) + 1):
        hosts, version = dice.choice([1, 3]), dice.choice([1, 2])
        job = Job(hosts, min(hosts, 2), 4, dice.choice([5, 20]), 30, version=version, stall_every=53)
        steps = dice.randint(40, 220)
        path = write_attempt(RUN, job, number, origin, first, steps, dice.choice([None, None, "failed"]))
        content = path.read_bytes()
        for size in [*sorted(dice.sample(range(2000, len(content)), 2)), len(content)]:
            path.write_bytes(content[:size])
            with monkeypatch.context() as patch:
                if dice.random() < 0.7:
                    patch.setattr("telemetry_callbacks._journal.runs.is_over", lambda *_: False)
                load_report(RUN)
            for stored in sorted(RUN.glob("summary/*")):
                if dice.random() < 0.15:
                    spoil(stored, dice)
        figures, charts = answers(RUN)
        assert (figures, charts) == answers_from_journals_alone(RUN)
        plain = figures_of_a_plain_fold(RUN)
        for key in ("seconds", "attempts", "step_time", "hardware", "timers", "findings"):
            assert figures[key] == plain[key]
        origin, first = origin + 2 * steps + 200, dice.randint(0, first + steps)
    assert list(RUN.glob("summary/*"))


def test_a_stored_attempt_lacks_nothing():
    write_attempt(RUN, Job(3, 2, 4), 1, EPOCH, 0, 133)
    [source] = open_run(str(RUN), EPOCH).sources
    attempt = Attempt(source.start)
    for record in source.records():
        attempt.add(record)
    restored = load_state(dump_state(attempt), Attempt)
    assert {name: getattr(restored, name) for name in vars(attempt)} == vars(attempt)


def test_a_second_reading_and_a_restart_read_a_short_tail(bytes_read):
    size = write_attempt(RUN, Job(2, 2, 20), 1, EPOCH, 0, 9000).stat().st_size
    before = answers(RUN)
    assert sum(bytes_read) > size > 3e6
    bytes_read.clear()
    assert answers(RUN) == before
    assert sum(bytes_read) < 50_000
    bytes_read.clear()
    assert load_report(RUN, last_seconds=3600).to_dict()["wall_seconds"] == pytest.approx(3600)
    assert sum(bytes_read) < size / 5
    bytes_read.clear()
    write_attempt(RUN, Job(2, 2, 20), 2, EPOCH + 10_000, 8500, 10, "completed")
    after = answers(RUN)
    assert sum(bytes_read) < size / 4
    assert after == answers_from_journals_alone(RUN)
    assert after[0]["seconds"]["lost_progress"] == pytest.approx(500, rel=0.01)
    assert len(list(RUN.glob("summary/*"))) == 1


def test_a_refresh_reads_only_the_news_even_where_nothing_can_be_stored(bytes_read):
    path = write_attempt(RUN, Job(1, 1, 20), 1, EPOCH, 0, 3000)
    (RUN / "summary").write_text("in the way, even for root")
    content, memory = path.read_bytes(), summaries.Summaries(str(RUN))
    for size in (-9000, -6000, -3000):
        path.write_bytes(content[:size])
        bytes_read.clear()
        figures = report_on(open_run(str(RUN), EPOCH + 3030, summaries=memory)).to_dict()
    assert sum(bytes_read) < 40_000 < len(content) / 20
    assert figures["seconds"] == load_report(RUN).to_dict()["seconds"]


def test_a_summary_of_another_release_or_a_rewritten_journal_is_not_used(
    small_tails, monkeypatch, bytes_read
):
    path = write_attempt(RUN, Job(1, 1, 4), 1, EPOCH, 0, 400)
    load_report(RUN)
    monkeypatch.setattr(summary, "_layout", lambda: 1)
    bytes_read.clear()
    load_report(RUN)
    assert sum(bytes_read) >= path.stat().st_size
    path.write_bytes(path.read_bytes().replace(b'"other":[420]', b'"other":[999]'))
    assert answers(RUN) == answers_from_journals_alone(RUN)


def test_journals_of_other_ranks_that_come_late_are_taken_in(small_tails):
    folder = write_run(".", steps=2000, world_size=3, straggler=2, peer_journals=True)
    [own] = folder.glob("journal/rank-00000/*")
    lines = own.read_bytes().replace(b'"exchange":true', b'"exchange":false').splitlines(keepends=True)
    own.write_bytes(b"".join(line for line in lines if b'"reduced"' not in line and b'"ranks"' not in line))
    os.rename(folder / "journal/rank-00002", "away")
    assert load_report(folder).to_dict()["stragglers"] == []
    os.rename("away", folder / "journal/rank-00002")
    assert [straggler["rank"] for straggler in load_report(folder).to_dict()["stragglers"]] == [2]
    assert answers(folder) == answers_from_journals_alone(folder)


def unreduced_run():
    """Two ranks that met in no store, so that a report needs both journals. Rank 1 is slow."""
    folder = write_run(".", steps=2000, world_size=2, straggler=1, peer_journals=True)
    [own], [other] = (list(folder.glob(f"journal/rank-0000{rank}/*")) for rank in range(2))
    lines = own.read_bytes().replace(b'"exchange":true', b'"exchange":false').splitlines(keepends=True)
    own.write_bytes(b"".join(line for line in lines if b'"reduced"' not in line and b'"ranks"' not in line))
    return folder, other


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("so_far", ["half", "lines", "empty", "zeros", "absent"])
def test_a_journal_that_is_still_being_copied_leaves_no_stale_answer(
    small_tails, monkeypatch, so_far, is_wide
):
    if is_wide:
        monkeypatch.setattr(peer_stamps, "_ALL_WATCHED_RANKS", 1)
    folder, other = unreduced_run()
    whole, watching = other.read_bytes(), reader_of(str(folder.absolute()), None)
    half = whole[: len(whole) // 2]
    other.write_bytes(
        {"half": half, "lines": half[: half.rindex(b"\n") + 1], "zeros": half.ljust(len(whole), b"\0")}.get(
            so_far, b""
        )
    )
    if so_far == "absent":
        other.unlink()
    assert load_report(folder).to_dict()["stragglers"] == watching().to_dict()["stragglers"] == []
    other.write_bytes(whole)
    for report in (watching(), load_report(folder)):
        assert [straggler["rank"] for straggler in report.to_dict()["stragglers"]] == [1]
    assert answers(folder) == answers_from_journals_alone(folder)


def test_a_later_attempt_does_not_make_an_earlier_one_be_read_again(small_tails, bytes_read):
    folder, other = unreduced_run()
    before = answers(folder)
    for rank in range(2):
        (other.parents[1] / f"rank-0000{rank}/attempt-0002-ab.jsonl").write_text("just begun")
    bytes_read.clear()
    assert answers(folder) == before
    assert sum(bytes_read) < other.stat().st_size / 2


@pytest.mark.parametrize("summarised", ["at its end", "while it ran", "while it still runs"])
def test_damage_in_the_middle_of_a_journal_is_noticed(small_tails, monkeypatch, summarised):
    path = write_attempt(RUN, Job(1, 1, 20), 1, EPOCH, 0, 3000, "completed")
    content = path.read_bytes()
    if summarised == "while it still runs":
        monkeypatch.setattr("telemetry_callbacks._journal.runs.is_over", lambda *_: False)
    with monkeypatch.context() as patch:
        if summarised != "at its end":
            path.write_bytes(content[:-20_000])
            patch.setattr("telemetry_callbacks._journal.runs.is_over", lambda *_: False)
        assert load_report(RUN).to_dict()["skipped_lines"] <= 1
    middle = len(content) // 3
    path.write_bytes(content[:middle] + bytes(1 << 16) + content[middle + (1 << 16) :])
    assert answers(RUN) == answers_from_journals_alone(RUN)
    assert any("lacks" in note for note in answers(RUN)[0]["notes"])


def test_a_copied_run_is_checked_once_and_not_folded_again(small_tails, bytes_read, monkeypatch):
    size = write_attempt(RUN, Job(1, 1, 20), 1, EPOCH, 0, 3000, "completed").stat().st_size
    before = answers(RUN)
    shutil.copytree(RUN, "copy", copy_function=shutil.copyfile)
    monkeypatch.setattr(Attempt, "add", None)
    assert answers("copy") == before
    bytes_read.clear()
    assert answers("copy") == before
    assert sum(bytes_read) < size / 10


class EveryStretch(Listener):
    def __init__(self, start, rules):
        self.position, self.rules, self.stretches = start, rules, []

    def rows(self, block):
        self.stretches += [each for row in self.rules.stretches(block, self.position) for each in row]
        self.position += row_math.length(block)


@pytest.mark.parametrize(("hosts", "room_for_stalls"), [(1, 4096), (2, 4096), (2, 3)])
def test_an_interval_is_exact_to_the_microsecond(hosts, room_for_stalls, small_tails, monkeypatch):
    monkeypatch.setattr(stretches, "_MAX_LONG_ROWS", room_for_stalls)
    job = Job(hosts, 1, 4, 20, 100, stall_every=71)
    write_attempt(RUN, job, 1, EPOCH, 0, 757)
    write_attempt(RUN, job, 2, EPOCH + 1200, 600, 300, "completed")
    report, truth = load_report(RUN), []
    for source, (breakdown, start) in zip(report._run.sources, starts(report._account), strict=True):
        heard = EveryStretch(start, breakdown.rules)
        if (open_row := fold(source, listener=heard).open_row) is not None:
            heard.rows(open_row)
        truth += [("downtime", start - breakdown.downtime_before, start), *heard.stretches]
    dice = random.Random(0)
    for _ in range(25):
        since, until = sorted(dice.randrange(truth[0][1] - 10**7, truth[-1][2] + 10**7) for _ in range(2))
        expected = Counter()
        for category, first, last in truth:
            expected[category] += max(0, min(last, until) - max(first, since))
        assert totals_between(report._run, report._account, since, until) == +expected
