"""One of two ranks. In each fit, rank 1 is slow in the place that the run is named for."""

import os
import sys
import time

RANK = int(os.environ["RANK"])
sys.modules["tensorflow"] = None
if os.environ["KERAS_BACKEND"] == "jax":
    import jax

    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(
        address, 2, RANK, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
else:
    import torch

    torch.distributed.init_process_group("gloo")

import keras  # noqa: E402

from tests.keras.jobs import BACKEND, Batches, Costly, Watched, fit, make_model  # noqa: E402

DELAY, STEPS = 0.06, 20


def delay(*_):
    time.sleep(DELAY * RANK)


if BACKEND == "jax":
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
for cause in sys.argv[1:]:
    model = make_model(Costly(delay)) if cause == "compute" else make_model()
    telemetry = Watched(run_name=cause, sinks=["tensorboard", "wandb"], log_every_n_steps=10)
    data = Batches(STEPS, delay) if cause == "data" else Batches(STEPS)
    fit(model, data, validation_data=Batches(2), callbacks=[telemetry])
if BACKEND == "torch":
    torch.distributed.destroy_process_group()
