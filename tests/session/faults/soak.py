"""Puts a real Lightning job through kills and faults. `make soak` runs it; `--help` lists the options.

Training must end with the weights and exit code that it has without the callback, and each report must read
and add up.
"""

import argparse
import logging
import os
import random
import signal
import time
import warnings
from pathlib import Path

from tests.support.offline import go_offline

go_offline()
os.environ.pop("TELEMETRY_CALLBACKS_STRICT", None)

from telemetry_callbacks._journal.runs import outlines  # noqa: E402
from tests.session.faults import jobs  # noqa: E402
from tests.support.accounting import report  # noqa: E402
from tests.support.forking import exit_code, fork, scratch_folder  # noqa: E402

STEPS = 24


def start(steps, prepare):
    def job():
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
        Path("weights").write_text(jobs.train(steps, **prepare()))

    return fork(job)


def outcome(steps, prepare):
    code = exit_code(start(steps, prepare))
    return code, Path("weights").read_text() if Path("weights").exists() else None


def plain_outcome(steps, **arguments):
    with scratch_folder():
        return outcome(steps, lambda: {"options": None, **arguments})


def check_faults():
    expected = plain_outcome(STEPS)
    assert expected[0] == 0
    for fault in jobs.FAULTS:
        with scratch_folder():
            assert outcome(STEPS, fault) == expected, fault.__name__
            if fault not in jobs.WITHOUT_A_JOURNAL:
                assert (report()["status"], report()["steps"]) == ("completed", STEPS), fault.__name__
        print(f"{fault.__name__}: same weights and exit code")


def check_endings():
    for how in jobs.ENDINGS:
        expected = plain_outcome(STEPS, on_step=jobs.ending(how))
        with scratch_folder():
            assert outcome(STEPS, lambda how=how: {"options": {}, "on_step": jobs.ending(how)}) == expected, (
                how
            )
        print(f"{how}: exit code {expected[0]}, as without the callback")


def check_kills(kills, seed):
    dice = random.Random(seed)
    steps = 60 * kills + 100  # more than the killed attempts can reach
    arguments = {"options": {"html_report": False}, "saving": True, "step_seconds": 0.025}
    with scratch_folder():
        for _ in range(kills):
            pid = start(steps, lambda: arguments)
            time.sleep(dice.uniform(0, 1.5))
            os.kill(pid, dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            if dice.random() < 0.25:  # a scheduler's patience runs out during the shutdown
                time.sleep(dice.uniform(0, 0.1))
                os.kill(pid, signal.SIGKILL)
            exit_code(pid)
            if outlines("telemetry/run"):
                assert report()["status"] not in ("completed", "running")
        result = outcome(
            steps, lambda: {**arguments, "step_seconds": 0, "options": {"close_timeout_seconds": 60}}
        )
        figures = report()
    assert result == plain_outcome(steps)
    assert (figures["status"], figures["steps"], figures["runs_in_folder"]) == ("completed", steps, 1)
    attempts, wall = len(figures["attempts"]), figures["wall_seconds"]
    print(f"{kills} kills: same weights; {attempts} attempts add up to {wall:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    check_faults()
    check_endings()
    check_kills(args.kills, args.seed)


if __name__ == "__main__":
    main()
