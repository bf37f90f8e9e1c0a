"""Nothing of ours spoils a checkpoint, an exit code or the data, or keeps the training thread waiting."""

import enum
import itertools
import os
import pickletools
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from pickle import dumps

import pytest

from telemetry_callbacks import Telemetry, load_report
from tests.support.accounting import journals, quiet
from tests.support.processes import finish, run_python, start_python
from tests.support.stores import eventually


class Name(str, enum.Enum):
    BASELINE = "baseline"


def test_state_holds_only_built_in_types():
    with Telemetry(**quiet(run_name=Name.BASELINE, labels={Name.BASELINE: Name.BASELINE})) as telemetry:
        for step in range(2):
            with telemetry.step(step), telemetry.phase(Name.BASELINE):
                time.sleep(0.001)
        states = [telemetry.state_dict()]
    for state in [*states, telemetry.state_dict()]:
        assert not [op.name for op, _, _ in pickletools.genops(dumps(state)) if "GLOBAL" in op.name]
        assert state["run_name"] == "baseline"
    report = load_report("telemetry/baseline").to_dict()
    assert report["labels"] == {"baseline": "baseline"} and "custom/baseline" in report["seconds"]


def test_a_checkpoint_with_such_a_name_resumes():
    from lightning.pytorch.callbacks import ModelCheckpoint

    from telemetry_callbacks.lightning import TelemetryCallback
    from tests.support.lightning_jobs import Model, loader, trainer

    for epochs, path in ((1, None), (2, "saved/last.ckpt")):
        callbacks = (
            TelemetryCallback(**quiet(run_name=Name.BASELINE)),
            ModelCheckpoint("saved", save_last=True),
        )
        trainer(*callbacks, max_epochs=epochs, enable_checkpointing=True).fit(
            Model(), loader(3), ckpt_path=path
        )
    attempts = load_report("telemetry/baseline").to_dict()["attempts"]
    assert [(attempt["start_step"], attempt["end_step"]) for attempt in attempts] == [(0, 3), (3, 6)]


CHATTY = """
import signal, sys
from telemetry_callbacks import Telemetry
if sys.argv[1] == "sigpipe":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
sinks = ["console"] if sys.argv[1] == "console" else []
with Telemetry(sinks=sinks, log_every_n_steps=1, html_report=False) as telemetry:
    for step in range(3):
        with telemetry.step(step):
            if sys.argv[1] == "warning":
                telemetry.record(["no dict"])
"""


@pytest.mark.parametrize("case", ["summary", "sigpipe", "console", "warning", "full disk"])
def test_output_that_nobody_takes_leaves_the_exit_code_alone(case):
    reader, writer = os.pipe()
    os.close(reader)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open(writer, "wb") as pipe, open("/dev/full", "wb") as full:
        output = full if case == "full disk" else pipe
        assert (
            subprocess.call([sys.executable, "-c", CHATTY, case], stdout=output, stderr=output, env=env) == 0
        )


SLOW_VALUE = """
import pathlib, threading, time
from telemetry_callbacks import Telemetry

class Slow(float):
    def __float__(self):
        pathlib.Path(f"read by {threading.current_thread().name}").touch()
        time.sleep(30)
        return 1.0

with Telemetry(run_name="run", sinks=[], log_every_n_steps=2) as telemetry:
    for step in range(4):
        with telemetry.step(step):
            telemetry.record({"slow": Slow()})
    began = time.monotonic()
    state = telemetry.state_dict()
    pathlib.Path("saved").write_text(f"{state['run_name']} {time.monotonic() - began}")
    time.sleep(60)
"""


