import contextlib
import gzip
import json
import random
import time
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._core.records import Beat, Begin, End, Start, Steps
from telemetry_callbacks._interop import google_reader, text_files
from telemetry_callbacks._interop.google_reader import fetch_entries, read_entries_file
from telemetry_callbacks._interop.json_objects import json_objects
from tests.interop.google.jobs import EPOCH, Timeline, logging_sink, run_info, send


def at(seconds, key, **more):
    return {"job_name": "job", key: EPOCH + seconds, **more}


def step(count, seconds):
    return at(seconds, "step_start_time", step_count=count)


def pair(name, start, end, **more):
    return [at(start, f"{name}_start_time", **more), at(end, f"{name}_end_time", **more)]


def custom(name, start, end):
    return pair("custom_badput_event", start, end, custom_badput_event_type=name)


def save(start, seconds):
    key = "checkpoint_manager_blocking"
    return at(start, f"{key}_start_time", event_type="save", step=1, **{f"{key}_duration_secs": seconds})


def job(count, end=True):
    return [at(0, "job_start_time"), *(step(n, n) for n in range(count)), *[at(count, "job_end_time")] * end]


def read_bytes(data):
    name = "entries.gz" if data.startswith(b"\x1f\x8b") else "entries"
    with open(name, "wb") as file:
        file.write(data)
    return read_entries_file(name)


def read(entries):
    return read_bytes("\n".join(map(json.dumps, entries)).encode())


def seconds(records):
    """By category, having checked that the rows leave no gap."""
    totals, now = Counter(), 0
    for record in records:
        block = record.open if isinstance(record, (Beat, End)) else record
        if isinstance(block, Steps):
            assert block.at == now and len(block.compute) <= 1000
            columns = {"productive": block.compute, "data_loading": block.data, "other": block.other}
            parts = [(name, v) for name, c in {**columns, "straggler_wait": block.wait}.items() for v in c]
            assert all(0 <= phase.row < len(block.compute) for phase in block.phases)
            for name, micros in parts + [(phase.category, phase.duration) for phase in block.phases]:
                assert micros >= 0
                totals[name] += micros
                now += micros
    return {name: micros / 1e6 for name, micros in totals.items() if micros}


def test_a_maxtext_job():
    entries = [at(0, "job_start_time"), *pair("tpu_init", 2, 5), *pair("training_prep", 5, 15)]
    restore = {"event_type": "restore", "checkpoint_manager_duration_secs": 4}
    entries += [at(6, "checkpoint_manager_start_time", **restore), *pair("data_loading", 15, 17)]
    entries += [step(7, 18), *pair("data_loading", 18.25, 18.75), step(8, 19), save(20, 3), save(20.5, 3)]
    entries += [*custom("eval", 24, 30), *custom("sdc", 25, 26), step(9, 30), at(31, "job_end_time")]
    run = read(entries)

    [records] = run.attempts
    assert [type(record) for record in records] == [Start, Begin, Steps, End]
    assert (run.name, records[0].origin, records[1].step, records[-1].open.step) == ("job", EPOCH, 7, 10)
    assert seconds(records) == {
        "startup": 2,
        "device_init": 3,
        "training_preparation": 6,
        "checkpoint_restore": 4,
        "data_loading": 2,
        "other": 1,
        "productive": 3.5,
        "checkpoint_save": 3.5,
        "custom/eval": 5,
        "custom/sdc": 1,
    }
    assert "500 ms" in run.notes[0]


@pytest.mark.parametrize(("restart", "productive"), [(60, 10), (9.5, 9.5)])
def test_the_last_step_before_a_crash_is_typical(restart, productive):
    again = [at(restart, "job_start_time"), step(5, 70), step(6, 71), at(72, "job_end_time")]
    first, second = read(job(10, end=False) + again).attempts
    assert isinstance(first[-1], Beat) and first[-1].open.step == 10
    assert seconds(first) == {"productive": productive}
    assert second[1].step == 5 and second[-1].status == "completed"


def test_a_crash_before_the_first_step():
    entries = [at(-50, "job_start_time"), *pair("tpu_init", -49, -45), at(-44, "training_prep_start_time")]
    first, _ = read(entries + job(3)).attempts
    assert seconds(first) == {"startup": 1, "device_init": 4, "other": 1}


