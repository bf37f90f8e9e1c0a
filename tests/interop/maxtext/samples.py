"""Rows and log lines in MaxText's shape, with made-up figures."""

import json
from pathlib import Path

SECONDS = "perf/step_time_seconds"
LOSS = "learning/loss"


def row(step, seconds=2.0, *, without=(), **changes):
    fields = {
        "learning/grad_norm": 1.0,
        LOSS: 9.5 - step / 64,
        "learning/moe_lb_loss": 0.25,
        "learning/param_norm": 800.5,
        "learning/raw_grad_norm": 3.0,
        "learning/total_weights": 4000.0,
        SECONDS: seconds,
        "perf/per_device_tflops": 120.0,
        "perf/per_device_tflops_per_sec": 120.0 / seconds,
        "perf/per_device_tokens": 2048.0,
        "perf/per_device_tokens_per_sec": 2048.0 / seconds,
        "learning/current_learning_rate": 1e-05,
        "step": float(step),
        "run_name": "demo",
        **changes,
    }
    return json.dumps({key: value for key, value in fields.items() if key not in without})


def log_line(step, seconds=2.0):
    return (
        f"I0101 00:00:00.000000 1 metric_logger.py:1] completed step: {step}, seconds: {seconds:.3f}, "
        f"TFLOP/s/device: {120 / seconds:.3f}, Tokens/s/device: {2048 / seconds:.3f}, "
        f"total_weights: 4000, loss: {9.5 - step / 8:.3f}"
    )


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name