def test_a_value_that_is_slow_to_read_holds_up_neither_a_checkpoint_nor_the_end():
    job = start_python("-c", SLOW_VALUE)
    name, seconds = eventually(lambda: Path("saved").exists() and Path("saved").read_text(), 60).split()
    job.terminate()
    finish(job, -signal.SIGTERM)
    assert name == "run" and float(seconds) < 3
    assert [path.name for path in Path().glob("read by *")] == ["read by telemetry-values"]
    report = load_report("telemetry/run").to_dict()
    assert (report["status"], report["steps"]) == ("preempted", 4)
    assert any("too long to read" in note for note in report["notes"])


class Loader(list):
    sampler = "its sampler"


@pytest.mark.parametrize("enabled", [True, False])
def test_a_tracked_loader_serves_every_epoch_as_the_loader_would(enabled):
    steps = itertools.count()
    with Telemetry(**quiet(enabled=enabled)) as telemetry:
        loader = telemetry.track(Loader([[0, 1]] * 10))
        assert (len(loader), loader.sampler) == (10, "its sampler")
        for length in (10, 4, 10, 10):
            for _ in itertools.islice(loader, length + (length == 10)):
                with telemetry.step(next(steps)):
                    pass
    assert next(steps) == 34
    if enabled:
        assert load_report("telemetry/run").to_dict()["throughput"]["samples"] == 68


def test_an_iterator_over_a_tracked_loader_goes_on_in_slices():
    with Telemetry(**quiet()) as telemetry:
        batches = iter(telemetry.track([1, 2, 3]))
        assert (next(batches), list(batches), next(batches, None)) == (1, [2, 3], None)
        assert list(telemetry.track(iter("ab"))) == ["a", "b"]


def test_threads_that_close_at_once_end_the_attempt_once_and_all_wait_for_it(capsys):
    telemetry = Telemetry(**quiet(print_summary=True))
    for step in range(3):
        with telemetry.step(step):
            pass
    together, seen = threading.Barrier(6), []

    def close():
        together.wait()
        telemetry.close()
        seen.append(load_report("telemetry/run").to_dict()["status"])

    threads = [threading.Thread(target=close) for _ in range(5)]
    for thread in threads:
        thread.start()
    close()
    for thread in threads:
        thread.join()
    assert seen == ["completed"] * 6 and len(journals("run")) == 1
    assert capsys.readouterr().out.count("Run run:") == 1
    Telemetry(**quiet(run_name="next")).__enter__().close()  # takes off the signal handler, if one was left


SIGNAL_WHILE_CLOSING = """
import os, signal, time
from telemetry_callbacks import Telemetry
from telemetry_callbacks.sinks import Sink

class Signalling(Sink):
    def write(self, records): ...
    def close(self):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.3)

with Telemetry(run_name="run", sinks=[Signalling()]) as telemetry:
    for step in range(3):
        with telemetry.step(step):
            pass
time.sleep(60)
"""


def test_sigterm_in_the_middle_of_closing_ends_the_process_with_a_whole_journal():
    run_python("-c", SIGNAL_WHILE_CLOSING, expect=-signal.SIGTERM, timeout=50)
    report = load_report("telemetry/run").to_dict()
    assert (report["status"], report["steps"], report["skipped_lines"]) == ("completed", 3, 0)


SUSPENDED = """
import pathlib, time
from telemetry_callbacks import Telemetry

with Telemetry(run_name="run", sinks=[], hang_timeout_seconds=2.5) as telemetry:
    step = 0
    while not pathlib.Path("enough").exists():
        with telemetry.step(step):
            time.sleep(0.01)
        step += 1
        if step == 30:
            pathlib.Path("running").touch()
"""


def test_a_suspension_is_told_from_a_hang():
    job = start_python("-c", SUSPENDED)
    eventually(Path("running").exists, 60)
    job.send_signal(signal.SIGSTOP)
    time.sleep(3.5)
    job.send_signal(signal.SIGCONT)
    time.sleep(0.3)
    Path("enough").touch()
    finish(job)
    report = load_report("telemetry/run").to_dict()
    assert [event["name"] for event in report["events"]] == ["suspension"]
    assert report["findings"][0]["title"] == "The process was suspended"
