"""The script that the soak's launchers start. It runs the job that `plan.json` describes.

Its imports are inside functions, since a spawned loader worker imports it too.
"""

import importlib
import json
import os
import time
from pathlib import Path

MODULES = {
    "loop": "jobs",
    "lightning": "lightning_job",
    "transformers": "transformers_job",
    "keras": "keras_job",
}


def job_of(trainer):
    module = importlib.import_module(f"tests.training.preemption.{MODULES[trainer.partition('-')[0]]}")
    return module.loop if trainer == "loop" else module.fit


class Reporting:
    """Says where the job is. From the `moment`th place on it is slow, for the notice to find it there."""

    def __init__(self, moment):
        self.moment, self.count = moment, 0

    def __call__(self, place, step):
        from tests.training.preemption import jobs

        if self.moment is None or place == "last save":
            return
        self.count += 1
        with open(f"places-{jobs.rank()}", "a") as file:
            file.write(f"{os.getpid()} {place}\n")
        while self.count > self.moment and not Path("sent").exists():
            time.sleep(0.005)
        if self.count >= self.moment:
            time.sleep(0.1)


def main():
    import multiprocessing

    from tests.training.preemption import jobs

    plan = json.loads(Path("plan.json").read_text())
    multiprocessing.set_forkserver_preload(["torch"])
    options = jobs.OPTIONS if plan["measured"] else {"enabled": False}
    job_of(plan["trainer"])(plan["steps"], options, Reporting(plan["moment"]), **plan["arguments"])


if __name__ == "__main__":
    main()
