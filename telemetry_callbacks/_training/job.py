"""What an adapter knows of a fit just before its first step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._core.kinds import is_a
from .._core.records import Ending, Setting
from .._platform.probes.identity import DeviceIdentity
from .._platform.probes.peaks import peak_flops
from .._session.naming import restarter
from .._session.options import Options
from ..sinks._registry import FrameworkLoggers
from .preemption import LastSave


@dataclass(frozen=True)
class Job:
    """Describes a fit to `Training.begin`, with the functions that it calls back later."""

    step: int  # optimizer steps finished before this fit
    settings: Mapping[str, Any] = field(default_factory=dict)  # `docs/journal.md` lists the keys
    precision: str | None = None  # of the matrix products, which decides the device's peak
    device: Any = None  # a `torch.device`, where the framework names one
    model: Any = None  # a torch model in its wrapper, such as DDP, if `mark` will be given each loss
    counts_torch_flops: bool = True  # whether flops_per_batch="auto" can watch a batch's torch operations
    why_no_flop_count: str = ""  # ends the note on flops_per_batch="auto", if nothing can count here
    hidden_waits: str = ""  # a note, if waits for other ranks cannot be seen
    # Values come after the batch's end, so a window stays open until the next thing happens.
    logs_after_step: bool = False
    # The framework's own figures for the window that is ending, and whether the fit ends with it.
    window_values: Callable[[bool], dict[str, Any]] = lambda is_last: {}
    first_axis_is_samples: bool = False  # in every batch, by the framework's own rule
    may_know_pad_id: Sequence[Any] = ()  # tokenizers, or objects that hold one; `model` is asked too
    sequence_shards: int = 1  # the ranks between which each sequence is cut before the step sees it
    count_parameters: Callable[[], int | None] = lambda: None
    last_save: LastSave | None = None  # for save_on_preemption
    before_close: Callable[[Ending], object] = lambda status: None  # may still record, or leave notes
    framework_loggers: FrameworkLoggers = field(default_factory=FrameworkLoggers)


def settings_of(job: Job, device: DeviceIdentity, options: Options) -> dict[str, Setting]:
    """Give the job's settings for the journal.

    The user's options outrank what the framework says. Only plain, finite values are kept.
    """
    found = {"device": device.name or None, "devices": device.count, "precision": job.precision}
    known_peak = peak_flops(device.name, job.precision) if device.name and job.precision else None
    chosen = {
        "log_every_n_steps": options.log_every_n_steps,
        "data_parallel_size": options.data_parallel_size,
        "peak_flops_per_second": options.peak_flops_per_second or known_peak,
        "cost_per_device_hour": options.cost_per_device_hour,
        "timer_barriers": options.timer_barriers or None,
        "total_steps": options.total_steps,
        "save_on_preemption": options.save_on_preemption is not None or None,
        "restarted_by": restarter(),
    }
    return {
        name: value
        for part in (found, job.settings, chosen)
        for name, value in part.items()
        if type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value))
    }


def loader_settings(loader: Any) -> dict[str, Setting]:
    """What advice on input needs to know of a torch `DataLoader`, or of anything like it."""
    names = ("num_workers", "batch_size", "pin_memory", "persistent_workers", "prefetch_factor")
    found: dict[str, Setting] = {
        name: value for name in names if isinstance(value := getattr(loader, name, None), int)
    }
    if is_a(getattr(loader, "dataset", None), "IterableDataset"):
        found["iterable_dataset"] = True
    return found
