"""The survey of the step: planted faults, healthy models, a simulated GPU, and what it costs."""

import argparse
import bisect
import contextlib
import ctypes
import functools
import itertools
import math
import os
import random
import statistics
import subprocess
import sys
import threading
import time
import timeit
from typing import NamedTuple

import torch

from benchmarks._fits import quieten, scratch_folder
from benchmarks._more_step_faults import MORE_FAULTS
from benchmarks._planted_causes import line_of
from benchmarks._step_faults import FAULTS, Faulty
from benchmarks._step_models import healthy_models, published_models
from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._interop.traces.summary import summarize_trace

OPTIONS = {"run_name": "run", "sinks": [], "print_summary": False, "html_report": False}
INSIDE = ("host_bound", "slow_setting")
GPU_SCALE = 32
GPU_SIZE = 4096, 2048  # the width of a model with a fault, and the rows of its batch
COSTED_MODELS = ("one tiny layer", "a perceptron", "a tiny, deep transformer by hand", "a large perceptron")
COSTED_FITS = 3


def take_steps(model, batch, optimizer, count):
    for _ in range(count):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def train(model, batch, seconds, **options):
    """Trains in a plain loop for about that long after warm-up. Gives the report and each step's time."""
    optimizer, times = model.optimizer(), []
    with scratch_folder():
        with Telemetry(**OPTIONS, **options) as telemetry:
            for step in itertools.count():
                began = time.perf_counter()
                with telemetry.step(step):
                    take_steps(model, batch, optimizer, 1)
                times.append(time.perf_counter() - began)
                seconds -= times[-1] * (step > 1)
                if seconds < 0:
                    break
        return load_report("telemetry/run").to_dict(), times


def judge(fault, seconds, device="cpu"):
    """Gives the first cause, or else the findings; whether it is the planted line; and its true seconds.

    Last come the seconds of the line itself, by a stopwatch. On a GPU the true ones are those that the fit
    would gain without it, which include the slower launches after it.
    """
    on_gpu = device != "cpu"
    width, rows = GPU_SIZE if on_gpu else (512, 256)
    model, batch = Faulty(fault, width).to(device), torch.randn(rows, 512, device=device)
    report, _ = train(model, batch, seconds)
    truth = sum(model.faults.seconds[1:])
    # The stopwatch includes the collections that a line sets off, which can have a finding of their own.
    truth -= sum(each["seconds"] for each in report["findings"] if each["category"] == "garbage_collection")
    timed = truth
    if on_gpu:  # what the device does meanwhile is no loss
        model.faults.fault = None
        healthy = train(model, batch, 0.3, find_causes=False)[0]
        truth = report["seconds"]["productive"] - report["steps"] * healthy["step_time"]["median_seconds"]
    cause = next((each["causes"][0] for each in report["findings"] if each["causes"]), None)
    right = cause is not None and cause["line"] == line_of(fault) and "_step_faults" in cause["file"]
    return cause or [each["title"] for each in report["findings"]], right, truth, timed


def faults(chosen, seconds, device, among=FAULTS):
    right_count = close = close_to_timed = 0
    for fault in (planted := [each for each in among if chosen(each.__name__)]):
        cause, right, truth, timed = judge(fault, seconds, device)
        error = cause["seconds"] / truth - 1 if right else 1
        right_count, close = right_count + right, close + (abs(error) <= 0.2)
        verdict = f"off by {error:+.0%}" if right else f"WRONG: {cause}"
        if right and device != "cpu":
            verdict += f", and from the stopwatch by {cause['seconds'] / timed - 1:+.0%}"
            close_to_timed += abs(cause["seconds"] / timed - 1) <= 0.2
        print(f"{fault.__name__:34} {truth:5.2f} s, {verdict}", flush=True)
    print(f"The first cause is right in {right_count} of {len(planted)}, and within 20% in {close}")
    if device != "cpu":
        print(f"It is within 20% of the stopwatch in {close_to_timed}")


def more_faults(chosen, seconds, device):
    faults(chosen, seconds, device, MORE_FAULTS)


def healthy(chosen, seconds, device):
    models = {name: make for name, make in healthy_models().items() if chosen(name)}
    blamed = 0
    for name, make in models.items():
        model, batch = make()
        report, times = train(model.to(device), batch.to(device), seconds)
        found = [(each["title"], each["causes"]) for each in report["findings"] if each["category"] in INSIDE]
        host = report["step_breakdown"]["host_seconds"]
        share = "unmeasured" if host is None else f"{host / report['seconds']['productive']:4.0%}"
        blamed += bool(found)
        print(f"{name:34} {statistics.median(times) * 1e3:6.1f} ms, host {share} {found or ''}", flush=True)
    print(f"{blamed} of {len(models)} healthy models have a finding inside the step")


