"""Checks that a planted straggler of two ranks is named: over NCCL on two GPUs, and over gloo on the CPU."""

from __future__ import annotations

import functools
from statistics import median

import torch
import torch.distributed as dist

from .... import Telemetry
from ..bench import BATCH_SIZE, FEATURES, Bench, PlantedJob
from ..results import Figure, Verdict, exactly, judge

_STEPS = 20
_COMPUTE_SECONDS = (0.01, 0.06)  # by rank


def ddp_straggler(bench: Bench) -> Verdict:
    return _straggler(bench, "ddp")


def all_reduce_straggler(bench: Bench) -> Verdict:
    return _straggler(bench, "all_reduce")


@functools.cache
def _join(cuda_index: int | None) -> None:
    if cuda_index is None:
        dist.init_process_group("gloo")
    else:
        torch.cuda.set_device(cuda_index)
        dist.init_process_group("nccl", device_id=torch.device("cuda", cuda_index))


def _straggler(bench: Bench, how: str) -> Verdict:
    _join(bench.device.cuda_index)
    rank, device = dist.get_rank(), bench.torch_device
    job = PlantedJob(bench, _STEPS, compute_seconds=_COMPUTE_SECONDS[rank], run_name=how, log_every_n_steps=5)
    layer, batch = torch.nn.Linear(FEATURES, 1).to(device), torch.ones(BATCH_SIZE, FEATURES, device=device)
    model = torch.nn.parallel.DistributedDataParallel(layer) if how == "ddp" else layer

    def train_step() -> None:
        loss = model(batch).sum()
        job.compute()
        loss.backward()
        if model is layer:
            dist.all_reduce(layer.weight.grad)

    # The first collectives connect the ranks, and DDP sorts its buckets.
    for _ in range(3):
        train_step()
    job.computes()
    with Telemetry(**job.options) as telemetry:
        for step in range(_STEPS):
            with telemetry.step(step):
                train_step()
    lengths = torch.zeros(2, device=device)
    lengths[rank] = median(span.seconds for span in job.computes())
    dist.all_reduce(lengths)
    fast, slow = lengths.tolist()
    if rank:
        return Verdict("skipped", "Rank zero has the report.")
    report = job.report()
    truth = (slow - fast) * _STEPS / 2  # the report has the mean over the ranks
    named = [straggler["rank"] for straggler in report["stragglers"]]
    waited = report["seconds"].get("straggler_wait")
    return judge(
        f"The slow rank is named, over {dist.get_backend()}.",
        exactly("slow rank", 1, named[0] if len(named) == 1 else None),
        Figure("straggler_wait", "seconds", truth, waited, 0.7 * truth, 1.5 * truth),
    )
