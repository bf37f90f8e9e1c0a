"""A real Lightning fit whose loader notes the time every so many steps."""

import contextlib
import io
import logging
import os
import tempfile
import time
import warnings
from itertools import pairwise

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers.logger import DummyLogger

BLOCK = 50
step_clock = time.perf_counter
BATCH = (torch.ones(2, 4), torch.ones(2, 1))


class Model(pl.LightningModule):
    """One parameter. With `operations`, a step also runs so many small ones, which each let go of the GIL."""

    def __init__(self, operations=0):
        super().__init__()
        self.weight, self.operations = torch.nn.Parameter(torch.ones(())), operations
        self.worked = []  # the processor time of each step's operations

    def training_step(self, batch, batch_idx):
        value, began = batch[0], self.operations and time.thread_time()
        for _ in range(self.operations):
            value = torch.tanh(value)
        if self.operations:
            self.worked.append(time.thread_time() - began)
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def operations_for(seconds):
    """How many make a step take that long on this machine."""
    model, best = Model(5000), float("inf")
    for _ in range(20):
        began = time.perf_counter()
        model.training_step(BATCH, 0)
        best = min(best, time.perf_counter() - began)
    return round(5000 * seconds / best)


class StampingLoader:
    def __init__(self, steps, block):
        self.steps, self.block, self.stamps = steps, block, []

    def __len__(self):
        return self.steps + 1

    def __iter__(self):
        for step in range(self.steps + 1):
            if step % self.block == 0:
                self.stamps.append((step_clock(), time.process_time() - time.thread_time()))
            yield BATCH


def quieten():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in (
        "lightning.pytorch",
        "lightning.fabric",
        "lightning.pytorch.utilities.rank_zero",
        "pytorch_lightning",
    ):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextlib.contextmanager
def scratch_folder():
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield folder
        finally:
            os.chdir(before)


def fit(callbacks, steps, model=None, skip=1, block=BLOCK, **options):
    """Gives each block's seconds a step, and other threads' CPU seconds a step, without the first blocks."""
    loader = StampingLoader(steps, block)
    trainer = pl.Trainer(
        callbacks=callbacks,
        max_epochs=1,
        accelerator="cpu",
        logger=DummyLogger(),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model or Model(), loader)
    stamps = loader.stamps[skip:]
    blocks = [(after[0] - before[0]) / block for before, after in pairwise(stamps)]
    return blocks, (stamps[-1][1] - stamps[0][1]) / (len(blocks) * block)
