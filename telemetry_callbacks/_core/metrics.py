"""The metric vocabulary. A sink for another tool's format translates at its own edge."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple


class Metric(NamedTuple):
    """One entry of the metric vocabulary: a key, its unit and its meaning."""

    key: str  # `<name>` stands for any text
    unit: str
    meaning: str


GOODPUT = "goodput/goodput"
STEP_TIME = "perf/step_time_seconds"
STEP_DEVIATION = "perf/step_time_deviation_seconds"
REMAINING_SECONDS = "perf/remaining_seconds"
SAMPLES_PER_SECOND = "perf/samples_per_sec"
TOKENS_PER_SECOND = "perf/tokens_per_sec"
DEVICE_TOKENS = "perf/per_device_tokens"
DEVICE_TOKENS_PER_SECOND = "perf/per_device_tokens_per_sec"
DEVICE_TFLOPS = "perf/per_device_tflops"
DEVICE_TFLOPS_PER_SECOND = "perf/per_device_tflops_per_sec"
MFU = "perf/mfu"
HOST_PERCENT = "perf/step_host_percent"
TOTAL_SAMPLES = "perf/total_samples"
TOTAL_TOKENS = "perf/total_tokens"
GENERATION_RATE = "rollout/tokens_per_sec"
COMPLETION_LENGTH = "rollout/mean_length"
LONGEST_COMPLETION = "rollout/longest_length"
WAIT_FOR_LONGEST = "rollout/wait_for_longest"
LOSS = "learning/loss"
LEARNING_RATE = "learning/current_learning_rate"
GRAD_NORM = "learning/raw_grad_norm"
PARAM_NORM = "learning/param_norm"
PARAMETER_COUNT = "learning/parameter_count"
DROPPED = "system/dropped_records"
EPOCH_SAMPLES = "perf/epoch_samples"
SAMPLES_ARE_GUESSED = "perf/samples_are_guessed"
GUESSED = "guessed/"  # goes before the key of a figure whose count something speaks against

_TRAINING = [
    Metric(GOODPUT, "percent", "Productive share of the run's wall time so far"),
    Metric("badput/<category>", "percent", "That category's share of the run's wall time so far"),
    Metric(STEP_TIME, "seconds", "The window's mean optimizer step, with its waits for input and ranks"),
    Metric(STEP_DEVIATION, "seconds", "Mean distance of the window's steps from their median"),
    Metric(HOST_PERCENT, "percent", "The share of a step in which the device waits, by the latest survey"),
    Metric(REMAINING_SECONDS, "seconds", "Estimated time until the last planned step"),
    Metric(SAMPLES_PER_SECOND, "1/second", "The whole job's samples over that same time"),
    Metric(TOKENS_PER_SECOND, "1/second", "The whole job's tokens over that same time"),
    Metric(DEVICE_TOKENS, "count", "Tokens per step and device"),
    Metric(DEVICE_TOKENS_PER_SECOND, "1/second", "Tokens per second and device"),
    Metric(DEVICE_TFLOPS, "TFLOP", "Forward and backward work per step and device"),
    Metric(DEVICE_TFLOPS_PER_SECOND, "TFLOP/second", "That work per second and device"),
    Metric(MFU, "fraction", "That rate over the device's dense peak"),
    Metric(TOTAL_SAMPLES, "count", "The whole job's samples in this attempt"),
    Metric(TOTAL_TOKENS, "count", "The whole job's tokens in this attempt"),
    Metric("perf/epoch", "count", "Index of the epoch that just ended"),
    Metric("perf/epoch_seconds", "seconds", "That epoch's wall time in this attempt"),
    Metric("perf/epoch_steps", "count", "Its optimizer steps"),
    Metric(EPOCH_SAMPLES, "count", "Its samples, for the whole job"),
    Metric(SAMPLES_ARE_GUESSED, "1", "1 where samples go by a batch's first axis, which nothing confirms"),
    Metric(f"{GUESSED}perf/<name>", "1", "In place of a figure whose samples or tokens are likely wrong"),
    Metric(GENERATION_RATE, "1/second", "The whole job's generated tokens over the time in rollouts"),
    Metric(COMPLETION_LENGTH, "count", "Tokens in the mean completion"),
    Metric(LONGEST_COMPLETION, "count", "Tokens in the longest completion of a rank's rollout, on average"),
    Metric(
        WAIT_FOR_LONGEST, "fraction", "The share of rollouts' time that the mean completion spent finished"
    ),
    Metric(LOSS, "1", "The window's mean loss"),
    Metric(LEARNING_RATE, "1", "The rate that the window's last step used"),
    Metric(GRAD_NORM, "1", "L2 norm of that step's gradient, unscaled and before clipping"),
    Metric(PARAM_NORM, "1", "L2 norm of the trainable parameters"),
    Metric(PARAMETER_COUNT, "count", "Trainable parameters"),
    Metric("timers/<name>/min_seconds", "seconds", "The timer's window total on the rank where it is least"),
    Metric("timers/<name>/max_seconds", "seconds", "The same on the rank where it is most"),
    Metric("timers/<name>/min_rank", "rank", "The rank with the least; with several ranks only"),
    Metric("timers/<name>/max_rank", "rank", "The rank with the most; with several ranks only"),
    Metric("ranks/reporting", "count", "Ranks whose figures are in this window"),
    Metric(DROPPED, "count", "Records that a sink or the journal has lost in this attempt"),
]

_INPUT = [
    Metric(f"data/<split>/{part}_<statistic>_seconds", "seconds", f"{meaning}: avg, min, max or total")
    for part, meaning in [
        ("blocked", "Host time in each fetch, hidden behind the device or not"),
        ("compute", "Time from each batch's start to its end"),
        ("transfer", "Host time moving each batch to the device"),
        ("first_batch", "Time from the start of a pass to its first batch"),
    ]
] + [Metric("data/<split>/batches_per_sec", "1/second", "Batches per second and rank")]

# Keys of `System.values`, and of `Device.values` under "system/<kind>/<index>/".
_HARDWARE = [
    Metric("system/cpu_percent", "percent", "CPU use since the last sample, of the container's limit"),
    Metric("system/memory_percent", "percent", "Memory in use, of the container's limit"),
    Metric("system/memory_bytes", "bytes", "That memory, without cache that can be reclaimed"),
    Metric("system/process_memory_bytes", "bytes", "This rank and its child processes; shared pages once"),
    Metric("system/disk_read_bytes_per_sec", "bytes/second", "Reads from the host's disks"),
    Metric("system/disk_write_bytes_per_sec", "bytes/second", "Writes to the host's disks"),
    Metric("system/network_received_bytes_per_sec", "bytes/second", "Traffic in, without loopback and RDMA"),
    Metric("system/network_sent_bytes_per_sec", "bytes/second", "Traffic out, without loopback and RDMA"),
] + [
    Metric(f"system/<kind>/<index>/{name}", unit, meaning)
    for name, unit, meaning in [
        ("utilization_percent", "percent", "Duty cycle: the share of time with any work running"),
        ("memory_percent", "percent", "Device memory in use, by all processes"),
        ("memory_bytes", "bytes", "That memory"),
        ("tensor_core_percent", "percent", "Activity of the matrix units"),
        ("power_watts", "watts", "Power draw"),
        ("energy_joules", "joules", "Energy used since this attempt's first sample"),
        ("temperature_celsius", "celsius", "Temperature of the die"),
        ("throttled", "1", "1 while heat or a power limit holds the clocks down, else 0"),
        ("allocated_bytes", "bytes", "Live tensors in the sampling process's torch or JAX allocator"),
        ("peak_allocated_bytes", "bytes", "Their peak since the process began, or the user last reset it"),
        ("reserved_bytes", "bytes", "What that allocator holds, free blocks included"),
        ("allocation_retries", "count", "Allocations that torch retried after emptying its cache, so far"),
    ]
]

# Keys of `Pipeline.values`.
_PIPELINE = [
    Metric(f"data/ray/{stage}_<statistic>_seconds", "seconds", f"{meaning}: avg, min, max or total")
    for stage, meaning in [
        ("get_ref_bundles", "Waiting for references to the next blocks"),
        ("fetch_block", "Fetching a block from the object store"),
        ("block_to_batch", "Cutting blocks into a batch"),
        ("format", "Converting a batch's format"),
        ("collate", "In the collate function"),
        ("finalize", "In the finalize function, usually the copy to the device"),
        ("blocked", "The consumer waiting for a batch"),
        ("training", "The consumer busy between batches"),
        ("first_batch", "The consumer waiting for a pass's first batch"),
    ]
] + [
    Metric("data/ray/batches", "count", "Batches that a rank has taken"),
    Metric("data/ray/rows", "count", "Rows that a rank has taken"),
    Metric("data/ray/producer_rows_per_sec", "1/second", "Rows that the pipeline makes, in its latest pass"),
    Metric("data/ray/operators/<name>/task_seconds", "seconds", "An operator's tasks in that pass, added up"),
    Metric("data/ray/spilled_bytes", "bytes", "Spilled by the cluster's object store in this attempt"),
    Metric("data/ray/spill_avg_gib_per_minute", "GiB/minute", "That spill's time-weighted average rate"),
    Metric("data/ray/spill_peak_gib_per_minute", "GiB/minute", "Its highest rate over 10 s or more"),
]

VOCABULARY = [*_TRAINING, *_INPUT, *_HARDWARE, *_PIPELINE]


@functools.lru_cache(maxsize=4096)
def describe(key: str) -> Metric | None:
    """The vocabulary's entry for `key`, or None for a user's own metric."""
    for metric in VOCABULARY:
        if re.fullmatch(re.sub(r"<\w+>", ".+", metric.key), key, re.DOTALL):
            return metric
    return None


def is_built_in(key: str) -> bool:
    """Whether `key` is one of ours, and not a name that the user chose."""
    return key.startswith(("telemetry/", "system/")) or describe(key) is not None


def device_keys(kind: str, index: int, values: Mapping[str, float]) -> dict[str, float]:
    return {f"system/{kind}/{index}/{name}": value for name, value in values.items()}
