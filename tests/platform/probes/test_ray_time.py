"""Ray's real reporter and statistics, without a cluster."""

from types import SimpleNamespace

import ray.train
from ray.data._internal.stats import DatasetStats
from ray.train import report as imported_before_the_fit
from ray.train.v2._internal.execution import train_fn_utils

from telemetry_callbacks import Telemetry
from telemetry_callbacks._platform.probes import ray_data
from tests.support.accounting import exactly, quiet, report, spent


def test_the_upload_of_a_checkpoint_is_part_of_its_save(clock, monkeypatch, tmp_path):
    class Uploading:
        def report(self, metrics, checkpoint=None, **_):
            clock.sleep(1 if checkpoint else 0.25)

    monkeypatch.setattr(train_fn_utils, "_train_fn_utils", Uploading())
    with Telemetry(**quiet()) as telemetry:
        for step in range(3):
            with telemetry.step(step):
                clock.sleep(2)
            with telemetry.phase("checkpoint_save"):
                clock.sleep(0.02)
            imported_before_the_fit({}, ray.train.Checkpoint.from_directory(tmp_path))
        imported_before_the_fit({"loss": 1})
    assert spent() == exactly(productive=6, checkpoint_save=3.06, other=0.25)
    assert (report()["checkpoints"]["saves"], report()["checkpoints"]["save_seconds"]) == (3, 1.02)


def test_the_cause_of_a_wait_for_blocks_is_the_slowest_operator(clock, monkeypatch):
    operators = {"ReadParquet": 2.0, "MapBatches(decode)": 40.0}
    values = {f"data/ray/operators/{name}/task_seconds": time for name, time in operators.items()}
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr(ray_data, "SpillReader", lambda: dict)
    monkeypatch.setattr(ray_data, "producer_throughput", lambda dataset: values)
    stats = DatasetStats(metadata={}, parent=None)

    def batches():
        for _ in range(20):
            clock.sleep(1)
            stats.iter_get_ref_bundles_s.add(1)
            yield [0.0] * 4

    with Telemetry(
        **quiet(ray_dataset=SimpleNamespace(_iter_stats=stats, iter_batches=batches))
    ) as telemetry:
        for step, _ in enumerate(telemetry.track(batches())):
            with telemetry.step(step):
                clock.sleep(0.1)
    [finding] = report()["findings"]
    assert [(cause["kind"], cause["name"]) for cause in finding["causes"]] == [
        ("operator", "MapBatches(decode)")
    ]
    assert "MapBatches(decode)" in finding["advice"]
