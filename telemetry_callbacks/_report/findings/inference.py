"""Findings for a run that validates, tests or predicts."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core import categories as c
from ..schema import Finding
from .finding_inputs import FindingInputs


def writing_findings(inputs: FindingInputs) -> Iterator[Finding]:
    if inputs.matters(seconds := inputs.report.seconds.get(c.WRITING_RESULTS, 0.0)):
        evidence = f"No batch ran while results were written, for {inputs.share(seconds)}."
        advice = "Write on a background thread, or gather the results of many batches into each write."
        yield Finding(
            c.WRITING_RESULTS, seconds, "Writing the results holds up the batches", evidence, advice
        )
