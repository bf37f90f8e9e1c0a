"""For each way to die: a Lightning job that dies at micro-batch 7 of 8 and is resumed. Notes the truth."""

import json
import os
import signal
import sys
import time

import torch._dynamo  # noqa: F401  (imported here once, rather than by each child's optimizer)
from lightning.pytorch.callbacks import Callback, ModelCheckpoint

from telemetry_callbacks.lightning import TelemetryCallback
from tests.support.accounting import QUIET
from tests.support.forking import exit_code, fork
from tests.support.lightning_jobs import Model, SlowDisk, loader, trainer


def tell(**facts):
    with open("truth.jsonl", "a") as truth:
        truth.write(json.dumps({"time": time.time(), **facts}) + "\n")


def sleep(category, seconds):
    began = time.perf_counter()
    time.sleep(seconds)
    tell(category=category, seconds=time.perf_counter() - began)


class Stopwatch(Callback):
    """Times each micro-batch: its sleep, and the real forward, backward and update."""

    def start(self, step):
        self.step, self.began = step, time.perf_counter()

    def on_train_batch_end(self, *args):
        tell(category="productive", seconds=time.perf_counter() - self.began, step=self.step)
        self.start(self.step)


def attempt(death):
    stopwatch = Stopwatch()

    class Dying(Model):
        def training_step(self, batch, batch_idx):
            stopwatch.start(self.global_step)
            time.sleep(0.06)
            if death and batch_idx == 6 * 8 + 6:
                stopwatch.on_train_batch_end()
                if death == "exception":
                    raise RuntimeError("planted")
                os.kill(os.getpid(), getattr(signal, death))
            return self.loss(batch)

    disk = SlowDisk(lambda: sleep("checkpoint_save", 0.5), lambda: sleep("checkpoint_restore", 0.7))
    saver = ModelCheckpoint("saved", filename="last", every_n_train_steps=4, enable_version_counter=False)
    fitter = trainer(
        stopwatch, TelemetryCallback(**QUIET), saver, max_steps=10, accumulate_grad_batches=8, plugins=[disk],
        enable_checkpointing=True,
    )  # fmt: skip
    data = loader(80, lambda seconds: sleep("data_loading", seconds), 0.07, size=1)
    fitter.fit(Dying(), data, ckpt_path=None if death else "saved/last.ckpt")


def story(death):
    os.mkdir(death)
    os.chdir(death)
    code = exit_code(fork(attempt, death))
    tell(died=code)
    time.sleep(2)
    tell(restarted=True)
    sys.exit(exit_code(fork(attempt, None)))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    stories = [fork(story, death) for death in sys.argv[1:]]
    assert not any(exit_code(pid) for pid in stories)
