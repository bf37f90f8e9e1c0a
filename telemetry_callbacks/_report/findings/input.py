"""The finding on training that waits for its batches."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..._core import categories as c
from ..._core.text import duration
from ..schema import Finding
from ..spending import FIRST_BATCH
from .finding_inputs import FindingInputs
from .ray_input import on_ray_input, ray_causes, waits_for_ray_operators
from .start_up import beyond_ordinary
from .stragglers import slow_ranks_excess

_SLOW_FIRST_BATCH = (
    "Shorten what comes before the first batch: listing files, filling a shuffle buffer, starting workers, "
    "or skipping batches to reach the resumed step."
)
_REPLAY = (
    "A resume replays a stream from the start of its epoch. Use a dataset that can be indexed, which skips "
    "without reading, or prepare the samples ahead of time."
)
_BUSY_CPU_PERCENT = 90
_MAX_WORKERS = 32


def input_findings(inputs: FindingInputs) -> Iterator[Finding]:
    data = inputs.spent.recurring[c.DATA_LOADING] - slow_ranks_excess(inputs).in_input
    first = beyond_ordinary(inputs, FIRST_BATCH)
    if inputs.matters(max(0, data) + first):
        work = inputs.words.work.capitalize()
        evidence = f"{work} waited {inputs.share(max(0, data))} for input{inputs.per_step(max(0, data))}."
        if first:
            evidence += f" The first batch took {duration(_longest_first_batch(inputs))}."
        next_step = _on_first_batch(inputs) if first > data else on_input(inputs, data)
        if first and (replayed := inputs.setting("replayed_batches")):
            evidence += f" The last resume read {replayed:,.0f} batches again to reach its place in the data."
            if first > data:
                next_step = f"{_REPLAY} {inputs.words.skip_on_resume}".strip()
        title, causes = f"{work} waits for input", ray_causes(inputs)
        yield Finding(c.DATA_LOADING, max(0, data) + first, title, evidence, next_step, causes=causes)


def _longest_first_batch(inputs: FindingInputs) -> float:
    """Give the longest wait for a first batch, from the report's input section where it has that figure."""
    measured = inputs.report.input.get("train", {}).get("first_batch_max_seconds")
    return measured or max(inputs.spent.once[FIRST_BATCH])


def _on_first_batch(inputs: FindingInputs) -> str:
    if waits_for_ray_operators(inputs):
        return on_ray_input(inputs)
    resumed = any(breakdown.attempt.start_step for breakdown in inputs.account.breakdowns)
    skips = resumed and not inputs.settings.get("ignore_data_skip")
    return f"{_SLOW_FIRST_BATCH} {inputs.words.skip_on_resume if skips else ''}".strip()


def on_input(inputs: FindingInputs, waited: float) -> str:
    figures, workers = inputs.report.input.get("train", {}), inputs.setting("num_workers")
    prefix, place = inputs.words.loader_prefix, inputs.words.loader_place
    if inputs.report.input.get("ray"):
        return on_ray_input(inputs)
    if figures.get("transfer_total_seconds", 0) > waited / 2:
        pin = f"Set {prefix}pin_memory=True {place}" if inputs.settings.get("pin_memory") is False else None
        return f"Most of it is the move to the device. {pin or 'Send fewer, smaller tensors'}."
    passes = figures.get("first_batch_total_seconds", 0) - figures.get("first_batch_max_seconds", 0)
    if passes > waited / 2:
        if workers and inputs.settings.get("persistent_workers") is False:
            return (
                f"Most of it is at the start of each epoch, when the {workers:g} loader workers start again. "
                f"Set {prefix}persistent_workers=True {place}. Workers then keep their copy of the dataset, "
                "and miss any change that you make to it between epochs."
            )
        return "Most of it is at the start of each epoch. Make epochs longer, or their set-up shorter."
    advice = _more_workers(inputs, waited)
    cpu = inputs.report.hardware.readings.get("system/cpu_percent")
    if cpu is not None and (cpu.mean or 0) >= _BUSY_CPU_PERCENT:
        advice += (
            f" The CPUs are {cpu.mean:.0f}% busy, so add cores too, or prepare the samples ahead of time."
        )
    return advice


def _more_workers(inputs: FindingInputs, waited: float) -> str:
    workers, kind = inputs.setting("num_workers"), inputs.settings.get("input_kind")
    if kind == "PyDataset":
        return (
            f"The PyDataset has workers={workers or 1:g}. Try workers={max(4, 2 * (workers or 1)):g}. If the "
            "work is Python code, they must be processes (use_multiprocessing)."
        )
    if workers is not None:
        # Each worker makes batches at the pace seen so far; together they must match the step's.
        pace = waited / max(inputs.spent.stepping, 1e-9)
        needed = math.ceil(workers * (1 + pace) if workers else pace) + 1
        name = f"{inputs.words.loader_prefix}num_workers"
        now = f"{inputs.words.loader} has {name}={workers:g}."
        if needed <= _MAX_WORKERS or needed <= 2 * workers:
            then = f"{inputs.sharding_warning} Then try" if inputs.sharding_warning else " Try"
            return f"{now}{then} {name}={needed}."
        return (
            f"{now} It would need about {needed} to keep up.{inputs.sharding_warning} Raise it, and make "
            "each sample cheaper: decode ahead of time, cache, or read from a local disk."
        )
    if kind == "tf.data":
        parallel = "num_parallel_calls=tf.data.AUTOTUNE, and .cache() what comes before any random step."
        if inputs.settings.get("prefetches"):
            return f"The tf.data pipeline fetches ahead already. A slow .map() needs {parallel}"
        return f"End the tf.data pipeline with .prefetch(tf.data.AUTOTUNE), give .map() {parallel}"
    if kind == "grain":
        return "Give the Grain pipeline more workers, with .mp_prefetch() or worker_count."
    if kind == "array":
        return "Slicing the arrays is slow. Feed them through a tf.data pipeline that ends in .prefetch()."
    return inputs.words.fetch_ahead + inputs.sharding_warning
