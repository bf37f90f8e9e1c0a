"""Ray's real statistics objects, without a cluster."""

import threading
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.data._internal.stats import DatasetStats

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._core.metrics import describe
from telemetry_callbacks._platform.probes import ray_data
from telemetry_callbacks._platform.probes.ray_cluster import Spill
from telemetry_callbacks._platform.probes.ray_data import RayDataProbe

GIB = 2**30


def statistics(*fetches):
    stats = DatasetStats(metadata={}, parent=None)
    for seconds in fetches:
        stats.iter_get_s.add(seconds)
        stats.iter_batches_total += 1
    return stats


def fetch_figures(avg, shortest, longest, total, batches):
    figures = {"avg": avg, "min": shortest, "max": longest, "total": total}
    return {"data/ray/batches": batches} | {
        f"data/ray/fetch_block_{k}_seconds": v for k, v in figures.items()
    }


def test_stages_that_have_not_run_are_absent():
    notes = []
    probe = RayDataProbe(SimpleNamespace(_iter_stats=statistics(1, 3)), Guard(notes.append), job_wide=False)
    assert probe.sample() == probe.sample() == fetch_figures(2, 1, 3, 4, 2)
    assert all(describe(key).unit for key in probe.sample())
    assert not notes


def test_a_renamed_attribute_costs_one_figure_and_a_note():
    stats, notes = statistics(1), []
    del stats.iter_user_s
    probe = RayDataProbe(SimpleNamespace(_iter_stats=stats), Guard(notes.append), job_wide=False)
    assert probe.sample() == probe.sample() == fetch_figures(1, 1, 1, 1, 1)
    assert len(notes) == 1
    assert "training" in notes[0]


def test_something_else_gives_a_note():
    notes = []
    assert RayDataProbe([1, 2], Guard(notes.append), job_wide=False).sample() == {}
    assert "list" in notes[0]


def test_an_unsplit_datasets_passes_add_up_even_between_samples():
    class Dataset:
        stats = statistics()

        def _raw_stats(self):
            return self.stats

        def _execute_to_iterator(self, stats):
            self.stats = stats

    dataset = Dataset()
    probe = RayDataProbe(SimpleNamespace(_base_dataset=dataset), Guard(), job_wide=False)
    cached = statistics(2, 2)
    for stats in statistics(1), statistics(7), cached, cached:
        dataset._execute_to_iterator(stats)
    assert probe.sample() == probe.sample() == fetch_figures(3, 1, 7, 12, 4)
    probe.close()
    assert "_execute_to_iterator" not in vars(dataset)


def test_spill_counts_from_the_first_reading_and_skips_resets():
    spill = Spill()
    assert spill.add(0, 50 * GIB) == {}
    for at, total in [(60, 53), (120, 1), (240, 1)]:
        figures = spill.add(at, total * GIB)
    assert list(figures.values()) == pytest.approx([3 * GIB, 1, 3])
    # A burst just before the last reading is no sustained rate.
    assert spill.add(240.01, 2 * GIB)["data/ray/spill_peak_gib_per_minute"] == pytest.approx(6)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.tuples(st.floats(0.01, 100), st.integers(0, GIB)), min_size=1))
def test_spill_totals_and_rates_agree(intervals):
    spill, at, total = Spill(), 0.0, 0
    spill.add(at, total)
    for seconds, grown in intervals:
        at, total = at + seconds, total + grown
        spilled, average, peak = spill.add(at, total).values()
    assert (spilled, average) == pytest.approx((total, total / GIB / at * 60))
    assert average <= peak <= max(grown / GIB / seconds * 60 for seconds, grown in intervals) * 1.000001


def test_a_cluster_that_hangs_gets_one_call_and_holds_nothing_up(monkeypatch):
    release, calls = threading.Event(), []
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr(ray_data, "_WAIT_SECONDS", 0.2)
    monkeypatch.setattr(ray_data, "SpillReader", lambda: lambda: (calls.append(1), release.wait(60), {})[2])
    monkeypatch.setattr(ray_data, "producer_throughput", lambda dataset: 1 / 0)
    notes = []
    probe = RayDataProbe(SimpleNamespace(_iter_stats=statistics(1)), Guard(notes.append), job_wide=True)
    began = time.monotonic()
    assert probe.sample() == probe.sample(final=True) == fetch_figures(1, 1, 1, 1, 1)
    probe.close()
    assert time.monotonic() - began < 30
    release.set()
    assert calls == [1]
    assert notes == ["Reading Ray Data's producer throughput failed with ZeroDivisionError."]


def test_no_cluster_is_started():
    import ray

    guard = Guard()
    RayDataProbe(SimpleNamespace(_iter_stats=statistics()), guard, job_wide=True).sample()
    assert not ray.is_initialized()
    assert not guard.faults
