"""Holds the reader against a slow and obvious reference, and feeds it damaged files.

python -m tests.interop.traces.fuzz [SEEDS]
"""

import contextlib
import gzip
import io
import json
import math
import random
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

from telemetry_callbacks._cli import main
from tests.support.forking import scratch_folder
from tests.support.traces import random_trace

PARTS = ("compute", "communication", "copy", "idle")
ODD_VALUES = [None, -1, 0, 1e308, -1e308, 2**70, "", "nan", "7", "\x1b[2J<b>", [], {}, [{}, {}], True, "$:1 "]
ODD_NAMES = [
    "ProfilerStep#1",
    "ProfilerStep#" + "9" * 5000,
    "gloo:all_reduce",
    "cudaDeviceSynchronize",
    "a(1): b",
]


def run(path, *flags):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(["profile", path, *flags])
    return code, out.getvalue(), err.getvalue()


def part_of(name):
    if "nccl" in name:
        return "communication"
    return "copy" if "Memcpy" in name or "copyBuffer" in name else "compute"


def reference_split(work, start, end):
    """Look at every microsecond."""
    counts = Counter()
    for time in range(start, end):
        active = {part_of(name) for _, name, since, until in work if since <= time < until}
        counts[next((part for part in PARTS if part in active), "idle")] += 1
    return [end - start, *(counts[part] for part in PARTS)]


def reference_own_times(operators):
    counts = Counter()
    for thread in {thread for thread, *_ in operators}:
        for time in range(400):
            if around := [
                (start, name) for on, name, start, end in operators if on == thread and start <= time < end
            ]:
                counts[max(around)[1]] += 1
    return counts


def microseconds(split):
    return [round(split[f"{part}_seconds"] * 1e6, 3) for part in ("window", *PARTS)]


def check_figures(seed):
    generator = random.Random(seed)
    writer, work, operators, steps = random_trace(generator)
    for event in writer.events[::3]:
        event.setdefault("args", {})["decoy"] = generator.choice(
            ['}, {"ph": "X"', [{"ph": 1}, {"name": 2}], "]}"]
        )
    name = generator.choice(["trace.json", "trace.json.gz"])
    writer.save(name, bare=generator.random() < 0.3, indent=generator.choice([None, 2]))
    with mock.patch(
        "telemetry_callbacks._interop.traces.decoding._CHUNK_BYTES", generator.choice([7, 300, 10**6])
    ):
        code, out, err = run(name, "--json")
    assert code == 0, (seed, err)
    found = json.loads(out)
    assert [device["name"] for device in found["devices"]] == sorted({f"GPU:{each[0]}" for each in work}), (
        seed
    )
    for device in found["devices"]:
        own = [each for each in work if f"GPU:{each[0]}" == device["name"]]
        window = min(each[2] for each in own), max(each[3] for each in own)
        assert microseconds(device) == reference_split(own, *window), seed
        assert (device["steps"] and microseconds(device["steps"])) == (
            steps and reference_split(own, *steps)
        ), seed
    working = [d for d in found["devices"] if d["compute_seconds"] or d["communication_seconds"]] or found[
        "devices"
    ]
    idle = sum((device["steps"] or device)["idle_seconds"] for device in working) / len(working)
    assert math.isclose(sum(cause["seconds"] for cause in found["idle"]), idle, abs_tol=1e-12), seed
    own_times = Counter({each["name"]: round(each["seconds"] * 1e6) for each in found["operators"]})
    assert +own_times == reference_own_times(operators), seed
    kernels = Counter(name for _, name, *_ in work if part_of(name) != "copy" and "Memset" not in name)
    assert {each["name"]: each["calls"] for each in found["kernels"]} == kernels, seed


def damaged(generator):
    document = random_trace(generator)[0].document()
    for event in generator.sample(document["traceEvents"], generator.randint(0, 3)):
        place = generator.choice([event, event.setdefault("args", {})])
        keys = [*event, "correlation", "step_num", "Call stack", "Process Group Name"]
        place[generator.choice(keys)] = generator.choice(ODD_VALUES + ODD_NAMES)
    text = json.dumps(document).encode()
    name = generator.choice(["trace.json", "trace.json.gz"])
    content = bytearray(gzip.compress(text) if name.endswith(".gz") else text)
    at = generator.randrange(len(content))
    match generator.randrange(6):
        case 0:
            del content[at:]
        case 1:
            content[at] = generator.randrange(256)
        case 2:
            content[at:at] = content[generator.randrange(len(content)) :][:200]
    Path(name).write_bytes(content)
    return name


def check_damage(seed):
    """Either a result that adds up, or one line that names the file."""
    name = damaged(random.Random(seed))
    code, out, err = run(name, "--json", "--html", "page.html")
    if code:
        assert code == 2 and out == "" and err.count("\n") == 1 and name in err, (seed, err)
        return
    for device in json.loads(out, parse_constant=lambda text: 1 / 0)["devices"]:
        for split in filter(None, (device, device["steps"])):
            window, *parts = (split[f"{part}_seconds"] for part in ("window", *PARTS))
            assert min(parts) >= 0 and math.isclose(sum(parts), window, abs_tol=1e-9), seed
    assert "\x1b" not in run(name)[1] and "\x1b" not in Path("page.html").read_text(), seed


if __name__ == "__main__":
    seeds = range(1000, 1000 + int(sys.argv[1] if sys.argv[1:] else 5000))
    with scratch_folder():
        for seed in seeds:
            check_figures(seed)
            check_damage(seed)
    print(f"{len(seeds):,} random traces agreed with the reference, and as many damaged ones did no harm.")
