"""What an adapter hands to `Training.end_batch`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from .amounts import BatchCounts


class BatchResult(Struct, frozen=True, gc=False):
    """What came of a training batch."""

    # From `Instrumentation.count`, one for each of the loader's batches that fed it.
    counts: Sequence[BatchCounts | None] = ()
    step: int | None = None  # optimizer steps finished now; None or no rise while gradients accumulate
    loss: Any = None  # a number, or a tensor that is read later
    loss_factor: float = 1.0  # undoes the framework's division for accumulation
    loss_is_mean: bool = False  # over the epoch so far, and so not this batch's own
    loss_may_change: bool = False  # the user's code may write to the tensor, so it must be copied
    logged: Mapping[str, Any] | None = None  # where there is no `loss`: values to search for a NaN loss


class StepCorrection(Struct, frozen=True):
    """Says that more steps were finished than the last `BatchResult` did.

    A hand-written loop shows this late.
    """

    step: int
    by_last_batch: bool  # otherwise the count has jumped, with no batch
