"""The survey of the step, on real operations in real time. The benchmark has the whole list of cases."""

import json
import re
import threading
import time
from pathlib import Path

import pytest
import torch
from functorch.compile import aot_function, make_boxed_func

from benchmarks import _step_faults as faults
from benchmarks import inside_step
from benchmarks._planted_causes import line_of
from benchmarks._step_models import healthy_models, perceptron
from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._cli import main
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._core.text import duration
from telemetry_callbacks._session.causes.scheduler import BurstScheduler
from telemetry_callbacks._session.causes.survey import StepSurvey
from telemetry_callbacks._session.recording import timeline as tl
from telemetry_callbacks.sinks import Sink
from tests.support.accounting import quiet, report

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("small_heap")]


def findings(category, figures=None):
    return [each for each in (figures or report())["findings"] if each["category"] == category]


def printed(capsys, *arguments):
    main(list(arguments))
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "fault", [faults.layer_for_each_sample, faults.numpy_ufunc, faults.sleeps, faults.slow_gradient_hook]
)
def test_a_fault_inside_the_step_is_named_by_its_line(fault):
    model = faults.Faulty(fault)
    figures, _ = inside_step.train(model, torch.randn(256, 512), 2.5)
    [finding] = findings("host_bound", figures)
    cause = finding["causes"][0]
    assert (cause["file"], cause["line"], cause["name"]) == (faults.__file__, line_of(fault), fault.__name__)
    # On a crowded machine a part of it can be under a slowdown.
    elsewhere = sum(each["seconds"] or 0 for each in figures["findings"] if each is not finding)
    truth = sum(model.faults.seconds)
    assert 0.6 * (truth - elsewhere) <= cause["seconds"] <= 1.4 * truth
    assert finding["seconds"] <= figures["step_breakdown"]["host_seconds"] < figures["seconds"]["productive"]


def builds_a_layer(model, x):
    torch.nn.Linear(1024, 1024)  # cause


def test_a_layer_that_is_built_in_each_step_is_named_though_its_time_is_in_operators():
    figures, _ = inside_step.train(faults.Faulty(builds_a_layer), torch.randn(256, 512), 2.5)
    [finding] = findings("host_bound", figures)
    assert (finding["causes"][0]["file"], finding["causes"][0]["line"]) == (__file__, line_of(builds_a_layer))


def test_the_trainers_overflow_debugging_is_named_in_place_of_the_model():
    from telemetry_callbacks.transformers import TelemetryCallback
    from tests.support import transformers_jobs as jobs

    deadline = time.monotonic() + 3

    def stop_in_time(state, control):
        control.should_training_stop = time.monotonic() > deadline and state.global_step > 100

    callbacks = TelemetryCallback(**quiet()), jobs.Calls(on_step_end=stop_in_time)
    model = jobs.tiny_model()
    model.set_attn_implementation("eager")  # the debugging cannot read a mask of booleans
    arguments = {"max_steps": 10_000, "debug": "underflow_overflow"}
    jobs.trainer(*callbacks, model=model, data=jobs.Stream(), **arguments).train()
    [finding] = findings("host_bound")
    assert finding["causes"][0]["file"].endswith("debug_utils.py")


def test_the_length_of_a_step_is_right_in_a_run_that_starts_late():
    model, batch = faults.Faulty(faults.sleeps), torch.randn(256, 512)
    run_steps(model, batch, 150, first=100_000)
    [finding] = findings("host_bound")
    assert f"of a step of {duration(report()['seconds']['productive'] / 150)}." in finding["evidence"]


class Kept(Sink):
    def __init__(self):
        super().__init__()
        self.values = {}

    def write(self, records):
        for record in records:
            self.values |= record.values


def test_a_lightning_fit_shows_its_loop_in_the_terminal_the_page_and_the_sinks(capsys):
    from telemetry_callbacks.lightning import TelemetryCallback
    from tests.support import lightning_jobs as jobs

    class Looping(jobs.Model):
        def training_step(self, batch, batch_idx):
            faults.loop_over_numbers(self, batch)
            return self.loss(batch)

    callback = TelemetryCallback(**quiet(html_report=True, sinks=[sink := Kept()]))
    jobs.trainer(callback, max_time={"seconds": 2}).fit(Looping(), jobs.loader(2000))
    place = f"_step_faults.py:{line_of(faults.loop_over_numbers)} in loop_over_numbers"
    text = printed(capsys, "report")
    assert "The step waits for Python: up to" in text and f"* {place}" in text and "is small" not in text
    page = Path("telemetry/run/report.html").read_text()
    assert place in page[page.index('id="inside"') :]
    assert sink.values["perf/step_host_percent"] > 50
    parts = report()["step_breakdown"]
    assert parts["lines"][0]["name"] == "loop_over_numbers" and "looks" in parts["sources"]["host_seconds"]
    assert (parts["communication_seconds"], parts["copy_seconds"]) == (None, None)


