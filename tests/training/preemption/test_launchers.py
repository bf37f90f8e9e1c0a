"""What a job says where its launcher keeps a notice from the save, and the Kubernetes manifest."""

import signal
import sys
import threading
from pathlib import Path

import kubernetes_validate
import psutil
import pytest
import yaml

from telemetry_callbacks import Telemetry
from telemetry_callbacks._training.preemption import launchers
from tests.support.accounting import quiet, report

MANIFEST = Path(__file__).parents[3] / "examples" / "kubernetes.yaml"


def run(clock, **options):
    """Ten steps, and then an ending that is known to be a preemption."""
    ending = type("SIGTERMException", (Exception,), {})
    with pytest.raises(ending), Telemetry(**quiet(**options)) as telemetry:
        for step in range(10):
            with telemetry.step(step):
                clock.sleep(10)
        raise ending


def parent_named(monkeypatch, name, command):
    parent = type("Parent", (), {"pid": 1, "name": lambda _: name})()
    monkeypatch.setattr(psutil.Process, "parents", lambda _: [parent])
    monkeypatch.setattr(psutil.Process, "cmdline", lambda _: command)


OBSTACLES = [
    ({"SLURM_JOB_ID": "7"}, "bash", "with srun"),
    ({"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}, "bash", None),
    ({"SM_TRAINING_ENV": "{}"}, "python", "SageMaker"),
    ({"ACCELERATE_MIXED_PRECISION": "no"}, "accelerate", "kills the job 5 s after"),
    ({"ACCELERATE_MIXED_PRECISION": "no", "TORCHELASTIC_RUN_ID": "none"}, "accelerate", None),
    ({"ACCELERATE_MIXED_PRECISION": "no"}, "bash", None),
    ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, "bash", "with `exec`"),
    ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, "tini", None),
]


@pytest.mark.parametrize(("variables", "parent", "words"), OBSTACLES)
def test_the_warning_and_the_findings_say_what_to_change(
    clock, monkeypatch, caplog, variables, parent, words
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    parent_named(monkeypatch, parent, ["python", f"/bin/{parent}", "launch", "train.py"])
    run(clock, run_name="without")
    assert "may go unsaved" not in caplog.text
    advice = " ".join(finding["advice"] for finding in report("without")["findings"])
    assert ("save_on_preemption" in advice) is (words is None) and (words or "") in advice
    run(clock, save_on_preemption="checkpoints")
    assert caplog.text.count("may go unsaved") == (words is not None) and (words or "") in caplog.text


def test_windows_is_warned_of(clock, monkeypatch, caplog):
    monkeypatch.setattr(launchers, "sys", type("Windows", (), {"platform": "win32", "modules": sys.modules}))
    run(clock, save_on_preemption="checkpoints")
    assert "Windows ends a process" in caplog.text


def test_a_side_thread_is_warned_of_and_leaves_the_signal_alone(clock, caplog):
    (
        thread := threading.Thread(target=run, args=(clock,), kwargs={"save_on_preemption": "checkpoints"})
    ).start()
    thread.join()
    assert "request_stop()" in caplog.text and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("version", ["1.33", kubernetes_validate.utils.latest_version()])
def test_the_manifest_fits_the_schema(version):
    manifest = yaml.safe_load(MANIFEST.read_text())
    kubernetes_validate.validate(manifest, version, strict=True)
    assert manifest["spec"]["template"]["spec"]["restartPolicy"] == "Never"  # a failure policy demands it
    manifest["spec"]["podFailurePolicy"]["rule"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest, version, strict=True)
