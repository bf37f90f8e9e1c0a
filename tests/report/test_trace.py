import io
import json
import shutil
from collections import Counter, defaultdict
from itertools import pairwise

import pytest

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._core import records as r
from telemetry_callbacks._report import trace
from telemetry_callbacks._report.build import report_from_records
from tests.support.synthetic import write_run


class Trace:
    """Checks what Perfetto needs: strict JSON, named tracks, and no slices that overlap."""

    def __init__(self, report):
        file = io.BytesIO()
        trace.write_trace(report, file)
        self.events = json.loads(file.getvalue(), parse_constant=pytest.fail)["traceEvents"]
        names = {(e["pid"], e["tid"]): e["args"]["name"] for e in self.events if e["name"] == "thread_name"}
        self.tracks = defaultdict(list)
        for event in self.of_kind("X"):
            assert event["ts"] >= 0 < event["dur"]
            self.tracks[names[event["pid"], event["tid"]]].append(event)
        for slices in self.tracks.values():
            assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))

    def of_kind(self, kind):
        return [event for event in self.events if event["ph"] == kind]

    def seconds(self, track):
        totals = Counter()
        for event in self.tracks[track]:
            parts = {
                k.removesuffix("_seconds"): v for k, v in event["args"].items() if k.endswith("_seconds")
            }
            totals.update(parts or {event["name"]: event["dur"] / 1e6})
        return totals


def ledger(report):
    return pytest.approx({k: v for k, v in report.to_dict()["seconds"].items() if v and k != "downtime"})


def test_a_loop_is_laid_out_as_it_ran(clock):
    with Telemetry(run_name="loop", sinks=[], print_summary=False, html_report=False) as telemetry:
        for step in range(3):
            with telemetry.step(step):
                clock.sleep(1)
            if step == 1:
                with telemetry.phase('"</script>\n'):
                    clock.sleep(2)
    (rank,) = (
        slices for name, slices in Trace(load_report(telemetry.run_dir)).tracks.items() if "Rank 0" in name
    )
    assert [(e["name"], e["ts"] / 1e6, e["dur"] / 1e6, e["args"]["step"]) for e in rank] == [
        ("productive", 0, 1, 1),
        ("productive", 1, 1, 2),
        ('custom/"</script>\\n', 2, 2, 3),
        ("productive", 4, 1, 3),
    ]


def test_attempts_downtime_and_a_track_for_each_rank():
    plan = {"steps": 400, "checkpoints": 4, "kills": (170,), "nan_steps": range(390, 400)}
    report = load_report(write_run("logs", world_size=3, straggler=2, peer_journals=True, **plan))
    found = Trace(report)
    attempts = found.tracks["Attempts"]
    assert [event["name"] for event in attempts] == ["Attempt 1: killed", "downtime", "Attempt 2: completed"]
    assert sum(event["dur"] for event in attempts) / 1e6 == pytest.approx(report.to_dict()["wall_seconds"])
    assert found.seconds("Mean of ranks") == ledger(report)
    waits = [found.seconds(f"Rank {rank} (node-0)")["collectives"] for rank in range(3)]
    assert waits == pytest.approx([10, 10, 0])
    assert [event["name"] for event in found.of_kind("i")] == ["slowdown", "non_finite_loss"]
    assert len(found.of_kind("C")) == 9  # ten windows, one of them NaN


def test_ranks_line_up_whatever_their_clocks_say_and_one_without_a_journal_has_no_track():
    folder = write_run("logs", steps=50, checkpoints=0, world_size=3, peer_journals=True)
    shutil.rmtree(folder / "journal" / "rank-00002")
    (path,) = (folder / "journal" / "rank-00001").iterdir()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    lines[0]["origin"] += 20
    lines[2]["compute"][0] -= 3_000_000  # it started three seconds late
    lines[-1]["open"]["at"] -= 3_000_000
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    tracks = Trace(load_report(folder)).tracks
    assert set(tracks) == {"Attempts", "Mean of ranks", "Rank 0 (node-0)", "Rank 1 (node-0)"}
    zero, one = tracks["Rank 0 (node-0)"], tracks["Rank 1 (node-0)"]
    assert (zero[0]["ts"], one[0]["ts"]) == (0, 3_000_000)
    assert zero[-1]["ts"] == one[-1]["ts"]


def test_past_the_limit_steps_merge_but_stalls_and_saves_stand_alone(monkeypatch):
    monkeypatch.setattr(trace, "JOB_STEPS", 2000)
    report = load_report(write_run("logs", steps=20_000, kills=(9_321,), stalls={12_345: 9}))
    found = Trace(report)
    slices = found.tracks["Rank 0 (node-0)"]
    assert len(slices) < 2200
    assert found.seconds("Rank 0 (node-0)") == ledger(report)
    assert [event["args"]["step"] for event in slices if event["name"] == "stall"] == [12_345]
    assert sum(event["name"] == "checkpoint_save" for event in slices) == 10
    lost = [event["args"] for event in slices if event["name"] == "lost steps"]
    assert lost[-1]["last_step"] == 9_321
    assert all(a["last_step"] + 1 == b["first_step"] for a, b in pairwise(lost))
    assert not any("productive_seconds" in args for args in lost)


def test_a_report_with_no_folder():
    records = [r.Start(1, "bare", "a", 1.7e9, world_size=2), r.Begin(0), r.Steps(0, 0, [1000, 1000])]
    found = Trace(report_from_records("bare", [records], []))
    assert found.seconds("Mean of ranks") == found.seconds("Rank 0") == {"productive": 0.002}