# The mean microseconds between launches and of a kernel, and the launches between two syncs. The first three
# are those of public traces: BERT and TimeSformer on an H100, and a ResNet on an MI300.
SHAPES = {
    "a small BERT, bound by launches": (103, 5, 60),
    "a video transformer": (75, 347, 446),
    "a ResNet that just keeps up": (21, 32, 1000),
    "half idle, in short gaps": (110, 67, 1500),
    "half idle, in long gaps": (900, 500, 30),
}
LAUNCH_BYTES = 400_000  # filling so many takes about as long as a launch, some 10 µs


class ReplayedStream:
    """A launch is a native call that lets go of the GIL, as torch's is. Its kernel is queued as it ends.

    A query runs no Python, and so keeps the GIL, as torch's does.
    """

    def __init__(self):
        self._fill, self._memory = ctypes.CDLL(None).memset, ctypes.create_string_buffer(LAUNCH_BYTES)
        self._fill.restype = None
        lengths = timeit.repeat(lambda: self._fill(self._memory, 0, LAUNCH_BYTES), number=1, repeat=200)
        self.launch_seconds, self.busy_seconds = statistics.median(lengths), 0.0
        self._changes = [0.0]  # when the queue runs empty, fills again and runs empty again
        times = itertools.starmap(time.perf_counter, itertools.repeat(()))
        passed = map(bisect.bisect, itertools.repeat(self._changes), times)
        self.query = functools.partial(next, map((False, True, False, True).__getitem__, passed))

    def launch(self, seconds):
        queued, earlier = time.perf_counter() + self.launch_seconds, self._changes[-1]
        self._changes[:] = [earlier, queued, queued + seconds] if earlier < queued else [earlier + seconds]
        self.busy_seconds += seconds
        self._fill(self._memory, 0, LAUNCH_BYTES)

    def synchronize(self):
        time.sleep(max(0.0, self._changes[-1] - time.perf_counter()))


def replay(shape, seconds):
    """Gives the survey's idle share, and the share of the time in which the simulated queue was empty."""
    from tests.support.simulated_cuda import simulate

    gap, kernel, launches = shape
    chance, now, stream = random.Random(0), time.perf_counter, ReplayedStream()
    with simulate(gpus=1) as cuda, scratch_folder():
        cuda.nvml.errors["nvmlDeviceGetUtilizationRates"] = 3  # unsupported, so that it corrects nothing
        weights, began = torch.ones(1, device="cuda"), now()  # noqa: F841
        torch.cuda.current_stream().query = stream.query
        with Telemetry(**OPTIONS) as telemetry:
            for step in itertools.takewhile(lambda _: now() < began + seconds, itertools.count()):
                with telemetry.step(step):
                    for _ in range(launches):
                        due = now() + chance.lognormvariate(-0.5, 1) * (gap / 1e6 - stream.launch_seconds)
                        while now() < due:
                            pass
                        stream.launch(chance.lognormvariate(-0.5, 1) * kernel / 1e6)
                    stream.synchronize()
            whole = now() - began
        report = load_report("telemetry/run").to_dict()
    host = report["step_breakdown"]["host_seconds"]
    share = math.nan if host is None else host / report["seconds"]["productive"]
    return share, 1 - stream.busy_seconds / whole


def simulated(chosen, seconds, device):
    for name in filter(chosen, SHAPES):
        estimate, truth = replay(SHAPES[name], 3 * seconds)
        print(
            f"{name:34} empty {truth:.1%}, estimated {estimate:.1%}: {100 * (estimate - truth):+.1f} points"
        )


class DelayedStep(NamedTuple):
    """The seconds that a step took, and those of them in which its thread was blocked."""

    seconds: float
    blocked: float
    in_a_survey: bool


def delayed_steps(model, batch, seconds, **options):
    """Trains with one thread that never sleeps, so any time in which it is blocked is a wait for the GIL."""
    optimizer, steps = model.optimizer(), []

    def clocks():
        waited = int(os.pread(statistics_file.fileno(), 100, 0).split()[1]) / 1e9
        is_sampling = any(thread.name == "telemetry-burst" for thread in threading.enumerate())
        return time.perf_counter(), time.thread_time(), waited, is_sampling

    take_steps(model, batch, optimizer, 2)
    with (
        open("/proc/thread-self/schedstat", "rb") as statistics_file,
        scratch_folder(),
        Telemetry(**OPTIONS, **options) as telemetry,
    ):
        before = first = clocks()
        while before[0] < first[0] + seconds:
            with telemetry.step(len(steps)):
                take_steps(model, batch, optimizer, 1)
            after = clocks()
            wall, worked, waited = (after[part] - before[part] for part in range(3))
            steps.append(DelayedStep(wall, wall - worked - waited, before[3] or after[3]))
            before = after
    return steps


