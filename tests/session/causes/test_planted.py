"""Planted faults, in real jobs with real time. The benchmark has the whole list."""

import gc
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from benchmarks import _planted_causes as jobs
from benchmarks import causes
from telemetry_callbacks import Telemetry
from telemetry_callbacks._cli import main
from telemetry_callbacks._session.causes.burst import CauseBurst
from tests.support.accounting import journals, quiet, report

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def bursts(monkeypatch):
    started, start = [], CauseBurst.open
    monkeypatch.setattr(CauseBurst, "open", lambda burst, *args: (started.append(burst), start(burst, *args)))
    return started


@pytest.mark.warm("keras")
@pytest.mark.parametrize(
    "name",
    [
        "a sleep just before a loop",
        "forked worker",
        "spawned worker",
        "persistent workers",
        "a module's hook",
        "a callback between steps",
        "a callback inside steps",
        "a logger",
        "a slowdown in the step",
        "PyDataset's processes",
        "a Keras batch callback",
        "a Trainer callback inside steps",
    ],
)
def test_the_first_cause_is_the_planted_one(name):
    result = causes.in_own_process(name) if "Keras" in name or "PyData" in name else causes.judge(name)
    assert result["right"], result
    assert result["cause"]["seconds"] == pytest.approx(result["truth"], rel=0.3)


def test_a_loop_just_before_a_sleep_is_named_everywhere_and_no_source_is_kept(capsys):
    interval, tracer = sys.getswitchinterval(), sys.gettrace()
    jobs.plain_loop(jobs.Plant("item", jobs.loop_then_sleep, 0.02), quiet(html_report=True), 100)
    assert (sys.getswitchinterval(), sys.gettrace()) == (pytest.approx(interval), tracer)
    place = f"_planted_causes.py:{jobs.line_of(jobs.loop_then_sleep)} in loop_then_sleep"
    main(["report"])
    assert place in capsys.readouterr().out and place in Path("telemetry/run/report.html").read_text()
    first = report()["findings"][0]["causes"][0]
    assert (first["kind"], first["line"]) == ("line", jobs.line_of(jobs.loop_then_sleep))
    assert "perf_counter" not in journals()[0].read_text()


def test_a_healthy_job_runs_no_burst(bursts):
    jobs.plain_loop(jobs.Plant(), quiet(), 60, work=0.04)
    assert bursts == [] and report()["findings"] == []


def test_weights_order_and_seeds_are_the_same_with_and_without(bursts):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 50

        def __getitem__(self, index):
            time.sleep(0.02)
            return torch.randn(4) + index

    def train(find_causes):
        torch.manual_seed(0)
        model, seen = torch.nn.Linear(4, 1), []
        loader = torch.utils.data.DataLoader(Noisy(), None, shuffle=True, num_workers=1)
        with Telemetry(**quiet(run_name=str(find_causes), find_causes=find_causes)) as telemetry:
            for _ in range(2):
                for batch in telemetry.track(loader):
                    with telemetry.step(len(seen)):
                        model(batch).sum().backward()
                        seen.append(batch.tolist())
        return seen, model.weight.grad.tolist(), torch.rand(1).item()

    without = train(False)
    assert bursts == []
    assert train(True) == without and bursts
    assert not [thread for thread in threading.enumerate() if thread.name == "telemetry-burst"]


def test_collections_inside_steps_are_found_and_explain_the_heavy_steps():
    paused = 0.0
    with Telemetry(**quiet()) as telemetry:
        for step in range(100):
            with telemetry.step(step):
                time.sleep(0.01)
                while step % 10 == 5 and paused < 0.2 * (step // 10 + 1):
                    began = time.perf_counter()
                    gc.collect()
                    paused += time.perf_counter() - began
    [finding] = report()["findings"]
    assert (finding["category"], finding["seconds"]) == (
        "garbage_collection",
        pytest.approx(paused, rel=0.15),
    )
    assert "gc.freeze()" in finding["advice"] and "gc.collect" in finding["causes"][0]["name"]


def test_automatic_collections_are_told_from_calls():
    pauses, kept = [], []

    def stopwatch(phase, info):
        pauses.append(time.perf_counter() * (1 if phase == "stop" else -1))

    with Telemetry(**quiet()) as telemetry:
        gc.callbacks.append(stopwatch)
        for step in range(10_000):
            with telemetry.step(step):
                kept = [*kept[-40:], [[] for _ in range(20_000)]]
            if step > 50 and sum(pauses) > 1.5:
                break
        gc.callbacks.remove(stopwatch)
    finding = report()["findings"][0]
    assert (finding["category"], finding["causes"][0]["name"]) == (
        "garbage_collection",
        "automatic collections",
    )
    assert finding["seconds"] == pytest.approx(sum(pauses), rel=0.3)


def test_a_recompile_has_its_function_and_reason():
    def slow_backend(graph, inputs):
        time.sleep(0.4)
        return graph.forward

    @torch.compile(backend=slow_backend, dynamic=False)
    def double(tokens):
        return tokens * 2

    with Telemetry(**quiet()) as telemetry:
        for step in range(60):
            with telemetry.step(step):
                double(torch.ones(1 + step // 10))
                time.sleep(0.005)
    torch._dynamo.reset()
    [cause] = [c for f in report()["findings"] if f["category"] == "compilation" for c in f["causes"]]
    assert (cause["kind"], cause["name"]) == ("recompile", "double (the shape of tokens changed)")
    assert cause["file"] == __file__ and cause["seconds"] >= 2


def test_a_recompile_on_jax_has_its_function_and_reason():
    import jax

    @jax.jit
    def triple(tokens):
        time.sleep(0.3)
        return tokens * 3

    arrays = [jax.numpy.ones(size) for size in range(1, 7)]
    with Telemetry(**quiet()) as telemetry:
        for step in range(60):
            with telemetry.step(step):
                triple(arrays[step // 10]).block_until_ready()
                time.sleep(0.005)
    names = [c["name"] for f in report()["findings"] if f["category"] == "compilation" for c in f["causes"]]
    assert names[0] == "triple (an argument's shape changed)"
