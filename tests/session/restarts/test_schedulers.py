"""Names, hosts and log folders under the schedulers and containers that restart a job."""

import json
import socket
import uuid
from pathlib import Path

import pytest

from telemetry_callbacks import Telemetry, list_runs, load_report
from telemetry_callbacks._session import containers
from tests.support.accounting import journals, quiet, report
from tests.support.loops import Crash, new_process, train
from tests.support.processes import finish, start_ranks

KUBERNETES = {"KUBERNETES_SERVICE_HOST": "unused"}


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("first", "retry", "name"),
    [
        ({"AWS_BATCH_JOB_ID": "a1#0"}, {"AWS_BATCH_JOB_ID": "a1#3"}, "batch-a1"),
        ({"AWS_BATCH_JOB_ID": "a1:2"}, {"AWS_BATCH_JOB_ATTEMPT": "2"}, "batch-a1_2"),
        ({"TRAINING_JOB_NAME": "tune-7"}, {}, "sagemaker-tune-7"),
        ({"CLOUD_ML_JOB_ID": "42", "CLOUD_ML_TRIAL_ID": "2"}, {}, "vertex-42_2"),
        ({"PBS_JOBID": "81.server"}, {}, "pbs-81-server"),
        ({"LSB_JOBID": "81", "LSB_JOBINDEX": "0"}, {}, "lsf-81"),
        ({"LSB_JOBID": "81", "LSB_JOBINDEX": "2"}, {}, "lsf-81_2"),
    ],
)
def test_a_retried_job_is_one_run_with_its_downtime(clock, monkeypatch, first, retry, name):
    new_process(clock)
    set_variables(monkeypatch, first | {"TORCHELASTIC_RUN_ID": "drawn-once"})
    train(clock, [1] * 5, error=Crash(), run_name=None)
    clock.sleep(30)
    new_process(clock)
    set_variables(monkeypatch, retry | {"TORCHELASTIC_RUN_ID": "drawn-again"})
    train(clock, [1] * 5, run_name=None)
    assert [path.name for path in Path("telemetry").iterdir()] == [name]
    figures = report(name)
    assert (figures["seconds"]["downtime"], figures["seconds"]["lost_progress"]) == (30, 5)
    assert "#" not in json.loads(journals(name)[0].read_text().splitlines()[0])["automatic_labels"]["job"]


@pytest.mark.parametrize("variable", ["NODE_NAME", "K8S_NODE_NAME", "MY_NODE_NAME"])
def test_a_pods_host_is_its_node_and_its_process_can_still_be_checked(clock, monkeypatch, variable):
    set_variables(monkeypatch, KUBERNETES | {variable: "gpu-node-7"})
    train(clock, [1] * 5, error=Crash())
    [attempt] = report()["attempts"]
    assert attempt["host"] == attempt["cause"]["host"] == "gpu-node-7"
    assert "gpu-node-7" in json.dumps(list_runs("telemetry"))

    # With no end and a fresh heartbeat, only the look at its process can tell that it is dead.
    lines = [json.loads(line) for line in journals()[0].read_text().splitlines()]
    assert lines[0]["pod"] == socket.gethostname()
    for suffix, status in (("", "running"), ("0", "killed")):
        start = {**lines[0], "process": lines[0]["process"] + suffix}
        rest = [line for line in lines[1:] if line["type"] not in ("end", "exit")]
        journals()[0].write_text("".join(json.dumps(line) + "\n" for line in [start, *rest]))
        assert report()["status"] == status


def test_a_variable_of_that_name_means_nothing_outside_kubernetes(clock, monkeypatch):
    monkeypatch.setenv("NODE_NAME", "something else")
    train(clock, [1])
    assert report()["attempts"][0]["host"] == socket.gethostname()


def test_a_volume_is_told_from_the_root_file_system():
    assert containers._is_on_a_volume("/dev/not/there/yet") and not containers._is_on_a_volume("/not-there")


@pytest.fixture
def volume(tmp_path, monkeypatch):
    """A pod whose only mount is this folder."""
    set_variables(monkeypatch, KUBERNETES)
    mount = tmp_path / "volume"
    monkeypatch.setattr(
        containers, "_is_on_a_volume", lambda path: Path(path).absolute().is_relative_to(mount)
    )
    return mount


def test_the_default_log_folder_moves_beside_checkpoints_that_outlive_the_pod(clock, volume, caplog):
    telemetry = train(clock, [1] * 3, save_on_preemption=volume / "checkpoints")
    assert telemetry.run_dir == str(volume / "telemetry" / "run")
    assert load_report(telemetry.run_dir).to_dict()["steps"] == 3
    assert not Path("telemetry").exists() and not caplog.messages


