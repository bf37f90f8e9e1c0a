"""Two real Lightning ranks under torchrun."""

import shutil
import socket
from collections import Counter

import pytest

from telemetry_callbacks import load_report
from tests.session.distributed.outcome import Outcome, named
from tests.support.google_fakes import FakeLogging
from tests.support.processes import free_port, run_python
from tests.support.readback import tensorboard_scalars, wandb_history

pytestmark = pytest.mark.warm("trainers", launches=True)

for package in ("lightning", "tensorboard", "wandb", "google.cloud.logging_v2"):
    pytest.importorskip(package)


@pytest.fixture(scope="module")
def server():
    with FakeLogging() as fake:
        yield fake


@pytest.fixture(scope="module")
def fits(tmp_path_factory, server):
    folder = tmp_path_factory.mktemp("fits")
    torchrun = ["-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2", "--rdzv-backend=static"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    done = run_python(
        *torchrun, *loopback, "-m", "tests.session.distributed.lightning_fits", server.port, cwd=folder
    )
    return Outcome(folder, [done.stderr])


@pytest.mark.parametrize(
    ("run", "rank", "cause"),
    [
        ("data", 1, "data"),
        ("forward", 1, "compute"),
        ("backward", 1, "compute"),
        ("buffers-data", 1, "data"),
        ("buffers-backward", 0, "compute"),
        ("accumulation", 1, "compute"),
        ("sync-dist", 1, "compute"),
        ("intermittent", 1, "data"),
        ("barriers", 1, "data"),
        ("fsdp2-forward", 1, "compute"),
        ("fsdp2-backward", 1, "compute"),
    ],
)
def test_the_slow_rank_is_named_with_its_cause_and_cost(fits, run, rank, cause):
    report = fits.report(run)
    assert report["stragglers"] == [
        {
            "rank": rank,
            "host": socket.gethostname(),
            "cause": cause,
            "seconds_lost": fits.slept(run).lag(rank),
        }
    ]
    assert report["seconds"]["straggler_wait"] == fits.slept(run).wait()
    assert [(event["name"], event["rank"]) for event in report["events"]] == [("straggler", rank)]
    assert not any("could be timed" in note for note in report["notes"])


def test_a_healthy_job_with_a_progress_bar_accuses_nobody(fits):
    report = fits.report("healthy")
    assert (named(report), report["events"]) == ([], [])
    assert (report["status"], report["world_size"], report["steps"]) == ("completed", 2, 20)


def test_step_barriers_keep_the_wait_out_of_the_step_timer(fits):
    timers = fits.report("barriers")["timers"]
    wait, step = timers["train/step/barrier_wait"], timers["train/step"]
    assert (wait["max_rank"], wait["max_seconds"] - wait["min_seconds"]) == (0, fits.slept("barriers").lag(1))
    assert step["max_seconds"] - step["min_seconds"] < 20 * 0.03 / 3
    without = fits.report("data")["timers"]
    assert "train/step/barrier_wait" not in without
    assert without["train/step"]["max_seconds"] - without["train/step"]["min_seconds"] == fits.slept(
        "data"
    ).lag(1)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "compiled"])
def test_weights_and_compiled_graphs_are_the_same_without_the_callback(fits, kind):
    for rank in (0, 1):
        without, with_it = fits.seen(rank)[kind]
        assert with_it == without
        assert bool(with_it[1]) == (kind == "compiled")
        assert not fits.seen(rank)["patched"]
    assert fits.report(f"weights-{kind}")["steps"] == 6


def test_timers_are_matched_by_name(fits):
    timers = fits.report("sinks")["timers"]
    assert [timers[name]["ranks"] for name in "abx"] == [2, 2, 1]
    assert (timers["x"]["min_rank"], timers["x"]["max_rank"]) == (1, 1)
    assert 12 * 0.002 <= timers["a"]["min_seconds"] < timers["b"]["min_seconds"] >= 12 * 0.01


def test_each_value_arrives_exactly_once_in_each_sink(fits, server):
    board = tensorboard_scalars(fits.folder / "telemetry/sinks/tensorboard")
    rows, entries = wandb_history(fits.folder), server.payloads("telemetry_sinks")
    assert len({entry["insertId"] for entry in server.entries}) == len(server.entries)
    assert len(list(fits.folder.glob("**/offline-run-*"))) == 1
    assert board["rank"] == [(5, 0.5), (10, 0.5), (12, 0.5)]
    for key in ("rank", "learning/loss", "perf/step_time_seconds", "timers/x/max_seconds", "goodput/goodput"):
        assert max(Counter(step for step, _ in board[key]).values()) == 1
        values = pytest.approx([value for _, value in board[key]], rel=1e-5)
        assert [row[key] for row in rows if key in row] == values
        assert [entry["values"][key] for entry in entries if key in entry.get("values", {})] == values


def test_rank_zeros_journal_alone_gives_the_whole_report(fits, tmp_path):
    shutil.copytree(fits.folder / "telemetry/data", tmp_path / "alone")
    [other] = [
        folder for folder in sorted((tmp_path / "alone/journal").iterdir())[1:] if any(folder.iterdir())
    ]
    shutil.rmtree(other)
    alone = load_report(tmp_path / "alone").to_dict()
    assert alone | {"run_dir": ""} == fits.report("data") | {"run_dir": ""}
