"""What keeps rank zero's journal small: names spelt once, and other hosts' samples merged."""

import json
import math
import random

import pytest
from msgspec.structs import replace

from telemetry_callbacks._core import records as r
from telemetry_callbacks._journal import codec
from telemetry_callbacks._journal.reader import records_near
from telemetry_callbacks._journal.storage import journal_files
from telemetry_callbacks._ledger.reduction.hosts import HostSamples
from telemetry_callbacks._report.build import report_from_records
from tests.support.accounting import records
from tests.support.long_runs import SECOND, Job, attempt_records, host_sample, write_attempt

JOB = Job(hosts=3, gpus=2, metrics=30)
NAME = b"layer_7/activation_norm"


def test_records_read_back_as_they_were_and_names_are_spelt_once():
    path = write_attempt("run", JOB, 1, 1.7e9, 0, 300, "completed")
    read = records(path)
    assert read == list(attempt_records(JOB, read[0], 0, 300, "completed"))
    # Plainly on first use, when it is not known to recur, and then on its `names` line.
    assert path.read_bytes().count(NAME) == 2
    assert all(json.loads(line)["type"] for line in path.read_bytes().splitlines())


def test_odd_names_and_values_survive_the_short_form(tmp_path):
    values = {"nan": math.nan, "up": math.inf, "half \ud800": 2.0, "values": 1.0}
    sums = r.RankSums(0, 0, timers={"a": [1, None], "b": [], "c": [0]})
    (tmp_path / "lines").write_bytes(codec.Encoder().encode([r.Scalars(0, 0, values), sums] * 3))
    *_, scalars, read_sums = records(tmp_path / "lines")
    assert math.isnan(scalars.values.pop("nan"))
    assert (scalars.values, read_sums) == ({"up": math.inf, r"half \ud800": 2.0, "values": 1.0}, sums)


def test_reading_can_begin_anywhere_and_a_lost_names_line_costs_only_a_stretch():
    path = write_attempt("run", JOB, 1, 1.7e9, 0, 3000)
    whole = records(path)
    for step in (0, 777, 1500, 2999):
        near = list(records_near(journal_files("run")[0], lambda block, step=step: block.step >= step))
        assert near == whole[-len(near) :]
        assert step - 400 < next(each.step for each in near if isinstance(each, r.Steps)) <= step
    lines = path.read_bytes().splitlines(keepends=True)
    lines.remove(next(line for line in lines if b'"names"' in line and NAME in line))
    path.write_bytes(b"".join(lines))
    assert len(whole) - 40 < len(records(path)) < len(whole)


def cluster(hosts, rounds):
    """Host 3 leaks memory, and GPU 1 of host 5 is throttled in a third of its samples."""
    dice = random.Random(0)
    for count in range(1, rounds + 1):
        samples = [host_sample(dice, host, 2, count * 10 * SECOND, count * 10) for host in range(1, hosts)]
        samples[2].values["system/process_memory_bytes"] += count * 4e7
        samples[4].devices[1].values["throttled"] = float(count % 3 == 0)
        yield samples


def report_of(samples, rounds):
    head = [r.Start(2, "run", "a", 1.7e9), r.Begin(0), r.Steps(0, 0, [SECOND] * 10 * rounds)]
    return report_from_records("run", [[*head, *samples]], []).to_dict()


def test_merged_samples_give_the_same_hardware_figures_and_findings():
    merger, every, merged = HostSamples(), [], []
    for samples in cluster(16, 400):
        every += samples
        merged += [*merger.next_round(), *(due for sample in samples for due in merger.add(sample))]
    assert len([sample for sample in merged if sample.step > 2000]) == pytest.approx(110, abs=16)
    exact, brief = report_of(every, 400), report_of(merged + merger.finish(), 400)
    assert brief["hardware"]["hosts"] == exact["hardware"]["hosts"]
    assert brief["hardware"]["energy_joules"] == exact["hardware"]["energy_joules"]
    for key, reading in exact["hardware"]["readings"].items():
        assert brief["hardware"]["readings"][key] == reading | {
            "mean": pytest.approx(reading["mean"], rel=1e-4)
        }
    found = {finding["category"]: finding["evidence"] for finding in brief["findings"]}
    assert "node-3" in found["memory_creep"]
    assert "GPU 1 of node-5 in 33%" in found["throttling"]


def test_what_may_be_a_hosts_last_sample_is_kept_whole():
    merger = HostSamples()
    for samples in cluster(16, 203):
        merger.next_round()
        for sample in samples:
            merger.add(sample)
    full = replace(samples[0], values=samples[0].values | {"system/memory_percent": 97.0})
    assert merger.add(full)[-1] == full
    due = []
    for _ in range(4):
        due += merger.next_round()
        merger.add(samples[0])
    assert samples[1] in due
