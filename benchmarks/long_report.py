"""A report on a million steps with 1,000 checkpoints, against ml-goodput-measurement on the same job."""

import argparse
import tempfile

from tests.support.processes import run_python
from tests.support.synthetic import write_run

# Each runs in a process of its own. Imports are left out of the time, and are part of the memory.
MEASURE = """
import time
{prepare}
began = time.perf_counter()
{work}
seconds = time.perf_counter() - began
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(seconds, int(peak.split()[1]) / 1024)
"""

GOOGLE = """
from ml_goodput_measurement import goodput
from tests.interop.google.jobs import ListLog
import tempfile
now, payloads = time.time() - 86400, []
def log(**fields): payloads.append({{"job_name": "job", **fields}})
log(job_start_time=now)
for step in range({steps}):
    log(step_count=step, step_start_time=(now := now + 0.02))
    if {every} and step % {every} == {every} - 1:
        log(event_type="save", step=step, directory="saved",
            checkpoint_manager_blocking_start_time=now + 0.02, checkpoint_manager_blocking_duration_secs=1.0)
        now += 1
log(job_end_time=now + 0.02)
cache = tempfile.TemporaryDirectory()
calculator = goodput.GoodputCalculator(
    "job", "x", cloud_logger=ListLog(payloads), cache_dir=cache.name, min_step_time=0
)
"""


def measure(prepare, work):
    output = run_python("-c", MEASURE.format(prepare=prepare, work=work), timeout=3600).stdout
    return tuple(map(float, output.splitlines()[-1].split()))


def ours(steps):
    with tempfile.TemporaryDirectory() as log_dir:
        folder = write_run(log_dir, steps=steps, checkpoints=steps // 1000, step_seconds=0.02)
        work = f"assert load_report({str(folder)!r}).to_dict()['steps'] == {steps}"
        # The first reading leaves a summary, as a live job does by itself.
        return [measure("from telemetry_callbacks import load_report", work) for _ in range(2)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    steps = 20_000 if parser.parse_args().quick else 1_000_000
    ((seconds, megabytes), (again, _)), ((tenth, _), _) = ours(steps), ours(steps // 10)
    print(f"Ours, {steps:,} steps: {seconds:.2f} s, {megabytes:.0f} MB; {seconds / tenth:.1f} times a tenth")
    print(f"Ours, from its summary: {again:.2f} s")
    for every, name in ((0, "no checkpoints"), (1000, "the same checkpoints")):
        work = "calculator.get_job_goodput(include_badput_breakdown=True)"
        theirs, their_megabytes = measure(GOOGLE.format(steps=steps, every=every), work)
        print(
            f"Google's, {name}: {theirs:.1f} s, {their_megabytes:.0f} MB; {theirs / seconds:.0f} times ours",
            flush=True,
        )
