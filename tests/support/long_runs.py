"""Rank zero's journal of a long, wide job, record for record as a live job writes it.

`synthetic.py` writes a window as one block. This has a row and two beats a second, and every host's hardware.
"""

import random
from collections import deque
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from telemetry_callbacks._core import categories as c
from telemetry_callbacks._core import metrics as _metrics
from telemetry_callbacks._core import records as r
from telemetry_callbacks._core import row_math
from telemetry_callbacks._journal import codec, storage
from telemetry_callbacks._ledger.reduction.hosts import HostSamples
from telemetry_callbacks._ledger.reduction.lags import BY_RANK
from telemetry_callbacks._ledger.reduction.reduction import sums_pause

SECOND = 1_000_000
DAY = 86_400
TIMERS = ["train/step", "train/data", "train/forward", "train/backward", "train/optimizer"]
_SAMPLE_STEPS = 10
_MERGED_FOR_REAL = 820  # rounds of samples; by then merging has reached its steady pace


@dataclass
class Job:
    """Steps take a second. With `block` above 1, that many rows share a line and a round of samples."""

    hosts: int = 64
    gpus: int = 8
    metrics: int = 200
    window: int = 50
    save_every: int = 1800
    block: int = 1
    version: int = r.FORMAT_VERSION
    stall_every: int = 20_011

    @property
    def ranks(self):
        return self.hosts * self.gpus


