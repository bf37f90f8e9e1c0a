"""One job in five processes, of which four die. Each is a fork, and none is given a run's name."""

import json
import os
import signal
import time
from pathlib import Path

from telemetry_callbacks.transformers import TelemetryCallback
from tests.support.accounting import QUIET
from tests.support.forking import exit_code, fork
from tests.support.transformers_jobs import at_step, trainer


def attempt(ending, step):
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def die():
        if ending == "SIGKILL":
            time.sleep(1.5)  # only the last second may be missing from the journal
        os.kill(os.getpid(), getattr(signal, ending, signal.SIGTERM))
        while not (ending == "jit" and manager.is_checkpoint_requested):
            time.sleep(0.01)

    options = {"enable_jit_checkpoint": True} if ending == "jit" else {}
    options |= {"save_strategy": "steps", "save_steps": 4, "max_steps": 20}
    job = trainer(TelemetryCallback(**QUIET), at_step(step, die), **options)
    for callback in job.callback_handler.callbacks:
        if hasattr(callback, "jit_manager"):
            manager = callback.jit_manager
            manager.kill_wait = 0
    job.train(resume_from_checkpoint=any(Path("out").glob("checkpoint-*")))


if __name__ == "__main__":
    plan = json.loads(os.environ["PLAN"])
    Path("codes.json").write_text(json.dumps([exit_code(fork(attempt, *each)) for each in plan]))
