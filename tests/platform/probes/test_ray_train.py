"""Runs the example on a real local Ray, and compares its figures with what Ray itself prints."""

import json
import re
import tempfile
from pathlib import Path

import pytest

from telemetry_callbacks._core.metrics import describe
from telemetry_callbacks._core.records import Pipeline
from tests.support.accounting import records
from tests.support.processes import run_python

DRIVER = """
import json, pathlib, sys, time
import numpy as np, ray, ray.train
from ray._private.internal_api import get_memory_info_reply, get_state_from_address
from examples import ray_train

ray.cloudpickle.register_pickle_by_value(ray_train)  # as in a script: data tasks then import no Lightning
out = pathlib.Path(sys.argv[1])

def spilled():
    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    return get_memory_info_reply(state).store_stats.spilled_bytes_total

def worker(config):
    import threading
    ray_train.train_on_worker(config)
    shard, rank = ray.train.get_dataset_shard("train"), ray.train.get_context().get_world_rank()
    producer = ray.get(shard._coord_actor.stats.remote()).to_summary().parents[0].num_rows_per_s
    threads = [thread.name for thread in threading.enumerate()]
    own = {"text": shard.stats(), "producer": producer, "threads": threads}
    (out / f"{rank}.json").write_text(json.dumps(own))

ray_train.start_ray()
earlier = [ray.put(np.zeros(30 * 2**20, "u1")) for _ in range(5)]  # another job's spill
del earlier
before = -1
while before != (before := spilled()):
    time.sleep(1)
ray_train.train(out, worker)
(out / "spill.json").write_text(json.dumps([before, spilled()]))
ray.shutdown()
"""

STAGES = {
    "get_ref_bundles": "In get RefBundles",
    "fetch_block": "In ray.get()",
    "block_to_batch": "In batch creation",
    "format": "In batch formatting",
    "collate": "In collate_fn",
    "finalize": "In host->device transfer",
}
TOTALS = {
    "blocked": "Total time user thread is blocked by Ray Data iter_batches",
    "training": "Total execution time for user thread",
    "first_batch": "Total time spent waiting for the first batch after starting iteration",
}


def printed(text, label):
    """The durations on that line, each as exactly as Ray prints it."""
    (line,) = re.findall(rf"\* {re.escape(label)}: (.*)", text)
    units = {"s": 1, "ms": 1e-3, "us": 1e-6}
    durations = re.findall(r"([\d.]+)([mu]?s)", line)
    return [
        pytest.approx(float(number) * units[unit], abs=0.0051 * units[unit]) for number, unit in durations
    ]


def last_figures(run, rank):
    (journal,) = [
        path
        for folder in run.glob("journal/rank-*")
        if int(folder.name[5:]) == rank
        for path in folder.glob("*.jsonl")
    ]
    values = [r for r in records(journal) if isinstance(r, Pipeline) and r.rank == rank][-1].values
    assert all(describe(key).unit for key in values)
    return {key.removeprefix("data/ray/"): value for key, value in values.items()}


def test_the_example_reports_rays_own_figures(tmp_path):
    from telemetry_callbacks import load_report

    # Ray's socket paths must be short. Without this file it would ask cloud metadata services where it is.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        output = run_python(
            "-c", DRIVER, tmp_path, env={"HOME": home, "RAY_TMPDIR": home}, timeout=280
        ).stdout

    run = tmp_path / "ray-train"
    report = load_report(run).to_dict()
    assert (report["status"], report["world_size"], report["steps"]) == ("completed", 2, 32)
    assert not [note for note in report["notes"] if "Ray" in note]
    assert any("MapBatches(make_features)" in key for key in report["input"]["ray"])
    assert (report["throughput"]["samples"], report["throughput"]["guessed"]) == (4096, [])
    ours = [last_figures(run, rank) for rank in range(2)]
    rays = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for figures, own in zip(ours, rays, strict=True):
        for stage, label in STAGES.items():
            four = [figures[f"{stage}_{statistic}_seconds"] for statistic in ("min", "max", "avg", "total")]
            assert four == printed(own["text"], label)
        for stage, label in TOTALS.items():
            assert [figures[f"{stage}_total_seconds"]] == printed(own["text"], label)
        assert (figures["rows"], figures["batches"]) == (2048, 32)
        assert "telemetry-ray" not in own["threads"]
    assert not {"spilled_bytes", "producer_rows_per_sec"} & set(ours[1])

    job = report["input"]["ray"]
    before, after = json.loads((tmp_path / "spill.json").read_text())
    assert 0 < before < after
    assert job["spilled_bytes"] == after - before
    assert 0 < job["spill_avg_gib_per_minute"] <= job["spill_peak_gib_per_minute"]
    assert job["producer_rows_per_sec"] == pytest.approx(rays[0]["producer"])
    for statistic, combine in [("min", min), ("max", max), ("total", lambda both: sum(both) / 2)]:
        key = f"blocked_{statistic}_seconds"
        assert job[key] == pytest.approx(combine([figures[key] for figures in ours]))
    assert "spill_peak_gib_per_minute" in output
