"""What must hold around a notice in Lightning. `test_notices.py` runs each case in a process of its own."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import psutil
import s3fs  # noqa: F401  # Lightning imports it as it resumes
import torch
import torch._dynamo
from lightning.fabric.strategies.launchers import subprocess_script

from telemetry_callbacks._platform.ranks import agreement
from telemetry_callbacks.sinks import Sink
from tests.support.accounting import report, spent
from tests.support.repeats import repeats
from tests.training.preemption import jobs, soak
from tests.training.preemption.jobs import FOLDER, OPTIONS, WITHOUT_OPTION, notice_at, once
from tests.training.preemption.lightning_job import fit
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

FOR_EVER = 600  # longer than a case may take


def stops_and_resumes(at, step, steps=22, ranks=1, **arguments):
    ends(start(fit, ranks, steps, at=at, **arguments), *[143] * ranks)
    assert saved() == [f"last-{step:09d}.ckpt"] and report()["status"] == "preempted", (saved(), logs())
    ends(start(fit, ranks, steps, at=jobs.nothing, **arguments), *[0] * ranks)
    assert outcome() == unbroken(fit, ranks, steps, **arguments)
    assert report()["steps"] == steps
    assert "has changed" not in str(report()["notes"])  # every private name was found


def refuse_renames():
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    os.rename = os.replace = os.link = os.utime = refuse


def case_a_notice_to_rank_one_saves_once_and_names_it():
    ends(start(fit, 2, 500, at=notice_at(7, on_rank=1), workers="fork"), 143, 143)
    figures = report()
    assert figures["steps"] in (8, 9) and saved() == [f"last-{figures['steps']:09d}.ckpt"]
    assert torch.load(FOLDER / saved()[0])["global_step"] == figures["steps"]
    [attempt] = figures["attempts"]
    assert attempt["status"] == attempt["cause"]["kind"] == "preempted" and attempt["cause"]["rank"] == 1
    assert figures["checkpoints"]["saves"] == 1 and [e["name"] for e in figures["events"]] == ["preemption"]
    assert logs().count("Preemption:") == 1 and "Traceback" not in logs()


def case_the_validation_that_was_due_runs_after_the_resume():
    ends(start(fit, 1, 22, at=notice_at(9)), 143)
    # Further notices come in that validation, and just after it.
    ends(start(fit, 1, 22, at=notice_at(10, "validation")), 143)
    stops_and_resumes(notice_at(10, "validation end"), 10)


def case_a_slow_save_is_no_wait_to_cut_short():
    ends(
        start(fit, 1, 22, at=then(notice_at(10, "validation"), once("last save", 10, lambda: time.sleep(2)))),
        143,
    )
    assert saved() == ["last-000000010.ckpt"] and logs().count("Preemption:") == 1


def case_one_endless_validation_batch_is_left():
    stops_and_resumes(notice_at(10, "validation", then_sleep=FOR_EVER), 10)


def case_an_epochs_end_and_its_scheduler_follow_the_resume():
    stops_and_resumes(notice_at(40, "validation"), 40, steps=45)
    assert "Ending the epoch" in " ".join(report()["notes"])  # the hook that needs a batch did not end it


def case_the_last_validation_of_all_follows_the_resume():
    stops_and_resumes(notice_at(15, "validation"), 15, steps=15)


def case_an_epoch_with_no_validation_ends_before_the_stop():
    stops_and_resumes(notice_at(19), 20, limit_val_batches=0)
    assert "Ending the epoch" not in logs()


def case_two_ranks_leave_a_long_validation():
    def at(place, step):
        if place == "validation":
            if jobs.rank():
                jobs.signal_group()
            time.sleep(0.05 + 0.05 * jobs.rank())

    ends(start(fit, 2, 500, at=at, validation_batches=10_000), 143, 143)
    assert saved() == ["last-000000005.ckpt"] and report()["status"] == "preempted"


def case_ranks_with_uneven_validations_stop_at_the_same_step():
    def job():
        agreement._GATHERING_SECONDS = 0.2
        seen = []

        def at(place, step):
            seen.append(place)
            if place == "validation" and seen.count(place) == 3:
                jobs.signal_group()
                time.sleep(0.3)
            if place == "validation end":
                torch.distributed.barrier()  # as a metric would, which one rank waits in from the start

        fit(500, at=at, validation_batches=2 + 3 * jobs.rank())

    ends(start(job, 2), 143, 143)
    assert saved() in (["last-000000005.ckpt"], ["last-000000006.ckpt"])
    assert Path("events").read_text() == "validation 5\n" and report()["status"] == "preempted"


def case_an_endless_wait_for_input_is_left():
    stops_and_resumes(notice_at(7, "input", then_sleep=FOR_EVER), 7)


def case_two_ranks_leave_an_endless_wait_on_a_request_to_one():
    callbacks = []

    def wait():
        if jobs.rank():
            threading.Timer(0.3, callbacks[0].request_stop).start()
        time.sleep(FOR_EVER)

    ends(start(fit, 2, 500, at=once("input", 7, wait, on_rank=None), on_start=callbacks.append), 143, 143)
    assert saved() == ["last-000000007.ckpt"] and report()["attempts"][0]["cause"]["kind"] == "preempted"
    assert "lost_progress" not in spent()


def case_gradients_are_not_saved_half_accumulated():
    stops_and_resumes(notice_at(2), 3, steps=6, accumulate_grad_batches=3)


def case_an_endless_wait_among_accumulated_batches_takes_them_again():
    fetches = []

    def at(place, step):
        fetches.extend([step] * (place == "input"))
        if fetches.count(2) == 3:
            fetches.clear()
            jobs.signal_group()
            time.sleep(FOR_EVER)

    stops_and_resumes(at, 2, steps=6, accumulate_grad_batches=3)


def case_a_notice_in_a_save_costs_no_further_step():
    ends(start(fit, 1, 500, at=notice_at(5, "save"), saves=True), 143)
    assert saved() == ["last-000000005.ckpt"] and torch.load(next(Path("own").iterdir()))["global_step"] == 5


def case_a_notice_before_the_first_step_is_heard():
    ends(start(fit, 1, 22, at=notice_at(0, "setup")), 143)
    stops_and_resumes(notice_at(0, "setup"), 0)


def case_an_endless_set_up_ends_in_good_order():
    os.environ["TELEMETRY_PREEMPTED_FILE"] = "marker"
    ends(start(fit, 1, 22, at=notice_at(0, "setup", then_sleep=FOR_EVER)), -signal.SIGTERM)
    assert report()["status"] == "preempted" and Path("marker").exists() and "nothing to save" in logs()


def case_averaged_weights_are_not_saved_as_the_models():
    def job(*args, **arguments):
        fit(*args, callbacks=[pl.callbacks.WeightAveraging()], **arguments)

    ends(start(job, 1, 22, at=notice_at(10, "validation")), 143)
    assert saved() == ["last-000000010.ckpt"]
    ends(start(job, 1, 22, at=jobs.nothing), 0)
    assert outcome() == unbroken(job, 1, 22)


def case_a_validation_that_swaps_the_weights_in_its_own_way_is_finished():
    class Swapping(pl.Callback):
        def on_validation_start(self, trainer, module):
            module.layer.weight.data.neg_()

        on_validation_end = on_validation_start

    stops_and_resumes(notice_at(10, "validation"), 10, callbacks=[Swapping()])


def case_workers_from_before_the_fit_survive():
    stops_and_resumes(
        notice_at(2), 3, 4, workers="fork", persistent=True, early=True, accumulate_grad_batches=10
    )


def case_a_fork_servers_workers_survive():
    def job(early):
        torch.multiprocessing.set_forkserver_preload(["torch"])
        at = notice_at(3 if early else 1, then_sleep=0.2)
        fit(50, at=at, workers="forkserver", persistent=early, early=early, accumulate_grad_batches=10)

    for early in (False, True):
        pids = start(job, 1, early)
        await_step(pids)
        helpers = psutil.Process(pids[0]).children(recursive=True)
        ends(pids, 143)
        assert "Traceback" not in logs() and soak.have_ended(helpers)
    assert saved() == ["last-000000002.ckpt", "last-000000004.ckpt"]


def case_a_forking_parent_passes_the_notice_on():
    def job():
        _parents_own = jobs.loader(jobs.Numbers(range(9)), "fork", persistent=True, early=True)
        fit(5000, strategy="ddp_fork", devices=2)

    for send in (os.kill, os.killpg):
        pids = start(job, 1)
        await_step(pids, ranks=2)
        send(pids[0], signal.SIGTERM)
        ends(pids, 143)
        assert saved()[-1] == f"last-{report()['steps']:09d}.ckpt" and report()["status"] == "preempted"


def case_a_forking_parent_passes_a_request_on():
    def ask_later(callback):
        def ask():
            while not Path("step-1").exists():
                time.sleep(0.01)
            callback.request_stop()

        threading.Thread(target=ask, daemon=True).start()

    ends(start(fit, 1, 5000, on_start=ask_later, strategy="ddp_fork", devices=2), 143)
    assert len(saved()) == 1 and report()["status"] == "preempted"


def case_without_the_option_nothing_is_saved():
    exit_codes(start(fit, 1, 500, WITHOUT_OPTION, notice_at(3), lambda callback: callback.request_stop()))
    assert (report()["status"], report()["steps"]) == ("preempted", 4) and not FOLDER.exists()
    assert "request_stop() does nothing" in logs()


def then(first, second):
    return lambda place, step: first(place, step) or second(place, step)


def case_a_kill_during_the_save_leaves_earlier_checkpoints_alone():
    def die_half_way():
        Path(next(FOLDER.glob(".unfinished-*")), "last-000000009.ckpt").write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    ends(start(fit, 1, 20, at=notice_at(3)), 143)
    first = (FOLDER / "last-000000004.ckpt").read_bytes()
    ends(start(fit, 1, 20, at=then(notice_at(8), once("last save", 9, die_half_way))), -9)
    assert [path.read_bytes() for path in FOLDER.glob("*.ckpt")] == [first]


def case_a_resume_passes_over_a_save_that_could_not_rename_and_was_killed():
    def die_half_way():
        (FOLDER / "last-000000009.ckpt").write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    def job(at):
        refuse_renames()
        saving = pl.callbacks.ModelCheckpoint(FOLDER, save_top_k=0)
        fit(22, at=at, ckpt_path="last", callbacks=[saving], enable_checkpointing=True)

    torch_save = lambda checkpoint, path: torch.save(checkpoint, path)  # noqa: E731
    sys.modules["lightning.fabric.plugins.io.torch_io"]._atomic_save = torch_save  # which would rename
    ends(start(job, 1, lambda place, step: (place, step) == ("step", 3) and jobs.signal_group()), 143)
    assert saved() == ["last-000000004.ckpt"]
    killing = {("step", 8): jobs.signal_group, ("last save", 9): die_half_way}
    ends(start(job, 1, lambda *where: killing.get(where, jobs.nothing)()), -9)
    assert saved() == ["last-000000004.ckpt", "last-000000009.ckpt", "last-000000009.ckpt.started"]
    ends(start(job, 1, jobs.nothing), 0)
    assert "resumes from last-000000004.ckpt" in logs() and outcome()[0] == unbroken(fit, 1, 22)[0]


def case_a_checkpoint_callback_without_save_last_is_warned_of():
    for save_last in (True, None):
        saving = pl.callbacks.ModelCheckpoint(FOLDER, save_last=save_last)
        ends(start(fit, 1, 1, callbacks=[saving], enable_checkpointing=True, ckpt_path=None), 0)
        assert ("save_last=True" in logs()) is not bool(save_last)


def case_a_save_that_fails_is_the_jobs_own_error():
    def full():
        raise OSError("No space left on device")

    os.environ["TELEMETRY_PREEMPTED_FILE"] = "marker"
    ends(start(fit, 1, 20, at=then(notice_at(3), once("last save", 4, full))), 1)
    assert (report()["status"], report()["attempts"][0]["error"]) == ("failed", "OSError")
    assert not list(FOLDER.rglob("*.ckpt")) and not Path("marker").exists()


def case_the_users_handler_runs_after_the_save_and_may_choose_the_exit_code():
    def handler(*_):
        Path("seen").write_text(" ".join(saved()))
        sys.exit(75)

    ends(start(fit, 1, 500, at=notice_at(3), on_start=lambda _: signal.signal(signal.SIGTERM, handler)), 75)
    assert (Path("seen").read_text(), report()["status"]) == ("last-000000004.ckpt", "preempted")


def case_the_handlers_are_as_they_were_after_a_fit():
    def job():
        for at in (jobs.nothing, once("step", 1, lambda: 1 / 0)):
            with contextlib.suppress(ZeroDivisionError):
                fit(2, at=at)
            assert signal.getsignal(signal.SIGTERM) == signal.getsignal(signal.SIGURG) == signal.SIG_DFL

    ends(start(job, 1), 0)


def case_slurms_requeue_still_works():
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    Path("scontrol").chmod(0o755)
    path = f"{os.getcwd()}:{os.environ['PATH']}"
    os.environ.update(PATH=path, SLURM_JOB_ID="7", SLURM_NTASKS="1", SLURM_JOB_NAME="train")
    ends(
        start(
            fit, 1, 500, at=then(once("step", 2, lambda: os.kill(os.getpid(), signal.SIGUSR1)), notice_at(5))
        ),
        143,
    )
    assert Path("requeued").read_text() == "requeue 7\n" and saved() == ["last-000000006.ckpt"]


def case_ranks_that_cannot_agree_save_nothing():
    agreement.DEADLINE_SECONDS = 1.0
    pids = start(fit, 2, 5000)
    await_step(pids, 3)
    os.kill(pids[1], signal.SIGSTOP)
    os.kill(pids[0], signal.SIGTERM)
    ends(pids[:1], -signal.SIGTERM)
    os.kill(pids[1], signal.SIGCONT)
    assert exit_codes(pids[1:]) != [0]
    assert not FOLDER.exists() and "could not agree" in logs() and report()["status"] == "preempted"


def case_one_device_under_a_launcher_of_two_saves_alone():
    os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="9")
    ends(start(fit, 1, 500, at=notice_at(3), devices=1, strategy="auto"), 143)
    assert saved() == ["last-000000004.ckpt"]


def case_a_forked_ranks_error_is_named():
    ends(start(fit, 1, 500, at=once("step", 3, lambda: 1 / 0), strategy="ddp_fork"), 1)
    assert (report()["status"], report()["attempts"][0]["error"]) == ("failed", "ZeroDivisionError")


def case_the_soak_in_short_where_rank_zero_is_slow_to_close_and_to_exit():
    """Lightning's launcher kills rank zero as soon as it sees another rank's exit code."""

    class Slow(Sink):
        def write(self, record):
            pass

        def close(self):
            atexit.register(time.sleep, 1)
            time.sleep(2)

    OPTIONS["sinks"] = [Slow()]
    subprocess_script._ChildProcessObserver.__init__.__defaults__ = (0.05,)  # it looks every 5 s
    soak.sample(soak.Run("lightning", "ddp", "fork", persistent=True), repeats(1, 2))
