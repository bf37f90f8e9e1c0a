"""What must hold around a notice in a hand-written loop."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import torch
import torch._dynamo

from telemetry_callbacks import Telemetry
from telemetry_callbacks._platform.ranks import agreement
from tests.support.accounting import report
from tests.support.processes import free_port
from tests.support.stores import eventually
from tests.training.preemption import jobs, soak
from tests.training.preemption.jobs import FOLDER, OPTIONS, WITHOUT_OPTION, loop, notice_at, once
from tests.training.preemption.running import (
    await_step,
    ends,
    exit_codes,
    logs,
    outcome,
    saved,
    start,
    unbroken,
)


def case_two_ranks_leave_a_validation_and_do_it_after_the_resume():
    jobs.VALIDATION_BATCHES = 30

    def at(place, step):
        if (place, step) == ("validation", 10):
            jobs.signal_group()
            time.sleep(0.1)

    ends(start(loop, 2, 12, at=at), 143, 143)
    assert saved() == ["10.pt"] and Path("events").read_text() == "validation 5\n"
    ends(start(loop, 2, 12), 0, 0)
    assert outcome() == unbroken(loop, 2, 12)


def case_two_ranks_leave_an_endless_wait_for_input():
    def wait():
        if jobs.rank():
            threading.Timer(0.3, jobs.signal_group).start()
        time.sleep(600)

    ends(start(loop, 2, 12, at=once("input", 7, wait, on_rank=None)), 143, 143)
    assert saved() == ["7.pt"] and (report()["status"], report()["checkpoints"]["saves"]) == ("preempted", 1)
    ends(start(loop, 2, 12), 0, 0)
    assert outcome() == unbroken(loop, 2, 12)


def case_a_request_from_a_thread_of_one_rank_stops_all():
    telemetries = []
    at = once("step", 2, lambda: threading.Thread(target=telemetries[0].request_stop).start(), on_rank=1)
    ends(start(loop, 2, 500, at=at, on_start=telemetries.append), 143, 143)
    assert saved() == [f"{report()['steps']}.pt"] and report()["attempts"][0]["cause"]["rank"] == 1


def case_no_rank_exits_while_rank_zero_is_saving():
    def at(place, step):
        notice_at(3)(place, step)
        time.sleep(2 * (place == "last save"))

    pids = start(loop, 2, 500, at=at)
    ends(pids[1:], 143)
    assert len(saved()) == 1
    ends(pids[:1], 143)


def case_ranks_outlive_a_parent_that_spawned_them():
    def run(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        loop(5000)

    os.environ.update(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    job = lambda: torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")  # noqa: E731
    pids = start(job, 1)
    await_step(pids, 2, ranks=2)
    children = psutil.Process(pids[0]).children()
    os.kill(pids[0], signal.SIGTERM)
    ends(pids, -signal.SIGTERM)
    assert soak.have_ended(children) and len(saved()) == 1 and report()["status"] == "preempted"
    assert "start them with torchrun" in logs()


def case_a_rank_that_has_failed_calls_the_stop_off():
    def job():
        torch.distributed.init_process_group("gloo")
        with contextlib.suppress(KeyError), Telemetry(**OPTIONS) as telemetry:
            for step in range(5000):
                with telemetry.step(step):
                    jobs.stepping("step", step)
                    if step == 20 and jobs.rank():
                        raise KeyError
                    torch.distributed.barrier()
                assert not telemetry.should_stop
        Path("failed").touch()
        time.sleep(60)  # its sockets stay open, so that rank zero waits as it would in NCCL

    pids = start(job, 2)
    eventually(Path("failed").exists, 60)
    os.kill(pids[0], signal.SIGTERM)
    ends(pids[:1], -signal.SIGTERM)


def case_a_frozen_store_does_not_keep_the_notified_rank_alive():
    agreement.DEADLINE_SECONDS = 1.0
    pids = start(loop, 2, 5000)
    await_step(pids, 3)
    os.kill(pids[0], signal.SIGSTOP)
    os.kill(pids[1], signal.SIGTERM)
    ends(pids[1:], -signal.SIGTERM)
    os.kill(pids[0], signal.SIGCONT)
    assert exit_codes(pids[:1]) != [0] and not FOLDER.exists()


def case_reading_should_stop_is_enough_and_the_users_handler_runs_at_once():
    def job():
        signal.signal(signal.SIGTERM, lambda *_: Path("seen").write_text(Path("step-1").read_text()))
        loop(500, WITHOUT_OPTION, notice_at(7, on_rank=1), workers="fork")

    ends(start(job, 2), 143, 143)
    assert Path("seen").read_text() == "6" and saved() in (["8.pt"], ["9.pt"])
    assert report()["status"] == "preempted"


def case_a_users_handler_may_call_the_one_that_it_replaced():
    def chain(telemetry):
        def handler(*args):
            jobs.note("handler", 0)
            found(*args)

        found = signal.signal(signal.SIGTERM, handler)

    ends(start(loop, 1, 500, at=notice_at(2), on_start=chain), 143)
    assert Path("events").read_text() == "handler 0\n" and saved() == ["3.pt"]


def case_a_loop_that_never_asks_still_ends():
    def job():
        with Telemetry(**OPTIONS) as telemetry:
            for step in range(500):
                with telemetry.step(step):
                    notice_at(3)("step", step)

    ends(start(job, 1), -signal.SIGTERM)
    assert report()["status"] == "preempted" and "should_stop" in logs()


def case_spawned_workers_from_before_the_fit_survive_and_then_end():
    pids = start(loop, 1, 5000, workers="spawn", persistent=True, early=True)
    await_step(pids, 3)
    workers = psutil.Process(pids[0]).children()
    os.killpg(pids[0], signal.SIGTERM)
    ends(pids, 143)
    assert soak.have_ended(workers) and "Traceback" not in logs()


def case_after_a_fit_its_persistent_workers_die_of_sigterm_again():
    def job():
        batches = jobs.loader(jobs.Numbers(range(9)), "fork", persistent=True, early=True)
        [worker] = psutil.Process().children()
        for _ in range(2):
            with Telemetry(**OPTIONS):
                assert len(list(batches)) == 9
                worker.terminate()
                time.sleep(0.3)
                assert len(list(batches)) == 9
        worker.terminate()
        assert soak.have_ended([worker])

    ends(start(job, 1), 0)


def case_jaxs_preemption_service_still_hears_the_notice():
    def job():
        import jax
        from jax.experimental import multihost_utils

        address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        jax.distributed.initialize(address, 2, jobs.rank(), cluster_detection_method="deactivate")
        with Telemetry(**OPTIONS) as telemetry:
            ours = theirs = None
            for step in range(1500):
                with telemetry.step(step):
                    multihost_utils.sync_global_devices("step")
                    notice_at(5, on_rank=1)("step", step)
                ours = ours or (telemetry.should_stop and step)
                theirs = theirs or multihost_utils.reached_preemption_sync_point(step)
                if ours and theirs:
                    Path(f"stopped-{jobs.rank()}").write_text(str(ours))
                    break

    ends(start(job, 2), 0, 0)
    assert Path("stopped-0").read_text() == Path("stopped-1").read_text() in ("5", "6")


def case_the_soak_in_short():
    soak.sample(soak.Run("loop", "torchrun", "fork", persistent=True, early=True))