@pytest.mark.parametrize(
    ("name", "is_small"), [("a tiny, deep transformer by hand", True), ("a perceptron", False)]
)
def test_a_healthy_model_has_no_line_blamed_and_a_tiny_one_is_told_so(name, is_small):
    figures, _ = inside_step.train(*healthy_models()[name](), 1.5)
    assert not findings("host_bound", figures) + findings("slow_setting", figures)
    assert figures["step_breakdown"]["host_seconds"] is not None
    assert figures["step_breakdown"]["small_model"] is is_small


def run_steps(model, batch, steps, first=0, **options):
    optimizer = model.optimizer()
    with Telemetry(**quiet(**options)) as telemetry:
        for step in range(first, first + steps):
            with telemetry.step(step):
                optimizer.zero_grad()
                model(batch + torch.rand(1)).backward()
                optimizer.step()


def test_anomaly_detection_is_named_in_place_of_a_line_and_compare_shows_it(capsys):
    model, batch = perceptron(16, 10, 8)
    run_steps(model, batch, 20, run_name="plain")
    with torch.autograd.set_detect_anomaly(True):
        figures, _ = inside_step.train(model, batch, 1.5)
        run_steps(model, batch, 20, run_name="checked")
    [finding] = findings("slow_setting", figures)
    assert finding["title"] == "Anomaly detection is on" and "Weights do not change" in finding["advice"]
    assert finding["seconds"] > 0.4 * figures["seconds"]["productive"]
    assert not findings("host_bound", figures) and not figures["step_breakdown"]["small_model"]
    assert "anomaly_detection" in printed(capsys, "compare", "telemetry/plain", "telemetry/checked")


def test_anomaly_detection_without_its_check_for_nan_is_named_too():
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        figures, _ = inside_step.train(*perceptron(16, 10, 8), 1.5)
    assert [each["title"] for each in findings("slow_setting", figures)] == ["Anomaly detection is on"]


def test_the_anomaly_detection_that_the_compiler_turns_on_is_not_the_jobs():
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)

        @staticmethod
        def backward(context, gradient):
            if torch.is_anomaly_enabled():
                traced.append(time.sleep(0.7))  # so that the worker looks meanwhile
            return gradient * 2

    traced, weight = [], torch.ones(4, requires_grad=True)
    compiled = aot_function(Slow.apply, lambda graph, _: make_boxed_func(graph))
    with Telemetry(**quiet()) as telemetry:
        for step in range(8):
            with telemetry.step(step):
                (compiled if step > 4 else torch.sin)(weight).sum().backward()
    assert traced and "anomaly_detection" not in report()["settings"] and not findings("slow_setting")


def test_a_survey_goes_on_past_a_rollout_until_it_has_seen_the_rest_of_the_step():
    model, batch = perceptron(16, 10, 8)
    with Telemetry(**quiet()) as telemetry:
        for step in range(30):
            with telemetry.step(step):
                with telemetry.phase("rollout", productive=True):
                    time.sleep(1.8 * (step == 3))
                end = time.monotonic() + 0.02
                while time.monotonic() < end:
                    model(batch)
    assert report()["step_breakdown"]["host_seconds"] > 0.1


def test_weights_and_random_numbers_are_the_same_and_nothing_is_compiled_again():
    def train(find_causes):
        torch._dynamo.reset()
        torch.manual_seed(0)
        graphs, (model, batch) = [], perceptron(256, 3, 256)
        model.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
        run_steps(model, batch, 250, run_name=str(find_causes), find_causes=find_causes)
        return [weight.tolist() for weight in model.parameters()], torch.rand(1).item(), len(graphs)

    assert train(True) == train(False)
    torch._dynamo.reset()
    surveyed, plain = (load_report(f"telemetry/{name}").to_dict()["step_breakdown"] for name in (True, False))
    assert surveyed["host_seconds"] is not None and plain["host_seconds"] is None
    assert not [thread for thread in threading.enumerate() if thread.name == "telemetry-burst"]


