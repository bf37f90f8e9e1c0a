"""Jobs that need a process of their own. The first argument names one."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import distributed
from torch.utils.data import DataLoader

from tests.training.real_gpu.models import DEVICE, OPTIONS, perceptron


def watch(**options):
    from telemetry_callbacks import Telemetry

    return Telemetry(**OPTIONS | options)


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def device_side_assert():
    table = torch.ones(4, device=DEVICE)
    with watch() as telemetry:
        for step in range(30):
            with telemetry.step(step):
                loss = table[torch.full((1,), 9 if step == 25 else 0, device=DEVICE)]
                telemetry.record({"loss": loss})
                loss.item()


def unedited():
    """It has no call of the library."""
    model, scaler = perceptron(), torch.amp.GradScaler(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for batch in DataLoader(torch.randn(100 * 32, 1024), 32, num_workers=2, pin_memory=True):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = model(batch.to(DEVICE, non_blocking=True)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")


def traced():
    """Trains a model that is bound by launches until the file `stop` exists, and stores each step's time."""
    model, times = perceptron(64, 20), []
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(8, 64, device=DEVICE)
    with watch(log_every_n_steps=100) as telemetry:
        while not os.path.exists("stop"):
            began = time.perf_counter()
            with telemetry.step(len(times)):
                take_step(model, optimizer, batch)
            times.append(time.perf_counter() - began)
            if len(times) == 600:
                Path("warm").touch()
    print(json.dumps([statistics.median(times[100:600]), statistics.median(times[-300:]), max(times[100:])]))


def one_rank(kind):
    from torch.distributed import fsdp

    torch.cuda.set_device(0)
    distributed.init_process_group("nccl")
    wrap = {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp2": fsdp.fully_shard}[kind]
    model, batch = wrap(perceptron()), torch.randn(256, 1024, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with watch(timer_barriers=True) as telemetry:
        for step in range(50):
            with telemetry.step(step):
                telemetry.record({"loss": take_step(model, optimizer, batch)})
    distributed.destroy_process_group()


def two_ranks():
    """Both share one GPU, which NCCL refuses and Gloo allows. Rank 1 waits for its input."""
    distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(perceptron(256))
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(64, 256, device=DEVICE)
    batches = (time.sleep(0.05 * distributed.get_rank()) for _ in range(80))
    with watch() as telemetry:
        for step, _ in enumerate(telemetry.track(batches)):
            with telemetry.step(step):
                telemetry.record({"loss": take_step(model, optimizer, batch)})
    distributed.destroy_process_group()


def jax_loop():
    """Prints a step's time by a stopwatch. The host dispatches far ahead of the device."""
    import jax

    multiply = jax.jit(lambda x: (y := jax.numpy.tanh(x @ x @ x @ x @ x), y.mean()))
    state = jax.block_until_ready(multiply(jax.numpy.full((8192, 8192), 1e-4)))[0]
    with watch() as telemetry:
        began = time.perf_counter()
        for step in range(300):
            with telemetry.step(step):
                state, loss = multiply(state)
                telemetry.record({"loss": loss})
        loss.block_until_ready()
        print((time.perf_counter() - began) / 300)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