def write_attempt(run_dir, job, number, origin, first, steps, ending=None):
    """Gives the journal's path. With no `ending` it was killed, or is still running."""
    token = f"{number:012x}"
    path = Path(storage.file_stem(str(run_dir), 0, number, token) + ".jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    start = r.Start(job.version, "run", token, origin, world_size=job.ranks, host="node-0")
    encode = codec.encode if job.version == 1 else codec.Encoder().encode
    records = attempt_records(job, start, first, steps, ending)
    with path.open("wb") as file:
        while batch := list(islice(records, 1000)):
            file.write(encode(batch))
    return path


def attempt_records(job, start, first, steps, ending=None):
    dice, hardware = random.Random(first), _Hardware(job)
    yield start
    yield r.Begin(first, {"devices": job.ranks, "exchange": job.ranks > 1, "device": "NVIDIA H100"})
    if job.ranks > 1:
        hosts = [f"node-{rank // job.gpus}" for rank in range(job.ranks)]
        yield r.Roster(hosts, [_uuid(rank) for rank in range(job.ranks)])
    at = summed_at = 0
    blocks = []
    for step in range(first, first + steps, job.block):
        block = _block(job, dice, at, step, min(job.block, first + steps - step), step == first)
        if job.block == 1:
            for compute in (240_000 + step % 9000, 740_000 + step % 9000):
                yield r.Beat(r.Steps(at, step, [compute], block.data, block.other, stride=0))
        yield block
        blocks.append(block)
        at, end = at + row_math.length(block), row_math.end_step(block)
        if end % _SAMPLE_STEPS == 0:
            yield from hardware.round(at, end)
        if end % job.window == 0 or (ending and end == first + steps):
            rows, blocks = row_math.join(blocks), []
            yield (window := _window(job, dice, rows, at))
            if job.ranks > 1:
                ranges = {
                    name: r.TimerRange(t - 999, t + 999, 3, 7, job.ranks) for name, t in window.timers.items()
                }
                rows = replace(rows, wait=[900] * len(rows.compute), compute=[t - 900 for t in rows.compute])
                yield r.Reduced(job.ranks, [rows], replace(window, timers={}), ranges)
                if at - summed_at >= sums_pause(at, job.ranks):
                    yield _rank_sums(job, dice, end, at, at - summed_at)
                    summed_at = at
    if ending:
        end = r.End(ending, r.Steps(at, first + steps, [0], other=[1000], stride=0))
        yield from (end, r.Reduced(job.ranks, open=end.open), *hardware.merger.finish(), end)


def _block(job, dice, at, step, rows, is_first):
    noise = [dice.randrange(40_000) for _ in range(min(rows, 50))] * (rows // 50 + 1)
    block = r.Steps(
        at, step, [975_000 + n for n in noise[:rows]], [300 + noise[0] % 500] * rows, [420] * rows
    )
    if is_first:
        block.compute[0] += 20 * SECOND
        block.phases.append(r.Phase(0, c.STARTUP, 0, 14 * SECOND))
    for row in range(-step % job.stall_every, rows, job.stall_every):
        block.compute[row] += 9 * SECOND
    for row in range(-step % job.save_every, rows, job.save_every):
        if row or not is_first:
            block.phases.append(r.Phase(row, c.CHECKPOINT_SAVE, 0, 6 * SECOND))
    return block


def _window(job, dice, rows, at):
    count, time, end = len(rows.compute), sum(row_math.step_times(rows)), row_math.end_step(rows)
    values = {_metrics.LOSS: 1.8 + 8 / (1 + end / 900) ** 0.5 + dice.random() / 30}
    values |= {f"train/layer_{index}/activation_norm": dice.random() for index in range(job.metrics)}
    timers = {name: time // part for part, name in enumerate(TIMERS, 1)}
    inputs = {"train/blocked": r.Spread(count, sum(rows.data), min(rows.data), max(rows.data))}
    return r.Window(end, count, at, time, 8.0 * count, 16384.0 * count, None, values, timers, inputs)


def _rank_sums(job, dice, step, at, time):
    noise = [dice.randrange(-time // 900, time // 900) for _ in range(job.ranks)]
    timers = {name: [time // part + n for n in noise] for part, name in enumerate(TIMERS, 1)}
    sums = r.RankSums(step, at, time=time, timers=timers)
    for name in BY_RANK:
        setattr(sums, name, [0] * job.ranks)
    sums.rows, sums.lag = [time // SECOND] * job.ranks, noise
    return sums


def _uuid(rank):
    return f"GPU-{rank:08x}-1c2d-4e5f-8a9b-0c1d2e3f4a5b"


def host_sample(dice, host, gpus, at=0, step=0):
    values = {
        "system/cpu_percent": round(dice.gauss(58, 4), 1),
        "system/memory_percent": round(dice.gauss(41, 0.2), 1),
        "system/process_memory_bytes": float(round(dice.gauss(23e9, 5e7))),
        "system/disk_read_bytes_per_sec": dice.lognormvariate(18, 0.3),
        "system/network_received_bytes_per_sec": dice.lognormvariate(18, 0.3),
        "system/network_sent_bytes_per_sec": dice.lognormvariate(18, 0.3),
    }
    devices = [
        r.Device(
            "gpu",
            index,
            {
                "utilization_percent": float(min(100, round(dice.gauss(88, 4)))),
                "memory_percent": 78.5,
                "memory_bytes": 67_108_864_000.0,
                "power_watts": round(dice.gauss(590, 25), 3),
                "energy_joules": round(590.123 * at / SECOND, 3),
                "temperature_celsius": float(round(dice.gauss(64 + index, 1))),
                "throttled": 0.0,
            }
            | ({} if index else {"allocated_bytes": 6.1e10, "reserved_bytes": 6.5e10}),
            _uuid(host * gpus + index),
        )
        for index in range(gpus)
    ]
    return r.System(at, step, f"node-{host}", host * gpus, values, devices)


class _Hardware:
    """Repeats a few samples of each host. Once merging is steady, it repeats the merged ones too."""

    def __init__(self, job):
        dice, self.owed, self.pace = random.Random(0), 0, 1
        self.job, self.rounds, self.merger, self.merged = job, 0, HostSamples(), deque(maxlen=job.hosts)
        self.pool = [
            [host_sample(dice, host, job.gpus, 10**10) for host in range(job.hosts)] for _ in range(7)
        ]

    def round(self, at, step):
        self.rounds += 1
        own, *others = self.pool[self.rounds % len(self.pool)]
        if self.job.version == 1:
            return [replace(sample, at=at, step=step) for sample in (own, *others)]
        own = replace(own, at=at, step=step)
        if self.rounds > _MERGED_FOR_REAL and self.merged:
            self.owed += self.pace
            self.merged.rotate(due := int(self.owed))
            self.owed -= due
            return [*self.merger.thinned([own])[-1:], *[replace(self.merged[0], at=at, step=step)] * due]
        kept = self.merger.thinned([*(replace(sample, at=at, step=step) for sample in others), own])
        if len(kept) > 1:
            self.merged += kept[:-1]
            self.pace = min(1, len(others) / kept[0].samples)
        return kept
