"""Many two-rank fits in one pair of processes. Each rank leaves what it saw in `seen-RANK.json`."""

import functools
import json
import os
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from telemetry_callbacks.lightning import TelemetryCallback
from telemetry_callbacks.sinks import CloudLoggingSink
from tests.session.distributed import stopwatch
from tests.session.distributed.planted import Model, Plant, fit
from tests.support.google_fakes import RESOURCE, logging_client

seen = {}


def callback(name, **options):
    quiet = {"sinks": [], "print_summary": False, "html_report": False, "log_every_n_steps": 10}
    return TelemetryCallback(run_name=name, **quiet | options)


def timed_fit(name, model, options=None, **settings):
    fit(model, [callback(name, **options or {})], 2, **settings)
    stopwatch.save(name)


def stragglers():
    timed_fit("healthy", Model(), {"sinks": None}, enable_progress_bar=True)
    for where in ("data", "forward", "backward"):
        timed_fit(where, Model(Plant(where)))
    timed_fit("buffers-data", Model(Plant("data"), buffers=True))
    timed_fit("buffers-backward", Model(Plant("backward", (0,)), buffers=True))
    timed_fit("accumulation", Model(Plant("forward", seconds=0.015), 0.02), accumulate_grad_batches=2)
    timed_fit("sync-dist", Model(Plant("forward"), sync_dist=True))
    timed_fit("intermittent", Model(Plant("data", seconds=0.1, every=3)))
    timed_fit("barriers", Model(Plant("data")), {"timer_barriers": True})
    for where in ("forward", "backward"):
        timed_fit(f"fsdp2-{where}", Model(Plant(where), shard=True), strategy=sharded())


def sharded():
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)


def weights():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    for kind in ("ddp", "fsdp2", "compiled"):
        for callbacks in ([], [callback(f"weights-{kind}", log_every_n_steps=2)]):
            # Dynamo cannot trace `self.log` under DDP, with or without the callback.
            logs = kind != "compiled"
            model = Model(work=0, buffers=kind != "fsdp2", shard=kind == "fsdp2", sync_dist=True, logs=logs)
            torch.compiler.reset()
            trained = torch.compile(model, backend=backend) if kind == "compiled" else model
            fit(trained, callbacks, 2, steps=6, strategy=sharded() if kind == "fsdp2" else "ddp")
            seen.setdefault(kind, []).append([model.digest(), len(graphs)])
            graphs.clear()
    seen["patched"] = hasattr(torch.distributed.Work.wait, "__wrapped__")


def sinks(port):
    cloud = CloudLoggingSink(client=functools.partial(logging_client, port), resource=RESOURCE)
    options = {"log_every_n_steps": 5, "close_timeout_seconds": 120}
    telemetry = callback("sinks", sinks=["tensorboard", "wandb", cloud], **options)

    def timed(rank):
        for name, seconds in [("a", 0.002), ("b", 0.01)][:: 1 if rank else -1] + [("x", 0.002)] * rank:
            with telemetry.timers(name):
                time.sleep(seconds)
        telemetry.record({"rank": rank})

    fit(Model(work=0, timed=timed), [telemetry], 2, steps=12)


if __name__ == "__main__":
    stragglers()
    weights()
    sinks(int(sys.argv[1]))
    Path(f"seen-{os.environ['RANK']}.json").write_text(json.dumps(seen))
