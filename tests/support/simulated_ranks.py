"""The shares of a synchronous job's ranks, with no process and no clock. Times are microseconds."""

from telemetry_callbacks._core.records import Spread, Steps, Window
from telemetry_callbacks._ledger.reduction.shares import Share


def shares_of(ranks, steps, costs, window=10, measured=True):
    """Gives each window's shares by rank. `costs(rank, step)` is its (data, work, other) before it waits."""
    at = 0
    for first in range(0, steps, window):
        blocks = [Steps(at, first, [], [], [], [], [], []) for _ in range(ranks)]
        for step in range(first, min(steps, first + window)):
            own = [costs(rank, step) for rank in range(ranks)]
            period = max(map(sum, own)) + 500
            at += period
            for block, (data, work, other) in zip(blocks, own, strict=True):
                block.compute.append(period - data - other)
                block.data.append(data)
                block.other.append(other)
                if measured:
                    block.sync.append(period - data - other - work)
        yield {rank: Share(first, [block], _window(block, at)) for rank, block in enumerate(blocks)}


def _window(block, at):
    """With as many figures as a Lightning fit has."""
    steps, compute, data = len(block.compute), sum(block.compute), sum(block.data)
    parts = {"step": compute, "data": data, "forward": compute // 3, "backward": compute // 2, "optimizer": 9}
    names = ("loss", "current_learning_rate", "raw_grad_norm", "param_norm")
    spread = Spread(steps, data, min(block.data), max(block.data))
    return Window(
        block.step + steps,
        steps,
        at,
        compute + data,
        samples=8.0 * steps,
        values={f"learning/{name}": 1 / compute for name in names},
        timers={f"train/{name}": time for name, time in parts.items()},
        inputs={f"train/{name}": spread for name in ("blocked", "transfer", "compute")},
    )
