"""`doctor` as a user runs it, and on machines that are broken in various ways."""

import json
import os
import sys
from pathlib import Path

import pytest

from telemetry_callbacks._cli import main
from telemetry_callbacks._cli.doctor import running, suites
from telemetry_callbacks._cli.doctor.suites import SUITES

ON_TORCH = [
    pytest.param(
        name, marks=pytest.mark.warm({"torch": "torch", "keras": "keras"}.get(suite.framework, "trainers"))
    )
    for name, suite in SUITES.items()
    if "torch" in suite.packages
]


@pytest.fixture
def doctor(capsys):
    def run(*args, expect=0):
        code = main(["doctor", "--json", *map(str, args)])
        out = capsys.readouterr().out
        assert code == expect, out
        return {check["name"]: check for check in json.loads(out)["checks"]}

    return run


@pytest.fixture
def before_checks(monkeypatch):
    """Runs some code in each child first."""

    def plant(code):
        start = "import sys; from telemetry_callbacks._cli.doctor.child import main; main(*sys.argv[1:])"
        monkeypatch.setattr(running, "CHILD", [sys.executable, "-c", f"{code}\n{start}"])

    return plant


def having(status, checks):
    return [name for name, check in checks.items() if check["status"] == status]


def test_with_no_framework_and_inside_an_allocation(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(running, "installed", lambda package: None)
    for name, value in {"RANK": "3", "WORLD_SIZE": "8", "SLURM_PROCID": "3", "SLURM_NTASKS": "8"}.items():
        monkeypatch.setenv(name, value)
    Path("logs/mine").mkdir(parents=True)
    assert main(["doctor", "--log-dir", "logs"]) == 0
    out = capsys.readouterr().out
    assert "\n5 passed, 0 failed, " in out
    assert "passed   log-dir/cpu/round_trip" in out
    assert "skipped  lightning/cpu/time, weights, cost; lightning/gpu/time" in out
    assert "lightning is not installed" in " ".join(out.split())
    assert out.isascii() and str(tmp_path) not in out
    assert [str(path) for path in Path().rglob("*")] == ["logs", "logs/mine"]


def test_a_clock_that_runs_fast_fails(doctor, before_checks):
    before_checks(
        "import time, telemetry_callbacks._core.clock as clock\n"
        "clock.current.now_ns = lambda: time.perf_counter_ns() * 3 // 2"
    )
    checks = doctor("--only", "python", expect=1)
    assert having("failed", checks) == ["python/cpu/time", "python/cpu/restart"]
    (figure,) = [figure for figure in checks["python/cpu/time"]["figures"] if figure["name"] == "step time"]
    assert figure["measured"] == pytest.approx(1.5 * figure["truth"], rel=0.1)


def test_a_fault_that_the_library_hides_from_training_fails(doctor, before_checks):
    before_checks(
        "from telemetry_callbacks._platform.probes import hardware; hardware.HardwareProbe.sample = None"
    )
    (check,) = doctor("--only", "log-dir", "--log-dir", "logs", expect=1).values()
    assert check["reason"].startswith("The library warned: Sampling the hardware failed (TypeError")


@pytest.mark.parametrize(
    ("code", "timeout", "reason"),
    [
        ("import time; time.sleep(60)", 0.3, "It did not finish within 0.3 s. --timeout allows more."),
        ("import os, sys; sys.exit(os.getcwd() + '/x\\x1b')", 60, "The process ended with code 1: ./x\\x1b"),
    ],
)
def test_a_child_that_hangs_or_dies_is_a_result(doctor, before_checks, code, timeout, reason):
    before_checks(code)
    first, *rest = doctor("--only", "python", "--timeout", timeout, expect=1).values()
    assert (first["status"], first["reason"]) == ("failed", reason)
    assert [check["status"] for check in rest] == ["skipped"] * 3


def test_a_framework_that_does_not_import_is_skipped(doctor, monkeypatch, tmp_path):
    (tmp_path / "jax.py").write_text("raise OSError('libcudnn.so is missing')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([".", os.environ.get("PYTHONPATH", "")]))
    checks = doctor("--only", "keras-jax")
    assert having("skipped", checks) == list(checks)
    assert "libcudnn.so is missing" in checks["keras-jax/cpu/time"]["reason"]


def test_a_log_folder_that_cannot_be_written_fails_and_is_not_named(doctor):
    Path("secret-project").touch()
    (check,) = doctor("--only", "log-dir", "--log-dir", "secret-project/logs", expect=1).values()
    assert "Not a directory" in check["reason"] and "secret" not in check["reason"]


@pytest.mark.parametrize(
    "args", [["--timeout", "0"], ["--timeout", "nan"], ["--only", "x"], ["--log-dir", ""]]
)
def test_bad_options_are_refused(args, capsys):
    assert main(["doctor", *args]) == 2
    assert args[0] in capsys.readouterr().err


@pytest.mark.warm("keras")
@pytest.mark.parametrize("name", ["keras-jax", "keras-tensorflow"])
def test_the_frameworks_pass_on_the_cpu(doctor, monkeypatch, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    checks = doctor("--only", name)
    assert f"{name}/cpu/time" in having("passed", checks)
    assert having("skipped", checks) == list(SUITES[name].checks("gpu"))


@pytest.mark.parametrize("name", ON_TORCH)
def test_the_frameworks_on_torch_pass_on_simulated_gpus_and_then_on_the_cpu(doctor, monkeypatch, name):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(running, "CHILD", [sys.executable, "-m", "tests.cli.doctor.on_simulated_cuda"])
    checks = doctor("--only", name)
    assert list(checks) == [*SUITES[name].checks("gpu"), *SUITES[name].checks("cpu")]
    assert set(having("skipped", checks)) <= {"torch/gpu/compilation", "torch/gpu/idle_share"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, suite in SUITES.items() if suite.on_accelerator])
def test_on_a_real_gpu(doctor, name):
    if not all(map(suites.installed, SUITES[name].packages)):
        pytest.skip(f"needs {', '.join(SUITES[name].packages)}")
    if name == "two-ranks" and pytest.importorskip("torch").cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    checks = doctor("--only", name)
    assert any("/gpu/" in check for check in having("passed", checks)), checks


def test_the_manual_names_every_suite_and_check():
    page = (Path(__file__).parents[3] / "docs" / "doctor.md").read_text()
    for suite in suites.SUITES.values():
        names = [suite.name, *(check.partition(".")[2] for check in (*suite.on_cpu, *suite.on_accelerator))]
        assert [name for name in names if f"`{name}`" not in page] == []
