"""A Lightning job whose final weights depend only on its step count, and faults to put it through."""

import hashlib
import itertools
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch._dynamo
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from telemetry_callbacks.lightning import TelemetryCallback
from telemetry_callbacks.sinks import Sink
from tests.support.lightning_jobs import Model, loader, trainer

CHECKPOINT = Path("saved/last.ckpt")


class Repeatable(Model):
    def __init__(self, step_seconds, on_step):
        torch.manual_seed(0)
        super().__init__(time.sleep, step_seconds)
        self.on_step = on_step

    def training_step(self, batch, batch_idx):
        self.on_step(self.global_step)
        inputs = torch.randn(2, 4, generator=torch.Generator().manual_seed(self.global_step))
        loss = super().training_step((inputs, inputs.sum(1, keepdim=True)), batch_idx)
        self.log("mine", loss)
        return loss


class AtomicDisk(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        torch.save(checkpoint, f"{path}.new")
        os.replace(f"{path}.new", path)


def train(steps, options, *, step_seconds=0.0, on_step=lambda step: None, saving=False, workers=0):
    """Gives a hash of the final weights. `options` is None for a job without the callback."""
    callbacks: list[pl.Callback] = []
    if options is not None:
        defaults = {"run_name": "run", "sinks": [], "log_every_n_steps": 4, "close_timeout_seconds": 3}
        callbacks.append(TelemetryCallback(**{**defaults, **options}))
    if saving:
        callbacks.append(
            ModelCheckpoint("saved", "last", every_n_train_steps=5, enable_version_counter=False)
        )
    model = Repeatable(step_seconds, on_step)
    fitter = trainer(*callbacks, max_steps=steps, enable_checkpointing=saving, plugins=[AtomicDisk()])
    data = loader(8, num_workers=workers, multiprocessing_context="fork" if workers else None)
    fitter.fit(model, data, loader(1), ckpt_path=CHECKPOINT if saving and CHECKPOINT.exists() else None)
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()


class Raising(Sink):
    def write(self, records):
        raise ConnectionError("planted")


class Hanging(Sink):
    def write(self, records):
        threading.Event().wait()


class HangingAtOpen(Hanging):
    def open(self, run):
        threading.Event().wait()


# Each fault prepares its process and gives the arguments for `train`.


def full_disk():
    def limit_files(step):
        size = 2000 if 4 <= step < 16 else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    return {"options": {}, "on_step": limit_files, "step_seconds": 0.08}


def unwritable_folder():
    Path("telemetry").write_text("a file is in the way")
    return {"options": {"sinks": ["maxtext"]}}


def deleted_folder():
    def delete(step):
        if step == 12:
            shutil.rmtree("telemetry", ignore_errors=True)

    return {"options": {}, "on_step": delete, "step_seconds": 0.06}


def hanging_folder():
    # Opening a pipe that nobody writes to blocks, as a dead network mount does.
    os.makedirs("telemetry/run/journal/rank-00000")
    os.mkfifo("telemetry/run/journal/rank-00000/attempt-0001-abc.jsonl")
    return {"options": {}, "saving": True}


def bad_sinks():
    return {"options": {"sinks": [Raising(), Hanging(), HangingAtOpen()]}}


def clock_jumps():
    true_time, offsets = time.time, itertools.cycle([-86400, 3600, 0, -10])

    def jump(step):
        offset = next(offsets)
        time.time = lambda: true_time() + offset

    return {"options": {}, "on_step": jump}


def forked_workers():
    return {"options": {}, "workers": 2}


FAULTS = [
    full_disk,
    unwritable_folder,
    deleted_folder,
    hanging_folder,
    bad_sinks,
    clock_jumps,
    forked_workers,
]
WITHOUT_A_JOURNAL = [unwritable_folder, hanging_folder]


def ending(how):
    def at_step_seven(step):
        if step == 7:
            if how == "exception":
                raise RuntimeError("planted")
            if how == "exit":
                raise SystemExit(3)
            os.kill(os.getpid(), getattr(signal, how))

    return at_step_seven


ENDINGS = ["exception", "exit", "SIGTERM", "SIGINT", "SIGKILL"]
