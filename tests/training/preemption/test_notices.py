"""`save_on_preemption`, `should_stop` and `request_stop`, with real signals to real ranks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet
from tests.support.processes import run_python
from tests.support.repeats import repeats

pytestmark = pytest.mark.warm("keras")

# Read as text, so that collecting them imports no framework.
CASES = [
    pytest.param(path.stem, name, id=f"{path.stem.removesuffix('_cases')}-{name}")
    for path in sorted(Path(__file__).parent.glob("*_cases.py"))
    for name in re.findall(r"^def (case_\w+)", path.read_text(), re.MULTILINE)
]


@pytest.fixture(scope="module")
def server():
    command = [sys.executable, "-m", "tests.training.preemption.case_server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, "KERAS_BACKEND": "torch"}, **pipes) as process:
        yield process


@pytest.mark.parametrize(("module", "name"), CASES)
def test_case(server, tmp_path, module, name):
    print(module, name, tmp_path, file=server.stdin, flush=True)
    code, failure = server.stdout.readline().strip(), tmp_path / "failure"
    assert code == "0", failure.read_text() if failure.exists() else "The case did not end."


@pytest.mark.parametrize("trainer", ["keras-jax", "keras-tensorflow"])
def test_the_soak_in_short_on_other_backends(trainer):
    notices = repeats(1, 2)
    output = run_python("-m", "tests.training.preemption.soak", trainer, "--notices", notices).stdout
    assert f"{notices} of {notices} notices" in output


@pytest.mark.parametrize(("folder", "error"), [(True, TypeError), ("", ValueError), ("s3://a/b", ValueError)])
def test_the_option_takes_a_folder(folder, error):
    with pytest.raises(error, match="save_on_preemption"):
        Telemetry(save_on_preemption=folder)


def test_should_stop_is_false_outside_an_attempt():
    telemetry = Telemetry(**quiet(enabled=False))
    telemetry.request_stop()
    with telemetry, telemetry.step(0):
        assert telemetry.should_stop is False


def test_a_request_before_the_loop_is_kept_for_it_and_for_no_later_one():
    telemetry = Telemetry(**quiet())
    telemetry.request_stop()
    for expected in (True, False):
        with telemetry:
            with telemetry.step(0):
                pass
            assert telemetry.should_stop is expected
