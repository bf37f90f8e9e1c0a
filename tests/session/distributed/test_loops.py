"""Hand-written loops on four real ranks, two to a host."""

import re

import pytest

from tests.session.distributed.outcome import named, run_ranks

pytestmark = pytest.mark.warm("torch")

JOBS = ("four_ranks", "user_barrier", "ddp", "wrong_clock", "late_start", "blocked_sink", "hangs")


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("loops"), 4, "-m", "tests.session.distributed.loops", *JOBS)


def events(loops, run, name):
    return [record for record in loops.seen()[run] if record.get("name") == name]


def test_rank_two_of_four_is_slow_in_its_loader(loops):
    report, slept = loops.report("loader"), loops.slept("loader")
    assert report["stragglers"] == [
        {"rank": 2, "host": "node1", "cause": "data", "seconds_lost": slept.lag(2)}
    ]
    assert report["seconds"]["straggler_wait"] == slept.wait()
    assert report["seconds"]["data_loading"] == slept.data()
    assert report["timers"]["train/data"]["max_rank"] == 2


def test_a_slow_rank_is_announced_once(loops):
    [event] = events(loops, "loader", "straggler")
    assert event["message"].startswith("Straggler: rank 2 on node1 is slow in data")
    assert event["message"] in loops.logs[0]
    assert not any("Straggler" in log for log in loops.logs[1:])


@pytest.mark.parametrize(
    ("run", "slow"),
    [
        ("two-slow", [(1, "data"), (3, "compute")]),
        ("one-off", [(3, "compute")]),
        ("untimed", [(2, "data")]),
        ("user-barrier", [(1, "compute")]),
        ("ddp", [(1, "compute")]),
    ],
)
def test_slow_ranks_are_named(loops, run, slow):
    report, slept = loops.report(run), loops.slept(run)
    assert named(report) == slow
    assert [straggler["seconds_lost"] for straggler in report["stragglers"]] == [
        slept.lag(straggler["rank"]) for straggler in report["stragglers"]
    ]
    assert report["seconds"]["straggler_wait"] == slept.wait()
    assert any("could be timed" in note for note in report["notes"]) == (run == "untimed")


def test_a_healthy_job_accuses_nobody(loops):
    report = loops.report("healthy")
    assert (named(report), report["events"]) == ([], [])


def test_two_hosts_give_two_host_records(loops):
    assert loops.report("healthy")["hardware"]["hosts"] == ["node0", "node1"]
    samples = {(r["host"], r["rank"]) for r in loops.seen()["healthy"] if r["kind"] == "system"}
    assert samples == {("node0", "0"), ("node1", "2")}


def test_a_compiled_ddp_model_keeps_its_weights_and_graphs_and_no_hook(loops):
    for rank in range(4):
        seen = loops.seen(rank)
        assert seen["compiled"] == seen["compiled-off"]
        assert seen["compiled"][1] > 0 == seen["ddp"][2]


def test_a_wrong_wall_clock_moves_no_duration(loops):
    report = loops.report("wrong-clock")
    assert 0.4 <= report["wall_seconds"] <= loops.seen()["wrong-clock-seconds"] + 0.5
    assert report["timers"]["train/step"]["ranks"] == 4


def test_a_late_rank_is_padded_with_startup(loops):
    report = loops.report("late-start")
    assert report["wall_seconds"] > 2
    # The others wait for rank zero inside their first step, and it alone is padded.
    slept = loops.slept("before-late-start")
    assert report["seconds"]["startup"] == pytest.approx(slept.lag(0).expected / 4, rel=0.15)
    assert named(report) == []


def test_a_sink_blocked_in_open_costs_one_warning(loops):
    report = loops.report("blocked-sink")
    assert (report["status"], report["steps"], report["timers"]["train/step"]["ranks"]) == (
        "completed",
        12,
        4,
    )
    assert loops.logs[0].count("Blocked sink") == 1


def test_a_hang_names_the_rank_behind_and_ends_nothing(loops):
    [verdict] = events(loops, "hang", "hang_ranks")
    assert re.sub(r"call \d+", "call N", verdict["message"]) == (
        "Hang: no progress for 1.5 s. Behind: rank 2, at step 3 in data_loading. "
        "Waiting: ranks 0, 1, 3, at step 3 in a collective. "
        "Pending: all_reduce([1]), call N of group 0 on ranks 0, 1, 3."
    )
    assert verdict["message"] in loops.logs[0]
    assert loops.seen()["hang-calls"] == [verdict["message"]]
    assert loops.seen(2)["hang-calls"] == [
        "Hang: rank 2 has made no progress for 1.5 s, at step 3 in data_loading."
    ]
    assert "in stuck_in_loader" in loops.logs[2] and "in all_reduce" in loops.logs[1]
    [journal] = sorted((loops.folder / "telemetry/hang/journal").iterdir())[2].iterdir()
    assert "in stuck_in_loader" in journal.read_text()
    assert (loops.report("hang")["status"], loops.report("hang")["steps"]) == ("completed", 6)


def test_a_hang_that_only_another_rank_reports_gets_a_verdict(loops):
    [verdict] = events(loops, "lone-hang", "hang_ranks")
    assert (
        "Stuck: rank 2, at step 3 in data_loading. No hang was reported by ranks 0, 1, 3"
        in verdict["message"]
    )
    assert loops.seen()["lone-hang-calls"] == [verdict["message"]]
