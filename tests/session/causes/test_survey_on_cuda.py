"""The survey and the slow settings on the simulated GPU, in real time."""

import _thread
import collections
import contextlib
import functools
import itertools
import operator
import queue
import re
import sys
import threading
import time

import pytest
import torch

from benchmarks import _step_faults, inside_step
from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._cli.doctor.bench import Bench
from telemetry_callbacks._cli.doctor.checks import survey as check
from telemetry_callbacks._cli.doctor.results import CheckedDevice
from telemetry_callbacks._platform.probes.nvidia import NvidiaProbe
from telemetry_callbacks._session.causes import sampler
from tests.support.accounting import quiet, report
from tests.support.simulated_cuda import simulate
from tests.support.simulated_cuda.profiler import Profile

pytestmark = pytest.mark.usefixtures("small_heap")
NOT_SUPPORTED = 3


@pytest.fixture
def cuda():
    with simulate(gpus=1) as runtime:
        runtime.weights = torch.ones(4, device="cuda")
        runtime.nvml.errors["nvmlDeviceGetUtilizationRates"] = NOT_SUPPORTED
        yield runtime


def train(step, seconds=2.0, **options):
    with Telemetry(**quiet(**options)) as telemetry:
        number, end = 0, time.monotonic() + seconds
        while time.monotonic() < end:
            with telemetry.step(number):
                step()
            number += 1
    return report()


def idle_share(figures):
    return figures["step_breakdown"]["host_seconds"] / figures["seconds"]["productive"]


def titles(figures, category):
    return [each["title"] for each in figures["findings"] if each["category"] == category]


