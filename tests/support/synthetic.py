"""Writes the journals of a long or wide run directly, far faster than any training could.

write_run(folder, steps=1_000_000, checkpoints=1_000, kills=(400_321, 700_654))
write_run(folder, steps=2_000, world_size=1_024, straggler=613)
"""

import math
import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from telemetry_callbacks._core import categories as c
from telemetry_callbacks._core import metrics, row_math
from telemetry_callbacks._core import records as r
from telemetry_callbacks._journal import codec, storage
from telemetry_callbacks._ledger.reduction.lags import BY_RANK

EPOCH = 1_700_000_000.0
SECOND = 1_000_000
RANKS_PER_HOST = 8
_NOISE = 4096


@dataclass
class Plan:
    """Durations are in seconds. `kills` and the keys of `stalls` and `loss_spikes` are step numbers."""

    steps: int = 1_000
    world_size: int = 1
    checkpoints: int = 10
    kills: tuple[int, ...] = ()
    stalls: dict[int, float] = field(default_factory=dict)
    loss_spikes: dict[int, float] = field(default_factory=dict)  # the loss of that step's window
    nan_steps: range = range(0)
    straggler: int | None = None  # a fifth slower, in the second half of the run
    peer_journals: bool = False  # also write the other ranks' files
    step_seconds: float = 0.25
    data_seconds: float = 0.02
    save_seconds: float = 6.0
    evaluation_seconds: float = 4.0  # at every fifth checkpoint
    downtime_seconds: float = 180.0
    window: int = 50
    system_seconds: float | None = 10.0  # between each host's samples
    gpus: bool = False
    ray: bool = False
    price: float | None = None
    run_name: str = "synthetic"
    host: str = "node"
    timer: str = "attention"
    phase: str | None = None  # a second of it at each checkpoint
    metric: str = "train/accuracy"
    seed: int = 0