@pytest.mark.parametrize("saves", [None, "checkpoints", "volume"])
def test_a_log_folder_that_dies_with_the_pod_is_warned_of_at_the_first_step(volume, saves, caplog):
    with Telemetry(**quiet(save_on_preemption=saves)) as telemetry, telemetry.step(0):
        [message] = caplog.messages
    assert "container's own disk" in message and Path("telemetry/run").exists()


def test_a_chosen_or_lasting_log_folder_is_left_alone(clock, volume, caplog, monkeypatch):
    assert train(clock, [1], log_dir="mine", save_on_preemption=volume / "a").run_dir.endswith("/mine/run")
    volume.mkdir()
    monkeypatch.chdir(volume)
    assert train(clock, [1], save_on_preemption=volume / "a/b").run_dir == str(volume / "telemetry/run")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ("bert-x7k2q", "bert-9mwzt", "bert"),  # a Job
        ("bert-7d9f8c6b5-x7k2q", "bert-7d9f8c6b5-9mwzt", "bert-7d9f8c6b5"),  # a Deployment
        ("bert-master-0", "bert-master-0", "bert-master-0"),
        ("bert-large", "bert-large", "bert-large"),
        ("a" * 58 + "x7k2q", "a" * 58 + "9mwzt", "a" * 58),
    ],
)
def test_the_pods_of_one_workload_make_one_run(clock, monkeypatch, first, second, name):
    for pod, error in ((first, Crash()), (second, None)):
        new_process(clock)
        set_variables(monkeypatch, KUBERNETES | {"HOSTNAME": pod, "TORCHELASTIC_RUN_ID": str(uuid.uuid4())})
        train(clock, [1] * 5, error=error, run_name=None)
        clock.sleep(30)
    seconds = report(f"k8s-{name}")["seconds"]
    assert (seconds["lost_progress"], seconds["downtime"]) == pytest.approx((5, 30))


def test_another_command_in_a_pod_is_another_run(clock, monkeypatch):
    set_variables(monkeypatch, KUBERNETES | {"HOSTNAME": "desk-0"})
    for script in ("first.py", "second.py"):
        new_process(clock)
        monkeypatch.setattr("sys.argv", [script])
        train(clock, [1] * 5, error=Crash(), run_name=None)
    assert sorted(path.name for path in Path("telemetry").iterdir()) == ["k8s-desk-0", "k8s-desk-0-2"]


def test_pods_of_one_job_that_work_side_by_side_are_separate_runs(clock, monkeypatch):
    set_variables(monkeypatch, KUBERNETES | {"HOSTNAME": "sweep-x7k2q"})
    new_process(clock)
    train(clock, [1] * 5, run_name=None)
    [journal] = journals("k8s-sweep")
    start, *rest = (json.loads(line) for line in journal.read_text().splitlines())
    alive = [{**start, "host": "sweep-9mwzt", "origin": start["origin"] + 60}]
    alive += [line for line in rest if line["type"] != "end"]
    journal.write_text("".join(json.dumps(line) + "\n" for line in alive))
    new_process(clock)
    assert train(clock, [1] * 5, run_name=None).run_dir.endswith("k8s-sweep-2")


def test_an_unnamed_run_in_a_pod_that_serves_many_jobs_is_warned_of(clock, volume, caplog, monkeypatch):
    monkeypatch.setenv("RAY_JOB_ID", "01000000")
    train(clock, [1], log_dir=volume, run_name=None)
    [message] = caplog.messages
    assert "TELEMETRY_RUN_NAME" in message


TWO_PODS = """
import os, socket, time
import torch.distributed as dist
from telemetry_callbacks import Telemetry
from tests.support.accounting import Keeping, quiet
dist.init_process_group("gloo")
os.environ.update(LOCAL_RANK="0", KUBERNETES_SERVICE_HOST="unused", NODE_NAME="node-7")
socket.gethostname = lambda: f"pod-{dist.get_rank()}"
sink = Keeping()
with Telemetry(**quiet(sinks=[sink], system_interval_seconds=0.2)) as telemetry:
    for step in range(15):
        with telemetry.step(step):
            time.sleep(0.1)
            dist.barrier()
print(sorted({record.labels["host"] for record in sink.records if record.kind == "system"}))
"""


def test_two_pods_on_one_node_each_keep_their_hardware_figures():
    first, _ = map(finish, start_ranks(2, "-c", TWO_PODS))
    assert first.stdout.strip() == "['node-7', 'node-7/pod-1']"
    assert '"hosts":["node-7","node-7"]' in journals()[0].read_text()