def run_python(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end: pass  # fmt: skip  # noqa: E701


def test_python_behind_a_busy_device_costs_nothing(cuda):
    stream = torch.cuda.current_stream()

    def step():
        stream.launch(0.03)
        run_python(0.015)
        stream.synchronize()

    figures = train(step, 1.5)
    assert idle_share(figures) < 0.15 and not titles(figures, "host_bound")
    assert "without NVML" in figures["step_breakdown"]["sources"]["host_seconds"]
    assert "can be too high" in " ".join(str(load_report("telemetry/run")).split())
    assert cuda.syncs.keys() == {"MainThread"}


def test_idle_time_goes_to_the_line_that_ran_and_not_to_the_wait_before_it(cuda):
    stream = torch.cuda.current_stream()

    def step():
        stream.launch(0.02)
        stream.synchronize()
        run_python(0.02)

    figures = train(step, 2.5)
    [finding] = [each for each in figures["findings"] if each["category"] == "host_bound"]
    assert finding["causes"][0]["name"] == "run_python"
    assert idle_share(figures) == pytest.approx(0.5, abs=0.12)
    assert figures["step_breakdown"]["tensor_core_activity"] == pytest.approx(0.425)
    assert figures["step_breakdown"]["flop_utilization"] == pytest.approx(0.425 * 0.8)


def test_a_sync_is_charged_with_the_idle_time_in_which_the_host_launches_again(cuda):
    stream, layers = torch.cuda.current_stream(), torch.nn.Sequential(*[torch.nn.Identity()] * 20_000)

    def step():
        layers(None)
        stream.launch(0.025)
        time.sleep(0.024)  # as `.item()` blocks, without the simulation's own lines
        step.line = sys._getframe().f_lineno - 1

    figures = train(step, 2.5)
    [finding] = [each for each in figures["findings"] if each["category"] == "host_bound"]
    assert (finding["causes"][0]["file"], finding["causes"][0]["line"]) == (__file__, step.line)
    assert finding["seconds"] <= figures["step_breakdown"]["host_seconds"]
    waits = 0.024 * figures["steps"]
    assert finding["seconds"] < 1.25 * (figures["seconds"]["productive"] - waits)


def test_the_idle_share_is_never_far_above_what_nvml_allows(cuda):
    """The kernels run on a stream that the survey does not know."""
    del cuda.nvml.errors["nvmlDeviceGetUtilizationRates"]
    side, layers = torch.cuda.Stream(), torch.nn.Sequential(*[torch.nn.Identity()] * 100)
    figures = train(lambda: (side.launch(0.002), layers(None), side.synchronize()))
    assert figures["step_breakdown"]["gpu_utilization"] == pytest.approx(0.9)
    assert idle_share(figures) == pytest.approx(0.1, abs=0.01)
    assert "lower bound" in figures["step_breakdown"]["sources"]["host_seconds"]


def test_no_stream_is_asked_during_a_capture(cuda):
    stream, asked, began = torch.cuda.current_stream(), [], time.monotonic()
    query = stream.query
    stream.query = lambda: asked.append(cuda.graph is not None) or query()
    begin = torch.cuda.CUDAGraph.capture_begin

    def step():
        stream.launch(0.005)
        stream.synchronize()
        if len(asked) > 30 or time.monotonic() > began + 1.2:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                time.sleep(0.05)

    train(step, 1.5)
    assert asked and not any(asked) and torch.cuda.CUDAGraph.capture_begin is begin


def test_a_replayed_job_is_estimated_closely():
    estimate, truth = inside_step.replay(inside_step.SHAPES["half idle, in long gaps"], 2.5)
    assert estimate == pytest.approx(truth, abs=0.15)


def test_doctor_holds_the_idle_share_against_the_profiler(cuda, monkeypatch):
    monkeypatch.setattr(torch.profiler, "profile", Profile)
    monkeypatch.setattr(check, "_SURVEYED_STEPS", 250)
    [figure] = check.idle_share(Bench(None, CheckedDevice("gpu", "simulated", 0))).figures
    assert 0.55 < figure.truth < 0.9 and figure.measured == pytest.approx(figure.truth, abs=0.2)


def test_doctor_and_the_benchmark_say_so_if_the_profiler_sees_no_kernel(cuda, monkeypatch, capsys):
    """Torch's own profiler runs here, and sees only the host, as it does without CUPTI."""
    monkeypatch.setattr(check, "_SURVEYED_STEPS", 150)
    monkeypatch.setattr(check, "_PROFILED_STEPS", 2)
    verdict = check.idle_share(Bench(None, CheckedDevice("gpu", "simulated", 0)))
    assert verdict.status == "skipped" and "the profiler saw no kernel" in verdict.reason
    inside_step.against_the_profiler("one tiny layer".__eq__, 0.01, "cuda")
    assert "profiler nan%" in capsys.readouterr().out


def test_the_benchmark_runs_on_a_gpu(cuda, monkeypatch, capsys):
    monkeypatch.setattr(torch.profiler, "profile", Profile)
    inside_step.against_the_profiler("one tiny layer".__eq__, 1.5, "cuda")
    assert re.search(r"idle: survey +(9\d|100)%, profiler +(9\d|100)%", capsys.readouterr().out)
    monkeypatch.setattr(inside_step, "GPU_SIZE", (16, 4))
    _, is_right, truth, _ = inside_step.judge(_step_faults.sleeps, 1.5, "cuda")
    assert is_right and 0.3 < truth < 1.5


@pytest.mark.parametrize(
    ("precision", "in_float32", "tensor_cores", "is_named"),
    [("highest", 70, 0, True), ("high", 70, 0, False), ("highest", 5, 60, False)],
)
def test_tf32_is_advised_only_where_float32_products_run(
    cuda, monkeypatch, precision, in_float32, tensor_cores, is_named
):
    counters = {"fp32_percent": in_float32, "tensor_core_percent": tensor_cores}
    monkeypatch.setattr(NvidiaProbe, "activity", lambda probe, uuid: counters)
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1" if is_named else "0")
    stream = torch.cuda.current_stream()
    torch.set_float32_matmul_precision(precision)
    try:
        figures = train(lambda: (stream.launch(0.02), stream.synchronize()), 1.3)
    finally:
        torch.set_float32_matmul_precision("highest")
    expected = ["CUDA launches are blocking", "Float32 products run without TF32"]
    assert titles(figures, "slow_setting") == expected * is_named
    assert figures["settings"]["matmul_tf32"] is (precision == "high")


def test_an_allocator_that_keeps_retrying_is_named(cuda, monkeypatch):
    stats, retries = torch.cuda.memory_stats, []
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda i: stats(i) | {"num_alloc_retries": len(retries)})
    figures = train(
        lambda: retries.append(time.sleep(0.02)), 1, system_interval_seconds=0.2, find_causes=False
    )
    assert titles(figures, "slow_setting") == ["The GPU's allocator keeps retrying"]


def causes_of(figures):
    return [cause["name"] for each in figures["findings"] for cause in each["causes"]]