def cost(chosen, seconds, device):
    """The time for which a healthy job's steps are blocked during its first survey, beyond the usual."""
    for name in filter(chosen, COSTED_MODELS):
        made, totals, shares, worst, worst_apart = healthy_models()[name](), [], [], 0.0, 0.0
        for _ in range(COSTED_FITS):
            steps = delayed_steps(*made, seconds)[1:]
            surveyed, apart = ([step for step in steps if step.in_a_survey is it] for it in (True, False))
            usual = sum(step.blocked for step in apart) / sum(step.seconds for step in apart)
            length = sum(step.seconds for step in surveyed)
            totals.append(sum(step.blocked for step in surveyed) - usual * length)
            shares.append(totals[-1] / length)
            worst = max(worst, *(step.blocked for step in surveyed))
            worst_apart = max(worst_apart, *(step.blocked for step in apart))
        print(
            f"{name:34} {length / len(surveyed) * 1e3:6.1f} ms: a survey delays it by "
            f"{statistics.mean(totals) * 1e3:.1f} ms, {statistics.mean(shares):.1%} of its steps meanwhile; "
            f"one step by {worst * 1e3:.1f} ms at most, against {worst_apart * 1e3:.1f} ms outside it",
            flush=True,
        )


def crowded(chosen, seconds, device):
    """The same, with three busy processes for each core."""
    spin = [sys.executable, "-S", "-c", "while True: pass"]
    with contextlib.ExitStack() as others:
        for _ in range(3 * len(os.sched_getaffinity(0)) - 1):
            others.callback(others.enter_context(subprocess.Popen(spin)).kill)
        cost(chosen, 2 * seconds, device)


def long_fit(chosen, seconds, device):
    """All surveys of one healthy fit. `--seconds 600` gives the figure for ten minutes."""
    steps = delayed_steps(*healthy_models()["a small transformer by hand"](), seconds)
    surveyed = [step for step in steps if step.in_a_survey]
    surveys = sum(later.in_a_survey > step.in_a_survey for step, later in itertools.pairwise(steps))
    print(
        f"In {seconds:.0f} s, the steps of {surveys} surveys were blocked for "
        f"{sum(step.blocked for step in surveyed) / seconds:.3%} of the fit, by all threads, and one "
        f"for {max(step.blocked for step in surveyed) * 1e3:.1f} ms at most"
    )


def against_the_profiler(chosen, seconds, device):
    """On a GPU. The truth is the profiler's kernel time over the length of a step without the profiler."""
    models = healthy_models(GPU_SCALE) | published_models()
    made = {name: make() for name, make in models.items() if chosen(name)}
    made = {name: (model.to(device), batch.to(device)) for name, (model, batch) in made.items()}
    reports = {name: train(*each, seconds)[0] for name, each in made.items()}
    for name, (model, batch) in made.items():  # last, as the profiler can slow a process for good
        optimizer, report = model.optimizer(), reports[name]
        take_steps(model, batch, optimizer, 3)
        torch.cuda.synchronize(device)
        with torch.profiler.profile() as profile:
            take_steps(model, batch, optimizer, 10)
        with scratch_folder():
            profile.export_chrome_trace("trace.json")
            traced = [each.whole for each in summarize_trace("trace.json").devices]
        # Without the rights to the GPU's counters, the profiler sees no kernel.
        busy = (traced[0].window_seconds - traced[0].idle_seconds) / 10 if traced else math.nan
        parts, productive = report["step_breakdown"], report["seconds"]["productive"]
        host, in_use = (
            math.nan if parts[key] is None else parts[key] for key in ("host_seconds", "gpu_utilization")
        )
        blamed = [
            (each["title"], each["causes"]) for each in report["findings"] if each["category"] in INSIDE
        ]
        print(
            f"{name:34} idle: survey {host / productive:4.0%}, "
            f"profiler {1 - busy * report['steps'] / productive:4.0%}, "
            f"NVML {1 - in_use:4.0%}",
            "small" * parts["small_model"],
            blamed or "",
        )


PARTS = {"faults": faults, "more": more_faults, "healthy": healthy, "simulated": simulated, "cost": cost}
ON_REQUEST = {"crowded": crowded, "long": long_fit}
ON_A_GPU = {"faults": faults, "more": more_faults, "healthy": against_the_profiler}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS | ON_REQUEST)}")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the cases' names")
    parser.add_argument("--seconds", type=float, default=4.0, help="the length of each fit")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    quieten()
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest" if args.device == "cpu" else "high")
    names = ["sleeps", "one tiny layer", "BERT"] if args.quick else args.only
    usual, parts = (PARTS, PARTS | ON_REQUEST) if args.device == "cpu" else (ON_A_GPU, ON_A_GPU)
    if not parts.keys() >= set(args.parts):
        parser.error(f"on {args.device}, the parts are {', '.join(parts)}")
    for part in args.parts or usual:
        parts[part](
            lambda name: any(each in name for each in names), 1 if args.quick else args.seconds, args.device
        )
