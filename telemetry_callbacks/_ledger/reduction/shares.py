"""What each rank hands to rank zero: the same, whether it comes through a store or from a journal."""

from __future__ import annotations

from itertools import groupby, pairwise

from msgspec import Struct

from ..._core import row_math
from ..._core.records import End, JournalRecord, Steps, Window

LAST = -1  # the key of a rank's last share


class Share(Struct, array_like=True, tag="share", gc=False):
    """A window's rows and figures, or, in a rank's last share, the time after its last step."""

    key: int  # the step at which the window began, or LAST
    blocks: list[Steps]
    window: Window | None = None
    open: Steps | None = None
    amounts: dict[str, float] = {}  # in a stage's last share, those of all its batches


class ShareBuilder(Struct):
    """Groups one rank's records into shares."""

    blocks: list[Steps] = []
    _ended: bool = False

    def add(self, record: JournalRecord) -> Share | None:
        if isinstance(record, Steps):
            self.blocks.append(record)
        elif isinstance(record, Window):
            blocks, self.blocks = self.blocks, []
            return Share(record.step - record.steps, _fewest(blocks), record)
        elif isinstance(record, End) and not self._ended:
            self._ended = True
            return Share(LAST, [], None, record.open, record.amounts)
        return None

    def unfinished(self) -> Share | None:
        """Give a share with the rows of a window that has not ended."""
        return Share(self.blocks[0].step, _fewest(self.blocks)) if self.blocks else None


def _fewest(blocks: list[Steps]) -> list[Steps]:
    """Join blocks into one for each run of rows of one shape, with no jump in their numbers."""
    if len(blocks) < 2:
        return blocks
    jumps = [0]
    for before, after in pairwise(blocks):
        continued = (row_math.end_step(before), before.stride, before.batches)
        jumps.append(jumps[-1] + ((after.step, after.stride, after.batches) != continued))
    runs = groupby(zip(jumps, blocks, strict=True), key=lambda pair: pair[0])
    return [row_math.join([block for _, block in run]) for _, run in runs]
