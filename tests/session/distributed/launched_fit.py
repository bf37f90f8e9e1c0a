"""One fit with default options, on ranks that Lightning launches: STRATEGY RANKS [STEP TO DIE AT]."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl

from telemetry_callbacks.lightning import TelemetryCallback
from tests.session.distributed.planted import Model, Plant, fit


class Witness(pl.Callback):
    def __init__(self, die_at):
        self.die_at = die_at

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.die_at:
            time.sleep(1.5)  # for the journals
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_end(self, trainer, _):
        Path(f"keys-{trainer.global_rank}.json").write_text(json.dumps(sorted(trainer.callback_metrics)))


if __name__ == "__main__":
    strategy, ranks, die_at = sys.argv[1], int(sys.argv[2]), int((sys.argv[3:] or [-1])[0])
    saver = pl.callbacks.ModelCheckpoint("checkpoints", monitor="val_loss", save_last=True, save_top_k=-1)
    last = Path("checkpoints/last.ckpt")
    fit(
        Model(Plant("data" if die_at > 0 else ""), work=0.04 if die_at > 0 else 0.01),
        [TelemetryCallback(), saver, Witness(die_at)],
        ranks,
        steps=30,
        validate=True,
        ckpt_path=last if last.exists() else None,
        strategy=strategy,
        enable_checkpointing=True,
        logger=True,
    )