def test_sparse_and_repeated_step_numbers_are_no_restarts():
    sparse = read([entry for entry in job(50) if entry.get("step_count", 0) % 10 == 0])
    repeated = read(job(50) + [step(n, n + 0.5) for n in range(50)])
    for run in (sparse, repeated):
        [records] = run.attempts
        assert (seconds(records), records[-1].open.step, len(run.notes)) == ({"productive": 50}, 50, 1)


def test_missing_start_entries():
    run = read([step(0, 0), step(1, 1), step(2, 2), step(1, 10), step(2, 11)])
    assert [seconds(records) for records in run.attempts] == [{"productive": 3}, {"productive": 2}]


def test_the_newest_job_and_run_are_taken():
    older = [{**entry, "job_name": "other"} for entry in job(5)]
    run = read([*older, *job(3), at(100, "job_start_time"), step(0, 100), at(102, "job_end_time")])
    assert (run.name, [seconds(records) for records in run.attempts]) == ("job", [{"productive": 2}])
    assert len(run.notes) == 2


FORMS = ["entries", "array", "gcloud", "utf-16", "gzip", "warning", "noisy lines", "two exports", "two BOMs"]
FORMS += ["jq", "jq -j", "array then lines", "API pages"]
WARNING = "WARNING: Python 3.8 is [deprecated].\n[notice] Run: gcloud components update\n---\n```\n"


@pytest.mark.parametrize("form", FORMS)
def test_any_form_order_and_repeats(form, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_LENGTH", 5000)
    payloads = job(2500) + custom('tricky"},{"', 1.25, 1.5) + [save(2200.5, 0.25)]
    expected = read(payloads)
    payloads += payloads[::7]
    random.Random(0).shuffle(payloads)
    entries = [{"insertId": "a", "jsonPayload": p, "x": [{}, {"y": "}, {"}]} for p in payloads]
    entries.append({"textPayload": "something else"})
    lines = "\r\n".join(map(json.dumps, entries))
    halves = entries[:1000], entries[1000:]
    exports = [json.dumps(half, indent=2) for half in halves]
    data = {
        "warning": (WARNING + json.dumps(entries, indent=2) + "\n" + WARNING).encode(),
        "noisy lines": (WARNING + lines.replace("\n", "\n" + WARNING, 100)).encode(),
        "two exports": "".join(["[]\n", *exports]).encode(),
        "two BOMs": b"".join(export.encode("utf-8-sig") for export in exports),
        "jq": "\n".join(json.dumps(entry, indent=2) for entry in entries).encode(),
        "jq -j": "".join(map(json.dumps, entries)).encode(),
        "array then lines": "\n".join([exports[0], *map(json.dumps, halves[1])]).encode(),
        "API pages": "\n".join(json.dumps({"entries": half}, indent=2) for half in halves).encode(),
        "entries": lines.encode(),
        "array": json.dumps(payloads).encode(),
        "gcloud": json.dumps(entries, indent=2).encode(),
        "utf-16": json.dumps(entries, indent=2).encode("utf-16"),
        "gzip": gzip.compress(lines.encode()),
    }[form]
    assert read_bytes(data) == expected
    assert seconds(expected.attempts[0])["productive"] == 2499.5


def test_damage_is_noted_and_the_rest_is_read():
    bad = [step(-1, 1), step(1, float("nan")), step("x", 1), step(1, 1e300), at(1, "step_start_time"), 7]
    run = read(job(5) + bad)
    assert seconds(run.attempts[0]) == {"productive": 5}
    assert run.notes == ["6 entries could not be read, and are left out."]
    cut = read_bytes(json.dumps(job(500)).encode()[:-70])
    assert "cut short" in cut.notes[0] and seconds(cut.attempts[0])["productive"] >= 498


@settings(max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
@given(st.integers(0, 10**6))
def test_damage_in_any_layout_costs_only_the_entries_that_it_touches(seed):
    generator = random.Random(seed)
    entries = [{"n": n, "text": generator.choice(["", "é\\", "a ] b"]), "in": {"x": [1]}} for n in range(40)]
    indent, in_array = generator.choice([None, 2]), generator.random() < 0.5
    texts = [json.dumps(entry, indent=indent, ensure_ascii=False) for entry in entries]
    torn = generator.sample(range(40), generator.randint(0, 3))
    for index in torn:
        texts[index] = texts[index][: generator.randrange(1, len(texts[index]) - 2)]
    data = WARNING + ("[\n" + ",\n".join(texts) + "\n]" if in_array else "\n".join(texts))
    size = generator.choice([1, 7, 300, 10**6])
    found = []
    with contextlib.suppress(text_files.CutShortError):
        found.extend(json_objects(([data[at : at + size]] for at in range(0, len(data), size)), "file"))
    assert [e for e in found if e in entries] == [entry for entry in entries if entry["n"] not in torn]


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        b"words",
        b'{"a": 1}',
        b"\0\1\2" * 99,
        b"[" * 10**6,
        b'{"jsonPayload":' * 10**5,
        b"x" * 2**25,
        b"{\n" * 500_000,
    ],
    ids=lambda data: repr(data[:9]),
)
def test_bad_input_gives_one_line(data):
    with pytest.raises(InputError, match=r"\Aentries: [^\n]+\Z"):
        read_bytes(data)


