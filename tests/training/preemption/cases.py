"""What must hold around a notice. Each case forks its jobs from this process, which has the imports."""

import contextlib
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import psutil
import torch
import torch._dynamo

import tests.support.lightning_jobs  # noqa: F401
from telemetry_callbacks._platform.ranks import agreement
from tests.support.accounting import quiet, report
from tests.support.forking import scratch_folder
from tests.support.stores import eventually
from tests.training.preemption import jobs
from tests.training.preemption.jobs import FOLDER, OPTIONS, await_step, exit_codes, logs, notice_at, start


def ends(pids, *codes):
    assert exit_codes(pids) == list(codes), logs()


def saved():
    return sorted(str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*"))


def with_handler(job, handler):
    def run(*args, **options):
        signal.signal(signal.SIGTERM, handler)
        job(*args, **options)

    return run


def case_a_notice_to_rank_one_saves_once_and_names_it():
    ends(start(jobs.lightning, 2, 500, on_step=notice_at(7, on_rank=1), workers=1), 143, 143)
    figures = report()
    assert figures["steps"] in (8, 9) and saved() == [f"last-{figures['steps']:09d}.ckpt"]
    assert torch.load(FOLDER / saved()[0])["global_step"] == figures["steps"]
    [attempt] = figures["attempts"]
    assert (attempt["status"], attempt["cause"]["rank"], attempt["cause"]["kind"]) == (
        "preempted",
        1,
        "preempted",
    )
    assert figures["checkpoints"]["saves"] == 1 and [e["name"] for e in figures["events"]] == ["preemption"]
    assert logs().count("Preemption:") == 1 and "Traceback" not in logs()


def case_gradients_are_not_saved_half_accumulated():
    ends(start(jobs.lightning, 1, 500, on_step=notice_at(2), accumulate_grad_batches=3), 143)
    loop = torch.load(FOLDER / "last-000000003.ckpt")["loops"]["fit_loop"]
    assert loop["epoch_loop.batch_progress"]["total"]["processed"] == 9


def case_without_the_option_nothing_is_saved():
    exit_codes(start(jobs.lightning, 1, 500, quiet(), on_step=notice_at(3)))
    assert report()["status"] == "preempted" and not FOLDER.exists()


def case_a_kill_during_the_save_leaves_earlier_checkpoints_alone():
    def die_half_way():
        Path(FOLDER, ".unfinished", "checkpoint").write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    ends(start(jobs.lightning, 1, 20, on_step=notice_at(3)), 143)
    first = (FOLDER / "last-000000004.ckpt").read_bytes()
    ends(start(jobs.lightning, 1, 20, on_step=notice_at(8), on_save=die_half_way), -9)
    assert [path.read_bytes() for path in FOLDER.rglob("*.ckpt")] == [first]
    ends(start(jobs.lightning, 1, 20, on_step=notice_at(9)), 143)
    assert saved() == ["last-000000004.ckpt", "last-000000010.ckpt"]


def case_a_save_that_fails_is_the_jobs_own_error():
    def full():
        raise OSError("No space left on device")

    ends(start(jobs.lightning, 1, 20, on_step=notice_at(3), on_save=full), 1)
    assert (report()["status"], report()["attempts"][0]["error"]) == ("failed", "OSError")
    assert not list(FOLDER.rglob("*.ckpt"))


def case_the_users_handler_runs_after_the_save_and_may_choose_the_exit_code():
    def handler(*_):
        Path("seen").write_text(" ".join(saved()))
        sys.exit(75)

    ends(start(with_handler(jobs.lightning, handler), 1, 500, on_step=notice_at(3)), 75)
    assert (Path("seen").read_text(), report()["status"]) == ("last-000000004.ckpt", "preempted")


def case_slurms_requeue_still_works():
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    Path("scontrol").chmod(0o755)

    def job():
        path = f"{os.getcwd()}:{os.environ['PATH']}"
        os.environ.update(PATH=path, SLURM_JOB_ID="7", SLURM_NTASKS="1", SLURM_JOB_NAME="train")
        warn, notify = notice_at(2, number=signal.SIGUSR1), notice_at(5)
        jobs.lightning(500, on_step=lambda step: warn(step) or notify(step))

    ends(start(job, 1), 143)
    assert Path("requeued").read_text() == "requeue 7\n" and saved() == ["last-000000006.ckpt"]


def case_ranks_that_cannot_agree_save_nothing():
    def job():
        agreement.DEADLINE_SECONDS = 1.0
        jobs.lightning(5000)

    pids = start(job, 2)
    await_step(pids, 3)
    os.kill(pids[1], signal.SIGSTOP)
    os.kill(pids[0], signal.SIGTERM)
    assert exit_codes(pids[:1]) == [-signal.SIGTERM], logs()
    os.kill(pids[1], signal.SIGCONT)
    assert exit_codes(pids[1:]) != [0]
    assert not FOLDER.exists() and "could not agree" in logs() and report()["status"] == "preempted"


def case_a_rank_that_has_failed_calls_the_stop_off():
    def job():
        torch.distributed.init_process_group("gloo")
        with contextlib.suppress(KeyError), jobs.Telemetry(**OPTIONS) as telemetry:
            for step in range(5000):
                with telemetry.step(step):
                    jobs.in_step(step, jobs.nothing)
                    if step == 20 and jobs.rank():
                        raise KeyError
                    torch.distributed.barrier()
                assert not telemetry.should_stop
        Path("failed").touch()
        time.sleep(60)  # its sockets stay open, so that rank zero waits as it would in NCCL

    pids = start(job, 2)
    eventually(Path("failed").exists)
    os.kill(pids[0], signal.SIGTERM)
    assert exit_codes(pids[:1]) == [-signal.SIGTERM], logs()


def case_one_device_under_a_launcher_of_two_saves_alone():
    def job():
        os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="9")
        jobs.lightning(500, on_step=notice_at(3), devices=1, strategy="auto")

    ends(start(job, 1), 143)
    assert saved() == ["last-000000004.ckpt"]


