"""Which runs are found, and what becomes of those that are dead or damaged."""

import json
import os
import random
import shutil
import uuid
from pathlib import Path

import pytest

from telemetry_callbacks import list_runs, load_report
from telemetry_callbacks._core import records as r
from telemetry_callbacks._report.fleet import listing
from tests.report.fleet.journals import HOUR, NOW, attempt
from tests.support.loops import Crash, new_process, train
from tests.support.processes import run_python
from tests.support.synthetic import write_run

pytestmark = pytest.mark.usefixtures("clock")


def names(*log_dirs):
    return sorted(row["run_name"] for row in list_runs(*log_dirs))


def test_names_may_nest_and_be_our_own_words():
    wanted = ["journal", "summary", "team", "team/a", "team/a/b/c", "team/journal-club", "wandb"]
    for name in wanted:
        attempt(name)
    Path("telemetry/diary/journal/2024").mkdir(parents=True)
    Path("telemetry/notes.txt").write_text("not a run")
    assert names() == wanted
    assert names("telemetry/team/a") == ["team/a", "team/a/b/c"]


def test_a_run_counts_once_however_many_paths_lead_to_it():
    attempt("run")
    attempt("other", log_dir="elsewhere")
    Path("telemetry/latest").symlink_to("run")
    Path("telemetry/loop").symlink_to(".")
    Path("telemetry/gone").symlink_to("nowhere")
    Path("telemetry/itself").symlink_to("itself")
    assert names("telemetry", Path("telemetry/run"), "elsewhere", ".") == ["other", "run"]
    assert names(["telemetry", "elsewhere"]) == ["other", "run"]
    assert [row["run_dir"] for row in list_runs()] == [os.path.realpath("telemetry/run")]


def test_a_folder_may_hold_several_runs(command):
    attempt("run", steps=10, began=NOW - 9 * HOUR)
    attempt("run", steps=20, began=NOW - 8 * HOUR, ending="failed")
    attempt("run", steps=30, start=20, began=NOW - 7 * HOUR)
    assert [(row["run"], row["steps"], row["attempts"]) for row in list_runs()] == [(1, 10, 1), (2, 50, 2)]
    assert "run #2" in command("runs").out


def test_many_runs_read_by_several_processes_are_the_same_rows():
    for index in range(220):
        path = attempt(f"run-{index}", steps=3 + index % 5, ending=None if index % 3 else "completed")
    path.write_bytes(b"torn")
    rows = json.loads(run_python("-m", "telemetry_callbacks", "runs", "--json").stdout)["runs"]
    assert rows == list_runs()
    assert (len(rows), rows[0]["run_name"], rows[0]["status"]) == (220, "run-219", "damaged")


def test_a_bucket_lists_like_a_folder():
    bucket = f"memory://{uuid.uuid4().hex}/logs"
    for log_dir in ("telemetry", bucket):
        attempt("team/a", log_dir=log_dir, data=9, labels={"team": "x"})
        attempt("b", log_dir=log_dir, ending=None)
    local, remote = list_runs(), list_runs(bucket)
    assert [row.pop("run_dir") for row in remote] == [f"{bucket}/b", f"{bucket}/team/a"]
    assert remote == [{key: value for key, value in row.items() if key != "run_dir"} for row in local]
    assert len(list_runs(bucket, "telemetry")) == 4


def test_dead_and_hanging_runs_stand_out(command, clock):
    attempt("alive", began=NOW - HOUR, ending=None, total_steps=400)
    attempt("hung", began=NOW - HOUR, ending=None, more=[r.Event(0, 100, "hang", "No progress.")])
    attempt("recovered", began=NOW - HOUR, ending=None, more=[r.Event(0, 40, "hang", "No progress.")])
    attempt("dead", began=NOW - 4 * HOUR, ending=None)
    attempt("resumed", ending=None)
    attempt("resumed", start=100, began=NOW - 40 * HOUR)
    rows = {row["run_name"]: row for row in list_runs()}
    assert {name for name, row in rows.items() if row["never_ended"]} == {"dead"}
    assert {name for name, row in rows.items() if row["hanging"]} == {"hung"}
    assert (rows["alive"]["status"], rows["alive"]["progress"]) == ("running", 0.25)
    text = command("runs").out
    assert "dead: It never ended. Its last sign of life was 3.0 h ago, at step 100." in text
    assert "KILLED" in text and "HANGING" in text
    clock.sleep(60)
    assert sum(row["never_ended"] for row in list_runs()) == 4


def test_each_kind_of_damage_is_a_row_with_its_reason(command):
    attempt("sound")
    attempt("empty").write_bytes(b"")
    attempt("junk").write_bytes(b"\xff\xfe\x00 not JSON\n")
    attempt("newer").write_text('{"type":"start","version":99}\n')
    attempt("absurd", devices=1e200)
    shutil.rmtree(attempt("missing").parent)
    Path("telemetry/missing/journal/rank-00001").mkdir()
    (folder := attempt("folder")).unlink()
    folder.mkdir()
    fleet = command("runs", "--json").json
    reasons = {row["run_name"]: row["reason"] for row in fleet["runs"] if row["status"] == "damaged"}
    assert "Upgrade telemetry-callbacks" in reasons.pop("newer")
    assert reasons == {
        "empty": "Its journal is empty.",
        "junk": "Its journal has no readable first line.",
        "absurd": "Its journal claims more device time than any cluster has.",
        "missing": "Rank zero's journal is missing.",
        "folder": "It cannot be read: Is a directory.",
    }
    assert (fleet["device_seconds"], fleet["statuses"]) == (HOUR, {"damaged": 6, "completed": 1})
    assert command("runs", "--last", "1m").out.count("DAMAGED") == 6


