"""`save_on_preemption` and `should_stop`, with real signals to real ranks."""

import pytest

from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet
from tests.support.processes import run_python
from tests.training.preemption.cases import CASES


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    run_python("-m", "tests.training.preemption.cases", cwd=folder, timeout=500)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_case(results, name):
    problem = (results / name).read_text()
    assert not problem, problem


@pytest.mark.parametrize(
    ("job", "backend"),
    [
        ("loop", ""),
        ("lightning", ""),
        ("transformers", ""),
        *[("keras", b) for b in ("jax", "torch", "tensorflow")],
    ],
)
def test_the_soak_in_short(job, backend):
    notices = 1 if backend else 3
    done = run_python(
        "-m",
        "tests.training.preemption.soak",
        job,
        "--notices",
        notices,
        env={"KERAS_BACKEND": backend or "jax"},
    )
    assert "same weights" in done.stdout


@pytest.mark.parametrize(("folder", "error"), [(True, TypeError), ("", ValueError), ("s3://a/b", ValueError)])
def test_the_option_takes_a_folder(folder, error):
    with pytest.raises(error, match="save_on_preemption"):
        Telemetry(save_on_preemption=folder)


def test_should_stop_is_false_outside_an_attempt():
    telemetry = Telemetry(**quiet(enabled=False))
    with telemetry, telemetry.step(0):
        assert telemetry.should_stop is False