TIMES = st.one_of(st.integers(0, 12), st.integers(0, 12), st.floats(), st.none(), st.text(max_size=2))
KEYS = ["job_start_time", "job_end_time", "attempt_end_time", "data_loading_start_time", "tpu_init_end_time"]
MOMENTS = st.integers(0, 12)
ENTRIES = st.one_of(
    st.builds(lambda key, value: [{"job_name": "job", key: value}], st.sampled_from(KEYS), TIMES),
    st.builds(lambda key, moment: [at(moment, key)], st.sampled_from(KEYS), MOMENTS),
    st.builds(lambda count, moment: [step(count, moment)], MOMENTS, MOMENTS),
    st.builds(custom, st.sampled_from(["a", "other", "stall"]), MOMENTS, MOMENTS),
    st.builds(lambda moment, length: [save(moment, length)], MOMENTS, TIMES),
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
@given(st.lists(ENTRIES, max_size=14))
def test_any_entries_give_rows_that_add_up_or_an_input_error(groups):
    try:
        run = read([entry for group in groups for entry in group])
    except InputError:
        return
    for records, following in zip(run.attempts, [*run.attempts[1:], None], strict=True):
        length = sum(seconds(records).values())
        assert following is None or records[0].origin + length <= following[0].origin + 1e-4


def test_what_the_sink_wrote_reads_back(either_server):
    timeline = Timeline().row(
        *[(name, 1) for name in ("startup", "device_init", "training_preparation", "checkpoint_restore")],
        *[(name, 2) for name in ("evaluation", "data_loading", "other", "productive", "compilation")],
    )
    timeline.steps(150, ("other", 0.001), ("data_loading", 0.5), ("productive", 1), ("straggler_wait", 0.1))
    timeline.row(
        ("checkpoint_save", 2), ("custom/Stall", 1), ("custom/é", 3), ("productive", 1), ("stall", 9)
    )
    timeline.row(("checkpoint_save", 2), stride=0).send(either_server, "preempted")
    [records] = read(either_server.entries).attempts
    assert seconds(records) == pytest.approx(timeline.seconds(), abs=1e-3)
    assert (records[-1].status, records[-1].open.step) == ("preempted", 152)


def test_fetching_is_paged_paced_and_escaped(either_server, monkeypatch):
    pauses = []
    monkeypatch.setattr(google_reader, "time", type("Time", (), {"sleep": pauses.append, "monotonic": float}))
    name = 'a" OR "b\\'
    timeline = Timeline(time.time() - 100).steps(28, ("productive", 1))
    for each in (name, 'a" OR "b"'):
        send(logging_sink(either_server), timeline.records("completed"), run_info(each))
    either_server.page_size = 10
    either_server.failures += [None, 429, 503]

    run = fetch_entries(name, client=either_server.client)
    assert (run.name, run.notes, seconds(run.attempts[0])) == (name, [], {"productive": pytest.approx(28)})
    assert pauses == [1.05, 2, 4, 1.05]


def test_a_service_that_limits_the_page_size_is_asked_again(either_server):
    Timeline(time.time() - 100).steps(5, ("productive", 1)).send(either_server)
    either_server.largest_page_asked_for = 1000
    run = fetch_entries("job", client=either_server.client)
    assert seconds(run.attempts[0]) == {"productive": pytest.approx(5)} and len(either_server.queries) == 2


def test_fetch_failures_give_one_line(server, no_credentials):
    Timeline(time.time() - 3 * 86400).steps(2, ("productive", 1)).send(server)
    with pytest.raises(InputError, match="no goodput entries for the job 'job' from the last 2 days"):
        fetch_entries("job", client=server.client, days=2)
    server.failures.append(403)
    with pytest.raises(InputError, match=r"roles/logging\.viewer"):
        fetch_entries("job", client=server.client)
    with pytest.raises(InputError, match="gcloud auth"):
        fetch_entries("job")