def test_partial_damage_is_said_beside_the_figures():
    attempt("attempt", ending="failed").write_text("junk")
    attempt("attempt", start=100)
    with attempt("lines").open("a") as file:
        file.write("junk\n")
    with attempt("torn", ending=None).open("a") as file:
        file.write('{"type":"ste')
    assert {row["run_name"]: (row["status"], row["reason"]) for row in list_runs()} == {
        "attempt": ("completed", "The journal of attempt 1 has no readable first line, and is left out."),
        "lines": ("completed", "Skipped 1 damaged line in its journal."),
        "torn": ("killed", None),
    }


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() == 0, reason="root may read anything")
def test_a_folder_that_may_not_be_read_is_a_row():
    attempt("sound")
    attempt("private/run")
    os.chmod("telemetry/private", 0)
    try:
        rows = list_runs()
    finally:
        os.chmod("telemetry/private", 0o700)
    assert [(row["run_name"], row["reason"]) for row in rows] == [
        ("private", "It cannot be read: Permission denied."),
        ("sound", None),
    ]


def test_wrong_places_are_refused_by_name(command, monkeypatch):
    assert "no ./telemetry" in command("runs", expect=2).err
    assert "no such file or folder" in command("runs", "typo", expect=2).err
    Path("empty/a/b/c").mkdir(parents=True)
    assert "no run in empty" in command("runs", "empty", expect=2).err
    assert list_runs("empty") == []
    assert "is a file" in command("runs", attempt("run"), expect=2).err
    assert "not allowed with" in command("runs", "--json", "--csv", expect=2).err
    assert "could be a journal" in command("runs", "--html", "x.jsonl", expect=2).err
    with pytest.raises(ValueError, match="above 0"):
        list_runs(last_seconds=0)
    monkeypatch.setattr(listing, "MAX_OTHER_FOLDERS", 3)
    assert "over 3 folders that hold no run" in command("runs", "empty", expect=2).err


def damage(dice, path):
    content = path.read_bytes()
    at, lines = dice.randrange(len(content) + 1), content.splitlines(keepends=True)
    digits = [index for index, byte in enumerate(content) if 48 <= byte <= 57] or [0]
    digit = dice.choice(digits)
    extreme = dice.choice([b"9" * 18, b"9" * 40, b"-1", b"0", b"1e308", b"e-320", b"null", b'"nan"'])
    outcomes = [
        content[:at],
        content[at:],
        content[:at] + dice.randbytes(8) + content[at + 8 :],
        content[:at] + bytes(len(content) - at),
        content[:digit] + extreme + content[digit + 1 :],
        content[:digit] + b"%d" % dice.randrange(10) + content[digit + 1 :],
        b"".join(dice.sample(lines, len(lines))),
        b"".join(line for line in lines if dice.random() < 0.7),
        content * 2,
        None,
    ]
    path.unlink() if (outcome := dice.choice(outcomes)) is None else path.write_bytes(outcome)


def test_no_damage_ends_the_listing_or_changes_another_row(command, clock):
    train(clock, [1] * 30, fetch=0.5, error=Crash(), log_dir="models")
    new_process(clock, 5)
    train(clock, [1] * 30, start=20, log_dir="models")
    write_run("models", steps=200, world_size=2, kills=(130,), straggler=1, price=2.0, peer_journals=True)
    models = sorted(Path("models").iterdir())
    shutil.copytree(models[0], "telemetry/sound")
    (sound,) = list_runs()
    for seed in range(int(os.environ.get("FUZZ_CASES", 200))):
        dice = random.Random(seed)
        folder = Path(shutil.copytree(dice.choice(models), f"telemetry/{seed}"))
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        for path in dice.sample(files, dice.randint(1, 2)):
            damage(dice, path)
    fleet = command("runs", "--json", "--by", "status", "--html", "page.html").json
    json.dumps(fleet, allow_nan=False)
    assert {row["run_dir"] for row in fleet["runs"]} == {
        str(f.absolute()) for f in Path("telemetry").iterdir()
    }
    assert sound in fleet["runs"]
    assert sum(fleet["seconds"].values()) == pytest.approx(fleet["device_seconds"])
    for row in fleet["runs"]:
        if row["status"] == "damaged":
            assert row["reason"] and "failed with" not in row["reason"], row
        else:
            report = load_report(row["run_dir"], run=row["run"]).to_dict()
            assert (row["status"], row["seconds"]) == (report["status"], report["seconds"]), row["run_dir"]
    assert command("runs").out and command("runs", "--csv").out