def test_a_step_without_a_framework_gets_lines_but_no_verdict(capsys):
    with Telemetry(**quiet()) as telemetry:
        for step in range(60):
            with telemetry.step(step):
                time.sleep(0.02)
    parts = report()["step_breakdown"]
    assert parts["host_seconds"] is None and parts["lines"][0]["file"] == __file__
    assert not findings("host_bound")
    assert "In the step Not examined: whether the device waits for Python" in printed(capsys, "report")


@pytest.mark.parametrize("records_an_array", [True, False])
def test_a_loop_on_jax_is_charged_only_with_the_python_that_its_device_waits_for(records_an_array):
    import jax

    multiply, matrix = jax.jit(lambda x: (x @ x @ x).mean()), jax.numpy.ones((800, 800))
    multiply(matrix).block_until_ready()
    began = time.perf_counter()
    multiply(matrix).block_until_ready()
    seconds = time.perf_counter() - began

    def hidden():
        time.sleep(seconds / 3)

    def exposed():
        time.sleep(2 * seconds)

    with Telemetry(**quiet()) as telemetry:
        step = 0
        while time.perf_counter() < began + 2:
            with telemetry.step(step):
                loss = multiply(matrix)
                hidden()
                value = float(loss)
                exposed()
                telemetry.record({"loss": loss if records_an_array else value})
            step += 1
    [finding] = findings("host_bound")
    assert [cause["name"] for cause in finding["causes"]] == ["exposed"]
    assert "dispatched" in report()["step_breakdown"]["sources"]["host_seconds"]


def test_a_short_line_is_named_among_many_jax_arrays_with_no_call_of_record():
    import jax

    update = jax.jit(lambda weights: [each * 0.999 for each in weights], donate_argnums=0)
    weights = update([jax.numpy.ones(4) + index for index in range(300)])
    words, truth, step = [str(index * 7919 % 10007) for index in range(30_000)], 0.0, 0

    def sorts_words():
        sorted(words)  # cause

    with Telemetry(**quiet()) as telemetry:
        until = time.monotonic() + 2.5
        while time.monotonic() < until:
            with telemetry.step(step):
                began = time.perf_counter()
                sorts_words()
                truth += time.perf_counter() - began
                weights = jax.block_until_ready(update(weights))
            step += 1
    [finding] = findings("host_bound")
    assert finding["causes"][0]["name"] == "sorts_words"
    assert finding["causes"][0]["seconds"] == pytest.approx(truth, rel=0.35)


def test_a_tokenizer_inside_the_step_is_named():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "a": 1}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")

    def tokenizes(model, x):
        tokenizer(["a b " * 50] * 128, padding=True, return_tensors="pt")

    figures, _ = inside_step.train(faults.Faulty(tokenizes), torch.randn(256, 512), 2.5)
    [finding] = findings("host_bound", figures)
    assert finding["causes"][0]["name"] == "tokenizes"


def test_no_findings_says_what_was_not_examined(clock, capsys):
    with Telemetry(**quiet()) as telemetry:
        for step in range(60):
            with telemetry.step(step):
                clock.sleep(1)
    text = printed(capsys, "report")
    assert re.search(r"No findings\. Examined: input, .* Not examined: the inside of the step", text)
    main(["report", "--json"])
    assert json.loads(capsys.readouterr().out)["step_breakdown"]["sources"] == {}


def test_a_pause_holds_a_burst_off_and_it_goes_on_afterwards():
    timeline = tl.Timeline(time.perf_counter_ns)
    timeline.enter(tl.COMPUTE)
    scheduler = BurstScheduler(timeline, True, Guard())
    scheduler.start(survey := StepSurvey(timeline, "cpu", None, 0.004, Guard()))
    time.sleep(0.15)
    scheduler.pause()
    before = len(survey.tally.looks)
    time.sleep(0.15)
    assert 0 < before == len(survey.tally.looks) and survey.ended_ns is None
    scheduler.resume()
    time.sleep(0.15)
    scheduler.close()
    assert len(survey.tally.looks) > before and survey.ended_ns is not None
