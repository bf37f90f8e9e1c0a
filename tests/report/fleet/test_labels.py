"""The labels that come from a scheduler or a tuner."""

import os

import pytest

from telemetry_callbacks import list_runs
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._session import labels
from tests.support.accounting import report
from tests.support.loops import train
from tests.support.processes import run_python

SLURM = {"SLURM_JOB_ID": "81", "SLURM_JOB_ACCOUNT": "physics", "SLURM_JOB_PARTITION": "h100"}
LABELS = """
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._session.labels import automatic_labels
"""


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch):
    for system in (*labels._SCHEDULERS, *labels._TUNERS):
        for variable in system.values():
            monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"WANDB_RUN_ID": "in-no-sweep", "SLURM_JOB_ID": "", "HF_TOKEN": "secret"}, {}),
        (
            SLURM | {"PBS_JOBID": "81", "PBS_QUEUE": "q"},
            {"job": "81", "account": "physics", "partition": "h100"},
        ),
        (
            {"SLURM_JOB_ID": "83", "SLURM_ARRAY_JOB_ID": "81", "SLURM_ARRAY_TASK_ID": "0"},
            {"job": "83", "sweep": "81", "trial": "0"},
        ),
        (
            {"LSB_JOBID": "7", "WANDB_SWEEP_ID": "s1", "WANDB_RUN_ID": "r1", "SLURM_ARRAY_TASK_ID": "0"},
            {"job": "7", "sweep": "s1", "trial": "r1"},
        ),
        ({"JOBSET_NAME": "x" * 5000}, {"job": "x" * 200}),
    ],
)
def test_only_named_variables_become_labels(monkeypatch, variables, wanted):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert labels.automatic_labels(Guard()) == wanted


def test_a_fit_keeps_them_and_the_users_own_label_wins(clock, monkeypatch):
    for name, value in SLURM.items():
        monkeypatch.setenv(name, value)
    train(clock, [1] * 3, labels={"account": "mine"})
    assert list_runs()[0]["labels"] == {"job": "81", "account": "mine", "partition": "h100"}
    assert report()["labels"] == {"account": "mine"}


def test_each_of_optunas_parallel_trials_sees_its_own():
    optuna = pytest.importorskip("optuna")
    seen = {}

    def objective(trial):
        seen[trial.number] = labels.automatic_labels(Guard())
        return 0.0

    optuna.create_study(study_name="rates").optimize(objective, n_trials=4, n_jobs=2)
    assert seen == {number: {"trial": str(number), "sweep": "rates"} for number in range(4)}
    assert labels.automatic_labels(Guard()) == {}


def test_a_hydra_sweep_has_trials_and_a_single_run_has_none(tmp_path):
    pytest.importorskip("hydra")
    script = tmp_path / "tune_rates.py"
    script.write_text(
        f"{LABELS}import hydra\nhydra.main(version_base=None)(lambda _: print(automatic_labels(Guard())))()"
    )
    printed = run_python(script, "--multirun", "+rate=1,2").stdout
    assert all(str({"trial": number, "sweep": "tune_rates"}) in printed for number in "01")
    assert run_python(script, "+rate=1").stdout.strip() == "{}"


def test_a_ray_tune_trial_is_read_from_its_session():
    pytest.importorskip("ray")
    # The session is set up as a trial's actor sets it up, which spares the test a cluster.
    script = f"""{LABELS}
from ray import tune
from ray.train._internal.session import TrialInfo, init_session
assert automatic_labels(Guard()) == {{}}
trial = TrialInfo("name", "8f2a_00003", {{}}, {os.getcwd()!r}, "127.0.0.1", "node", experiment_name="rates")
from ray.train._internal.storage import StorageContext
storage = StorageContext({os.getcwd()!r}, "rates", trial_dir_name="trial")
type(storage).trial_working_directory = {os.getcwd()!r}
init_session(
    training_func=print, world_rank=None, local_rank=None, node_rank=None, local_world_size=None,
    world_size=None, trial_info=trial, storage=storage,
)
print(automatic_labels(Guard()) == {{"trial": tune.get_context().get_trial_id(), "sweep": "rates"}})
"""
    assert run_python("-c", script).stdout.splitlines()[-1] == "True"
