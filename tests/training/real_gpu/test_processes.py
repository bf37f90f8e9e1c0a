"""Whole processes on a real GPU: a crash, an unedited script, a live trace, ranks, and JAX."""

import json
import sys
import time
from pathlib import Path

import pytest

from tests.support.accounting import report
from tests.support.processes import finish, run_python, start_python, start_ranks

pytestmark = pytest.mark.gpu
JOB, COMMAND = ("-m", "tests.training.real_gpu.jobs"), ("-m", "telemetry_callbacks")


def test_a_device_side_assert_is_the_jobs_own_error_and_the_steps_before_it_are_kept():
    errors = run_python(*JOB, "device_side_assert", expect=1).stderr
    assert "device-side assert" in errors and "During handling" not in errors
    assert "~CUDAEvent" not in errors
    assert (report()["status"], report()["steps"]) == ("failed", 25)


def test_an_unedited_script_with_a_gradient_scaler_is_followed():
    run_python(*COMMAND, "run", "--run-name", "run", "--", sys.executable, *JOB, "unedited")
    assert (report()["steps"], report()["throughput"]["samples"]) == (100, 3200)
    assert report()["checkpoints"]["last_step"] == 100
    assert report()["model"]["last_loss"] < 1  # and so not the scaled one


def test_a_live_job_gives_kernels_in_one_trace_after_another():
    job = start_python(*JOB, "traced")
    try:
        while not Path("warm").exists() and job.poll() is None:
            time.sleep(0.1)
        asking = (*COMMAND, "profile", "telemetry/run", "--json", "--timeout", "40s")
        profiles = [json.loads(run_python(*asking).stdout) for _ in range(2)]
        time.sleep(2)
    finally:
        Path("stop").touch()
        finish(job, timeout=40)
    for profile in profiles:
        (device,) = profile["devices"]
        assert device["steps"]["idle_seconds"] > device["steps"]["compute_seconds"] > 0
    assert len(report()["step_breakdown"]["traces"]) == 2


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_one_rank_over_nccl(kind):
    (rank,) = start_ranks(1, *JOB, "one_rank", kind, env={"NCCL_SOCKET_IFNAME": "lo"})
    finish(rank)
    assert (report()["status"], report()["steps"]) == ("completed", 50)
    assert report()["model"]["last_loss"] > 0


def test_the_slow_one_of_two_ranks_is_named():
    for rank in start_ranks(2, *JOB, "two_ranks"):
        finish(rank)
    (straggler,) = report()["stragglers"]
    assert (straggler["rank"], straggler["cause"]) == (1, "data")


def test_a_step_of_jax_lasts_until_the_device_has_done_it():
    ended = run_python(*JOB, "jax_loop", env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    assert report()["step_time"]["mean_seconds"] == pytest.approx(float(ended.stdout.split()[0]), rel=0.1)
    assert report()["step_breakdown"]["host_seconds"] < 0.1 * report()["seconds"]["productive"]