def search_text():
    re.findall(r"(\w+)\s+of\s+(\w+)", _step_faults.TEXT)  # one call, which keeps the GIL


@pytest.mark.parametrize(
    "fault", [search_text, functools.partial(run_python, 0.01)], ids=["native", "python"]
)
def test_a_driver_that_is_slow_to_answer_does_not_move_the_blame_to_the_next_launch(cuda, fault):
    # It finds the queue empty after a long while, and keeps the GIL, as a real driver's call does.
    torch.cuda.current_stream().query = functools.partial(sum, range(20_000))
    layers, seconds = torch.nn.Sequential(torch.nn.Tanh()), []

    def step():
        began = time.perf_counter()
        fault()
        seconds.append(time.perf_counter() - began)
        layers(cuda.weights)

    figures = train(step, 2.5)
    [finding] = [each for each in figures["findings"] if each["category"] == "host_bound"]
    assert finding["causes"][0]["name"] in ("search_text", "run_python")
    assert finding["causes"][0]["seconds"] == pytest.approx(sum(seconds), rel=0.25)


def test_python_is_not_passed_over_where_the_job_takes_the_gil_back_in_most_looks(cuda, monkeypatch):
    """The sampler is slow to get going, as after a deep sleep, and then meets an audit hook."""
    begin, stream, delay = sampler._Turn.begin, torch.cuda.current_stream(), [range(2000)]
    monkeypatch.setattr(sampler._Turn, "begin", lambda turn: itertools.chain(map(sum, delay), begin(turn)))
    sys.addaudithook(lambda event, _: event == "sys._current_frames" and [*map(sum, 4 * delay)])

    figures = train(lambda: (stream.launch(0.004), stream.synchronize(), run_python(0.006)), 3)
    delay.clear()  # a hook cannot be removed
    truth = 1 - 0.004 * figures["steps"] / figures["seconds"]["productive"]
    assert idle_share(figures) == pytest.approx(truth, abs=0.2)


class Engine:
    """Goes backward as torch does on a GPU: another thread does it, and has frames only meanwhile."""

    def __init__(self):
        self._jobs, self.done = queue.SimpleQueue(), queue.SimpleQueue()
        results = map(self.done.put, map(operator.methodcaller("__call__"), iter(self._jobs.get, None)))
        _thread.start_new_thread(collections.deque, (results, 0))
        self.backward = in_torch(
            "autograd/graph.py", "put(job), get()", put=self._jobs.put, get=self.done.get
        )

    def close(self):
        self._jobs.put(None)


def in_torch(file, expression, **names):
    """Give a function of `job` that seems to be in one of torch's files."""
    return eval(compile(f"lambda job=None: ({expression})", f"{torch.__path__[0]}/{file}", "eval"), names)


@pytest.fixture
def engine():
    with contextlib.closing(Engine()) as started:
        yield started


def test_a_hook_on_autograds_thread_is_blamed_and_not_another_native_thread_that_waits(cuda, engine):
    def wait_for_messages():
        over.wait()

    def step():
        time.sleep(0.002)
        engine.backward(functools.partial(run_python, 0.01))
        engine.backward(functools.partial(time.sleep, 0.01))

    over = threading.Event()
    _thread.start_new_thread(wait_for_messages, ())
    try:
        causes = causes_of(train(step, 2.5))
    finally:
        over.set()
    assert causes[0] == "run_python" and "wait_for_messages" not in causes


def test_a_wait_for_a_backward_pass_that_runs_torchs_python_is_no_sync(cuda, engine):
    stream, layers = torch.cuda.current_stream(), torch.nn.Sequential(*[torch.nn.Identity()] * 4000)
    compiled = in_torch("_functorch/wrappers.py", "sleep(0.008)", sleep=time.sleep)

    def step():
        layers(None)
        stream.launch(0.008)
        engine.backward(compiled)

    figures = train(step, 2.5)
    assert idle_share(figures) > 0.1 and "step" not in causes_of(figures)


def test_a_device_that_fails_during_a_survey_ends_it(cuda):
    stream, asked = torch.cuda.current_stream(), []

    def query():
        asked.append(time.monotonic())
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    stream.query = query
    figures = train(lambda: time.sleep(0.005), 1.2)
    assert 1 <= len(asked) <= 3 and figures["step_breakdown"]["host_seconds"] is None