def case_a_forked_ranks_error_is_named():
    ends(start(jobs.lightning, 1, 500, quiet(), on_step=lambda step: 1 / (3 - step), strategy="ddp_fork"), 1)
    assert (report()["status"], report()["attempts"][0]["error"]) == ("failed", "ZeroDivisionError")


def case_a_frozen_store_does_not_keep_the_notified_rank_alive():
    def job():
        agreement.DEADLINE_SECONDS = 1.0
        jobs.loop(5000)

    pids = start(job, 2)
    await_step(pids, 3)
    os.kill(pids[0], signal.SIGSTOP)
    os.kill(pids[1], signal.SIGTERM)
    assert exit_codes(pids[1:]) == [-signal.SIGTERM], logs()
    os.kill(pids[0], signal.SIGCONT)
    assert exit_codes(pids[:1]) != [0] and not FOLDER.exists()


def case_reading_should_stop_is_enough_and_the_users_handler_runs_at_once():
    job = with_handler(jobs.loop, lambda *_: Path("seen").write_text(str(jobs.steps_begun(2)[1])))
    ends(start(job, 2, 500, quiet(), on_step=notice_at(4, on_rank=1)), 143, 143)
    assert Path("seen").read_text() == "5" and saved() in (["5.pt"], ["6.pt"])
    assert report()["status"] == "preempted"


def case_a_loop_that_never_asks_still_ends():
    def job():
        with jobs.Telemetry(**OPTIONS) as telemetry:
            for step in range(500):
                with telemetry.step(step):
                    jobs.in_step(step, notice_at(3))

    ends(start(job, 1), -signal.SIGTERM)
    assert report()["status"] == "preempted" and "should_stop" in logs()


def case_spawned_workers_survive_and_then_end_with_their_parent():
    pids = start(jobs.loop, 1, 5000, workers=1, context="spawn")
    await_step(pids, 3)
    workers = psutil.Process(pids[0]).children()
    os.killpg(pids[0], signal.SIGTERM)
    ends(pids, 143)
    time.sleep(0.5)
    assert [
        w for w in workers if w.is_running() and w.status() != "zombie"
    ] == [] and "Traceback" not in logs()


def case_the_trainers_own_jit_checkpoint_yields():
    ends(start(jobs.transformers, 1, 500, on_step=notice_at(3), enable_jit_checkpoint=True), 143)
    assert [path.name for path in Path().glob("*/checkpoint-*")] == ["checkpoint-4"]
    assert (FOLDER / "checkpoint-4" / "optimizer.pt").exists() and report()["status"] == "preempted"


def case_a_pydatasets_processes_survive():
    def job():
        os.environ["KERAS_BACKEND"] = "torch"
        jobs.keras(500, on_step=notice_at(3), workers=1)

    ends(start(job, 1), 143)
    assert saved() == ["step-000000004.keras"] and report()["status"] == "preempted"


def case_jaxs_preemption_service_still_hears_the_notice():
    def job():
        import jax
        from jax.experimental import multihost_utils

        address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        jax.distributed.initialize(address, 2, jobs.rank(), cluster_detection_method="deactivate")
        with jobs.Telemetry(**OPTIONS) as telemetry:
            ours = theirs = None
            for step in range(1500):
                with telemetry.step(step):
                    multihost_utils.sync_global_devices("step")
                    jobs.in_step(step, notice_at(5, on_rank=1))
                ours = ours or (telemetry.should_stop and step)
                theirs = theirs or multihost_utils.reached_preemption_sync_point(step)
                if ours and theirs:
                    Path(f"stopped-{jobs.rank()}").write_text(str(ours))
                    break

    ends(start(job, 2), 0, 0)
    assert Path("stopped-0").read_text() == Path("stopped-1").read_text() in ("5", "6")


CASES = [name for name in list(globals()) if name.startswith("case_")]

if __name__ == "__main__":
    results = Path.cwd()
    for name in CASES:
        with scratch_folder():
            try:
                globals()[name]()
                (results / name).write_text("")
            except (AssertionError, OSError, LookupError, ValueError):
                (results / name).write_text(traceback.format_exc() + logs())
            for child in psutil.Process().children(recursive=True):
                child.kill()
