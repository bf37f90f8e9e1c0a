"""Scripts that know nothing of us, in real processes and under real launchers."""

import json
import signal
import sys
from pathlib import Path

import pytest

from tests.support.accounting import report
from tests.support.processes import free_port, run_python

SCRIPT = Path(__file__).with_name("plain_script.py")
RUN = ("-m", "telemetry_callbacks", "run", "--run-name", "run", "--set", "sinks=none")
KERAS_SCRIPT = """
import keras, numpy
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x, callbacks = numpy.ones((12, 2)), [keras.callbacks.TerminateOnNaN()]
model.fit(x, x[:, :1], 4, 2, 0, callbacks)
container = keras.callbacks.CallbackList(add_history=True, model=model, epochs=1, steps=3)
model.fit(x, x[:, :1], batch_size=4, callbacks=container)
model.evaluate(x, x[:, :1], verbose=0)
model.predict(x, verbose=0)
print(len(callbacks), len(container.callbacks))
"""


def measured(*arguments, expect=0, env=None):
    return run_python(*RUN, "--", sys.executable, *arguments, expect=expect, env=env)


def attempts():
    return [(attempt["status"], attempt["end_step"]) for attempt in report()["attempts"]]


def test_planted_costs_are_found_and_the_script_is_unchanged():
    bare = run_python(SCRIPT)
    done = measured(SCRIPT, "--fetch", 0.02, "--work", 0.02, "--megabytes", 30)
    assert done.stdout == bare.stdout
    assert "goodput" in done.stderr.lower() and "no training" not in done.stderr
    figures, stopwatch = report(), json.loads(Path("stopwatch.json").read_text())
    seconds = figures["seconds"]
    seconds["productive"] += seconds.get("compilation", 0)  # a slow first step is called warm-up
    for category, truth in stopwatch.items():
        assert seconds[category] == pytest.approx(truth, abs=0.02 * figures["wall_seconds"]), category
    assert (attempts(), figures["throughput"]["samples"]) == ([("completed", 40)], 320)


def test_endings_and_restarts_that_never_resume():
    killed = "import signal; os.kill(os.getpid(), signal.SIGTERM); time.sleep(30)"
    measured(SCRIPT, "--workers", 1, "--then", killed, expect=-signal.SIGTERM)
    measured(SCRIPT, "--in-child", "--then", "1 / 0", expect=1)
    measured("-m", "tests.cli.run.plain_script", "--epochs", 1, "--code", 3, expect=3)
    figures = report()
    assert attempts() == [("preempted", 20), ("failed", 20), ("failed", 20)]
    assert figures["attempts"][1]["error"] == "ZeroDivisionError"
    assert figures["seconds"]["lost_progress"] > 0 and figures["seconds"]["downtime"] > 0
    assert [attempt["start_step"] for attempt in figures["attempts"]] == [0, 0, 0]
    assert [path.name for path in Path("telemetry").iterdir()] == ["run"]


@pytest.mark.parametrize("late", [0, 2.5])
def test_two_ranks_under_torchrun(late):
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port())
    measured(SCRIPT, "--epochs", 1, "--sgd")
    job = (SCRIPT, "--fetch", 0.03, "--work", 0.005, "--sgd", "--resume", "--late", late)
    done = measured(*launcher, "--master-addr", "127.0.0.1", *job)
    figures = report()
    assert (attempts(), figures["throughput"]["samples"]) == ([("completed", 20), ("completed", 60)], 800)
    assert [(each["rank"], each["cause"]) for each in figures["stragglers"]] == [(1, "data")]
    assert "no training" not in done.stderr and "telemetry:" not in done.stderr.replace(
        "telemetry: Strag", ""
    )


def test_keras_gets_its_callback_and_the_scripts_lists_stay_as_they_are():
    done = measured("-c", KERAS_SCRIPT, env={"KERAS_BACKEND": "torch"})
    assert done.stdout == "1 1\n"
    assert (attempts(), report()["throughput"]["samples"]) == ([("completed", 6), ("completed", 9)], 36)
    assert [stage["samples"] for stage in report()["stages"]] == [12]