def write_run(log_dir, **plan):
    """Gives the run's folder. The keywords are the fields of `Plan`."""
    plan = Plan(**plan)
    folder = Path(log_dir) / "synthetic"
    every = max(1, plan.steps // plan.checkpoints) if plan.checkpoints else plan.steps + 1
    origin, first = EPOCH, 0
    for number, last in enumerate([*plan.kills, plan.steps], 1):
        attempt = _Attempt(plan, str(folder), number, origin, every)
        attempt.write(first, last, killed=number <= len(plan.kills))
        origin += attempt.at / SECOND + plan.downtime_seconds
        first = (last - 1) // every * every
    return folder


def _micro(seconds):
    return round(seconds * SECOND)


class _Attempt:
    def __init__(self, plan, folder, number, origin, every):
        self.plan, self.folder, self.number, self.origin, self.every = plan, folder, number, origin, every
        self.at = self.sampled_at = self.summed_at = 0
        self.random = rng = random.Random(plan.seed * 1000 + number)
        size = _NOISE + plan.window
        self.compute = [_micro(plan.step_seconds * rng.lognormvariate(0, 0.02)) for _ in range(size)]
        self.data = [_micro(plan.data_seconds * rng.lognormvariate(-0.125, 0.5)) for _ in range(size)]
        self.other = [rng.randrange(150, 400) for _ in range(size)]
        self.jitter = [rng.gauss(0, 1) for _ in range(_NOISE + plan.world_size)]
        self.sums = Counter()
        self.hosts = [f"{plan.host}-{rank // RANKS_PER_HOST}" for rank in range(plan.world_size)]
        self.lines = [[] for _ in range(plan.world_size if plan.peer_journals else 1)]

    def write(self, first, last, killed):
        plan = self.plan
        for rank in range(len(self.lines)):
            start = r.Start(r.FORMAT_VERSION, plan.run_name, self.token(rank), self.origin, rank)
            start.world_size, start.host, start.framework = plan.world_size, self.hosts[rank], "lightning"
            self.add(rank, start, r.Begin(first, self.settings()))
        if plan.world_size > 1:
            self.add(0, r.Roster(self.hosts))
        step = first
        while step < last:
            end = min(last, (step // plan.window + 1) * plan.window)
            self.write_window(self.block(step, end, first), is_last=end == last)
            step = end
        if not killed:
            saving = [r.Phase(0, c.CHECKPOINT_SAVE, 0, _micro(plan.save_seconds))] if plan.checkpoints else []
            tail = r.Steps(self.at, last, [0], other=[SECOND // 10], phases=saving, stride=0)
            for rank in range(len(self.lines)):
                self.add(rank, r.End("completed", tail))
            if plan.world_size > 1:
                self.add(0, r.Reduced(plan.world_size, open=tail), r.End("completed", tail))
        for rank, lines in enumerate(self.lines):
            path = Path(storage.file_stem(self.folder, rank, self.number, self.token(rank)) + ".jsonl")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"".join(lines))

    def token(self, rank):
        return f"{self.number:04x}{rank:08x}"

    def add(self, rank, *records):
        self.lines[rank].append(codec.encode(records))

    def settings(self):
        plan = self.plan
        settings = {"devices": plan.world_size, "num_workers": 2, "batch_size": 8, "parameter_count": 1.3e9}
        settings |= {"log_every_n_steps": plan.window, "exchange": plan.world_size > 1}
        if plan.gpus:
            settings |= {"device": "NVIDIA H100", "precision": "bf16", "peak_flops_per_second": 989e12}
        return settings | ({} if plan.price is None else {"cost_per_device_hour": plan.price})

    def block(self, step, end, first):
        plan, offset = self.plan, self.random.randrange(_NOISE)
        noise = (column[offset : offset + end - step] for column in (self.compute, self.data, self.other))
        block = r.Steps(self.at, step, *noise)
        for stalled, seconds in plan.stalls.items():
            if step < stalled <= end:
                block.compute[stalled - step - 1] += _micro(seconds)
        if step == first:
            block.compute[0] += 20 * SECOND
            phases = [(c.STARTUP, 14), (c.DEVICE_INIT, 5), (c.TRAINING_PREPARATION, 3)]
            self.add_phases(block, 0, phases + [(c.CHECKPOINT_RESTORE, 8)] * bool(first))
        for saved in range(-(-step // self.every) * self.every, end, self.every):
            if saved > first:
                phases = [(c.EVALUATION, plan.evaluation_seconds)] * (saved // self.every % 5 == 0)
                phases += [(f"{c.CUSTOM_PREFIX}{plan.phase}", 1)] * bool(plan.phase)
                self.add_phases(block, saved - step, [*phases, (c.CHECKPOINT_SAVE, plan.save_seconds)])
        return block

    @staticmethod
    def add_phases(block, row, phases):
        offset = 0
        for category, seconds in phases:
            block.phases.append(r.Phase(row, category, offset, _micro(seconds)))
            offset += _micro(seconds)

    def write_window(self, block, is_last):
        plan, rows = self.plan, len(block.compute)
        lagging = plan.straggler is not None and block.step >= plan.steps // 2
        lag = _micro(plan.step_seconds / 5) if lagging else 0
        mean = r.Steps(block.at, block.step, block.compute, block.data, block.other, phases=block.phases)
        if lag:
            share = lag // plan.world_size
            mean.compute, mean.wait = [time + share for time in block.compute], [lag - share] * rows
            block.compute = [time + lag for time in block.compute]
        self.at += row_math.length(block)
        window = self.window(block, lag * rows)
        for rank in range(len(self.lines)):
            block.sync = [lag] * rows if lag and rank != plan.straggler else []
            self.add(rank, block, window)
        if plan.world_size > 1:
            self.write_reduction(mean, window, lag * rows, is_last)
        end = window.step
        if any(phase.category == c.EVALUATION for phase in block.phases):
            self.add(0, r.Scalars(self.at, block.step, {"val_loss": self.loss(block.step) + 0.12}))
        if block.step < plan.nan_steps.start <= end and plan.nan_steps:
            message = f"The loss became nan in step {plan.nan_steps.start}."
            self.add(0, r.Event(self.at, plan.nan_steps.start, "non_finite_loss", message))
        if plan.system_seconds and self.at - self.sampled_at >= _micro(plan.system_seconds):
            self.sampled_at = self.at
            self.add(0, *(self.sample(end, rank) for rank in range(0, plan.world_size, RANKS_PER_HOST)))
        if plan.ray and is_last:
            self.add(0, r.Pipeline(self.at, end, _ray_figures(end, plan.data_seconds)))

    def loss(self, step):
        return 1.8 + 8 / (1 + 400 * step / self.plan.steps) ** 0.55

    def window(self, block, lag):
        plan, rows, end = self.plan, len(block.compute), row_math.end_step(block)
        loss = self.loss(end) * (1 + self.random.gauss(0, 0.012))
        loss = next((value for step, value in plan.loss_spikes.items() if block.step < step <= end), loss)
        if plan.nan_steps and block.step < plan.nan_steps[-1] and plan.nan_steps.start <= end:
            loss = math.nan
        progress = end / plan.steps
        values = {
            metrics.LOSS: loss,
            metrics.LEARNING_RATE: 3e-4 * min(progress * 30, 0.55 + 0.45 * math.cos(math.pi * progress)),
            metrics.GRAD_NORM: loss * self.random.lognormvariate(-1.5, 0.15),
            plan.metric: 1.25 / self.loss(end) + self.random.gauss(0, 0.004),
        }
        compute, data = sum(block.compute), sum(block.data)
        own = compute - lag
        timers = {"train/step": compute, "train/data": data, "train/forward": own // 3, plan.timer: own // 7}
        timers["train/backward"] = compute - own // 3 - own // 12
        inputs = {
            "train/blocked": r.Spread(rows, data, min(block.data), max(block.data)),
            "train/compute": r.Spread(rows, compute, min(block.compute), max(block.compute)),
        }
        amounts = (8.0 * rows, 16384.0 * rows, 4.2e14 * plan.step_seconds * rows)
        return r.Window(end, rows, self.at, compute + data, *amounts, values, timers, inputs)

    def write_reduction(self, mean, window, lag, is_last):
        size = self.plan.world_size
        ranges = {name: r.TimerRange(time, time, 0, 0, size) for name, time in window.timers.items()}
        shared = r.Window(window.step, window.steps, window.at, window.time, values=window.values)
        shared.samples, shared.tokens, shared.flops = window.samples, window.tokens, window.flops
        shared.inputs = window.inputs
        self.add(0, r.Reduced(size, [mean], shared, ranges))
        self.sums.update({"rows": window.steps, "time": window.time, "lag": lag})
        self.sums.update({("timer", name): time for name, time in window.timers.items()})
        # As seldom as the reducer writes them.
        if is_last or self.at - self.summed_at >= max(min(self.at // 100, 60 * SECOND), (size - 16) * 50_000):
            self.add(0, self.rank_sums(window.step))
            self.summed_at, self.sums = self.at, Counter()

    def rank_sums(self, step):
        plan, sums, size = self.plan, self.sums, self.plan.world_size
        offset, rows = self.random.randrange(_NOISE), sums["rows"]
        deviation = _micro(plan.step_seconds) * 0.03
        noise = [round(unit * deviation * rows**0.5) for unit in self.jitter[offset : offset + size]]
        timers = {
            key[1]: [max(0, time + extra * time // sums["time"]) for extra in noise]
            for key, time in sums.items()
            if isinstance(key, tuple)
        }
        record = r.RankSums(step, self.at, time=sums["time"], timers=timers)
        for name in BY_RANK:
            setattr(record, name, [0] * size)
        record.rows, record.lag = [rows] * size, noise
        if lag := sums["lag"]:
            record.late[plan.straggler] = lag // _micro(plan.step_seconds / 5)
            for column in (record.lag, record.late_lag, timers["train/forward"], timers[plan.timer]):
                column[plan.straggler] += lag
            timers["train/backward"][plan.straggler] -= lag
        return record

    def sample(self, step, rank):
        plan, rng = self.plan, self.random
        values = {
            "system/cpu_percent": round(rng.gauss(58, 4), 1),
            "system/memory_percent": round(rng.gauss(41, 0.2), 1),
            "system/process_memory_bytes": float(round(rng.gauss(23e9, 5e7))),
            "system/disk_read_bytes_per_sec": float(round(rng.lognormvariate(18, 0.3))),
        }
        devices = [
            r.Device(
                "gpu",
                index,
                {
                    "utilization_percent": float(min(100, round(rng.gauss(88, 4)))),
                    "memory_percent": 78.5,
                    "power_watts": round(rng.gauss(590, 25), 1),
                    "temperature_celsius": float(round(rng.gauss(64 + index, 1))),
                    "energy_joules": 590.0 * self.at / SECOND,
                },
            )
            for index in range(min(RANKS_PER_HOST, plan.world_size - rank) if plan.gpus else 0)
        ]
        return r.System(self.at, step, self.hosts[rank], rank, values, devices)


def _ray_figures(batches, blocked):
    figures = {"batches": float(batches), "rows": 8.0 * batches, "spilled_bytes": 3.2e9}
    for stage, seconds in {"blocked": blocked, "fetch_block": blocked * 1.6, "collate": blocked / 4}.items():
        times = {"avg": seconds, "min": seconds / 5, "max": seconds * 9, "total": seconds * batches}
        figures |= {f"{stage}_{name}_seconds": time for name, time in times.items()}
    return {f"data/ray/{key}": value for key, value in figures.items()}
