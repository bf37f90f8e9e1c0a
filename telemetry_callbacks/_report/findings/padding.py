"""The finding on batches that are largely padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..._core import categories as c
from ..schema import Finding
from .finding_inputs import FindingInputs

_MUCH_PADDING = 0.2


def padding_findings(inputs: FindingInputs, others: Sequence[Finding]) -> Iterator[Finding]:
    """Report batches that are largely padding.

    Its share is of the productive time that the other findings leave.
    """
    fraction = inputs.report.throughput.padding_fraction
    if fraction is None or not fraction > _MUCH_PADDING:
        return
    promised = sum(max(0.0, (f.seconds or 0) - inputs.account.totals[f.category] / 1e6) for f in others)
    seconds = min(1.0, fraction) * max(0.0, inputs.spent.recurring[c.PRODUCTIVE] - promised)
    evidence = (
        f"{fraction:.0%} of the positions in the batches are padding. The time is an upper bound: it holds "
        "only if a step's time follows its positions."
    )
    advice = (
        f"{inputs.words.group_by_length}, or pack several samples into each sequence. Both change which "
        f"samples share a batch, and so {inputs.words.if_batches_regroup}."
    )
    yield Finding("padding", seconds, "Much of each batch is padding", evidence, advice)
