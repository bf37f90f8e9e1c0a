"""The figures that MaxText reports for a step, and what each format calls them."""

from __future__ import annotations

from typing import NamedTuple

from telemetry_callbacks._core import metrics


class MaxTextColumn(NamedTuple):
    """One of MaxText's figures, with its name in our table, in Ramble's file and in console logs."""

    key: str  # in a metrics file
    heading: str  # in our table
    ramble_title: str | None  # None: not on Ramble's step lines, nor in our table
    log_names: tuple[str, ...] = ()  # in the console log
    signed: bool = False


TOTAL_WEIGHTS = "learning/total_weights"
# Not one of MaxText's: on a row that is the mean of a window, the steps in that window.
WINDOW_STEPS = "window_steps"

# In Ramble's order.
COLUMNS = (
    MaxTextColumn(metrics.STEP_TIME, "seconds", "Avg Seconds", ("seconds",)),
    MaxTextColumn(
        metrics.DEVICE_TFLOPS_PER_SECOND, "TFLOP/s", "Avg TFLOP/s/device", ("TFLOP/s/device", "TFLOP/s")
    ),
    MaxTextColumn(metrics.DEVICE_TOKENS, "tokens", "Avg Tokens/device"),
    MaxTextColumn(metrics.DEVICE_TOKENS_PER_SECOND, "tokens/s", "Avg Tokens/s/device", ("Tokens/s/device",)),
    MaxTextColumn(metrics.LOSS, "loss", "Avg Loss", ("loss",), True),
    MaxTextColumn("learning/moe_lb_loss", "MoE loss", "Avg MoE Load Balancing Loss", ("moe_lb_loss",), True),
    MaxTextColumn("learning/grad_norm", "grad norm", "Avg Grad Norm", ("grad_norm",), True),
    MaxTextColumn(metrics.PARAM_NORM, "param norm", "Avg Param Norm", ("param_norm",), True),
    MaxTextColumn(metrics.GRAD_NORM, "raw grad", "Avg Raw Grad Norm", ("raw_grad_norm",), True),
    MaxTextColumn(metrics.LEARNING_RATE, "learn rate", "Avg Current Learning Rate", ("lr",), True),
    MaxTextColumn(metrics.DEVICE_TFLOPS, "TFLOP", None),
    MaxTextColumn(TOTAL_WEIGHTS, "weights", None, ("total_weights",)),
    MaxTextColumn(WINDOW_STEPS, "window", None),
)
WIDTH = len(COLUMNS)
POSITION = {column.key: position for position, column in enumerate(COLUMNS)}
