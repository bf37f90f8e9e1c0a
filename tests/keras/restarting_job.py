"""One job of five epochs, in five processes, of which four die. Each is a fork, on a scripted clock."""

import json
import os
import signal
import sys
import time

import keras

from telemetry_callbacks._core import clock as _clock
from tests.keras.jobs import Costly, InLockstep, SlowToStore, Watched, fit, loader, make_model
from tests.support.clocks import ScriptedClock
from tests.support.forking import exit_code, fork

STEP, FETCH, SAVE, RESTORE, START_UP, SPACING = 1.0, 0.25, 2.0, 3.0, 5.0, 100.0
EPOCH_STEPS, LOST_STEPS = 6, 4
ENDINGS = ("SIGKILL", "SIGTERM", "SIGINT", "exception", None)


class Dies(keras.callbacks.Callback):
    """Part of the way into the attempt's second epoch."""

    def __init__(self, ending):
        super().__init__()
        self.ending, self.steps = ending, 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        if self.steps == EPOCH_STEPS + LOST_STEPS:
            if self.ending == "exception":
                raise RuntimeError("planted")
            if self.ending == "SIGKILL":
                time.sleep(1.5)  # only the last second may be missing from the journal
            os.kill(os.getpid(), getattr(signal, self.ending))
            time.sleep(30)


def attempt(number, ending, began):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    clock = _clock.current = ScriptedClock(age=START_UP, epoch=began + number * SPACING)
    storage = SlowToStore(lambda: clock.sleep(SAVE), lambda: clock.sleep(RESTORE))
    model = make_model(Costly(lambda training: clock.sleep(STEP)), storage)
    telemetry = Watched()
    pair = [telemetry, keras.callbacks.BackupAndRestore("backup", delete_checkpoint=False)]
    callbacks = [*(pair if number % 2 else pair[::-1]), InLockstep(telemetry), Dies(ending)]
    fit(model, loader(EPOCH_STEPS, lambda: clock.sleep(FETCH)), epochs=len(ENDINGS), callbacks=callbacks)


if __name__ == "__main__":
    began = time.time() - len(ENDINGS) * SPACING
    codes = [exit_code(fork(attempt, number, ending, began)) for number, ending in enumerate(ENDINGS)]
    json.dump(codes, sys.stdout)
