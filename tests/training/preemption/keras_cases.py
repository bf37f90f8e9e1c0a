"""What must hold around a notice in Keras, on the torch backend. The soak has the others."""

import atexit
import time

import psutil
import tensorflow  # noqa: F401  # Keras imports it in a fit, to look at the data
import torch._dynamo  # noqa: F401

from tests.support.accounting import report
from tests.support.stores import eventually
from tests.training.preemption import jobs
from tests.training.preemption.jobs import notice_at
from tests.training.preemption.keras_job import fit
from tests.training.preemption.running import ends, outcome, saved, start, unbroken

FOR_EVER = 600


def stops_and_resumes(at, step, steps=40, **arguments):
    """Gives the outcomes of the resumed run and of an unbroken one."""
    ends(start(fit, 1, steps, at=at, **arguments), 143)
    assert saved() == [f"step-{step:09d}.keras"] and report()["status"] == "preempted"
    ends(start(fit, 1, steps, at=jobs.nothing, **arguments), 0)
    assert "has changed" not in str(report()["notes"])  # every private name was found
    return outcome(), unbroken(fit, 1, steps, **arguments)


def case_an_endless_validation_is_left_and_follows_the_resume():
    ends(start(fit, 1, 40, at=notice_at(20, "validation", then_sleep=FOR_EVER)), 143)
    resumed, expected = stops_and_resumes(notice_at(20, "input", then_sleep=FOR_EVER), 20)
    assert resumed == expected


def case_the_last_validation_of_all_follows_the_resume():
    resumed, expected = stops_and_resumes(notice_at(19), 20, 20)
    assert resumed == expected


def case_averaged_weights_are_not_saved_as_the_models():
    resumed, expected = stops_and_resumes(notice_at(20, "validation"), 20, averages=True)
    assert resumed == expected


def case_an_endless_wait_for_input_is_left():
    resumed, expected = stops_and_resumes(notice_at(7, "input", then_sleep=FOR_EVER), 7, 12)
    assert resumed[0] == expected[0]


def case_a_pydatasets_processes_survive():
    ends(start(fit, 1, 500, at=notice_at(3), workers="fork"), 143)
    assert saved() == ["step-000000004.keras"] and report()["status"] == "preempted"


def case_a_pydatasets_processes_may_be_slow_to_look_at_the_signal():
    """One that took it for an order to end, once the fit had closed, left its pool's lock held for ever."""

    def stall_workers_and_signal():
        eventually(lambda: len(psutil.Process().children()) == 2)
        time.sleep(0.3)
        for worker in (workers := psutil.Process().children()):
            worker.suspend()
        atexit.register(lambda: [worker.resume() for worker in workers] and time.sleep(0.3))
        jobs.signal_group()

    ends(start(fit, 1, 500, at=jobs.once("step", 3, stall_workers_and_signal), workers="fork"), 143)
