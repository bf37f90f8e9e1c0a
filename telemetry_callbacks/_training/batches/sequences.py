"""Tells tokens from padding, and finds the sequences in packed rows. It works on NumPy arrays."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from msgspec import Struct

from ..._core import count_sources as sources
from .loaders import PadToken

_IGNORED_LABEL = -100
# Real text seldom ends in a repeated token. Above either share, such ends may be padding.
_REPEATING_ROWS, _REPEATED_POSITIONS = 0.2, 0.01


class TokenArrays(NamedTuple):
    """What a batch holds for one run of tokens. All but `boundaries` have one shape; any may be None."""

    ids: Any
    mask: Any
    labels: Any
    position_ids: Any
    sequence_ids: Any  # each position's sequence within its row
    boundaries: Any  # the sequences' cumulative lengths


class TokenCount(Struct, frozen=True, gc=False):
    """The tokens, positions and rows of one run of tokens, and how often a packed sequence starts anew."""

    tokens: Any
    positions: int | None  # where padding can be told
    rows: int = 0
    restarts: int | None = None  # sequences beyond the first of each row, if the batch marks them


class SequenceCounter:
    """Counts one loader's batches, and learns from them how they are padded."""

    def __init__(self) -> None:
        self.named_pad: PadToken | None = None
        self.plain_masks = 0  # those read in a row that held only zeros and ones; -1 after any other
        self.may_be_time_major = False
        self._learnt_pad: int | None = None
        self._source: str | None = None
        self._has_seen_padding = self._labels_mark_padding = False
        self._rows = self._positions = self._repeating_rows = self._repeated_positions = 0
        self._columns = self._repeating_columns = 0

    @property
    def source(self) -> str | None:
        """Where the counts so far came from, or None before the first."""
        is_doubtful = (
            self._repeating_rows > max(2.0, _REPEATING_ROWS * self._rows)
            or self._repeating_columns > max(2.0, _REPEATING_ROWS * self._columns)
            or self._repeated_positions > _REPEATED_POSITIONS * self._positions
        )
        return sources.GUESS if is_doubtful else self._source

    def count(self, arrays: TokenArrays) -> TokenCount:
        """Count the tokens and the packed sequences in one batch's arrays.

        Each array but `boundaries` has a row for each of the batch's.
        """
        numpy, mask = sys.modules["numpy"], arrays.mask
        rows, length = (arrays.ids if mask is None else mask).shape
        sequence_ids = arrays.sequence_ids
        if mask is None:
            real = self._without_padding(arrays)
            knows_padding = self.named_pad is not None or self._learnt_pad is not None
        else:
            self._source, knows_padding = self._source or sources.MASK, True
            # An additive mask has zero for a token. Some packers number the sequences in the mask.
            is_additive = mask.dtype.kind == "f" and (mask.min() < 0 or not mask.any())
            is_numbered = not is_additive and mask.max() > 1
            real = mask == 0 if is_additive else mask
            sequence_ids = mask if is_numbered else sequence_ids
            self.plain_masks = (
                -1 if is_additive or is_numbered or self.plain_masks < 0 else self.plain_masks + 1
            )
        tokens = rows * length if real is None else int(numpy.count_nonzero(real))
        restarts = _restarts(arrays, sequence_ids, real, rows, length)
        if restarts and restarts + rows >= tokens:
            restarts = 0  # positions that never advance are no sequences
        return TokenCount(tokens, rows * length if knows_padding else None, rows, restarts)

    def _without_padding(self, arrays: TokenArrays) -> Any:
        """Which positions are tokens, or None for all. Padding is a run of the pad id at a row's end."""
        ids, named = arrays.ids, self.named_pad
        self._rows += len(ids)
        self._positions += ids.size
        self._source = self._source or (sources.LENGTH if named is None else sources.PAD_ID)
        if ids.shape[1] < 3:
            self._repeated_positions += ids.size if self.may_be_time_major and named is None else 0
            return None if named is None or named.ends_sequences else ids != named.id
        repeats = (ids[:, -1] == ids[:, -2]) | (ids[:, 0] == ids[:, 1])
        if repeats.any():
            self._learn_pad(arrays)
        pad = self._learnt_pad if self._learnt_pad is not None else named and named.id
        has_pad = pad is not None and bool(((ids[:, -1] == pad) | (ids[:, 0] == pad)).any())
        real = ~self._padding(arrays, ids == pad) if has_pad else None
        if (others := ids[repeats & (ids[:, -1] != pad) & (ids[:, 0] != pad)]).size:
            runs = (_at_ends(others == others[:, -1:]) | _at_ends(others == others[:, :1])).sum(1) - 1
            self._repeating_rows += len(others)
            self._repeated_positions += int(runs[runs > 2].sum())
        if self.may_be_time_major and real is not None:
            self._repeated_positions += int((real & (ids == pad)).sum())
        elif self.may_be_time_major and len(ids) > 2:
            self._columns += ids.shape[1]
            self._repeating_columns += int(((ids[-1] == ids[-2]) | (ids[0] == ids[1])).sum())
        return real

    def _learn_pad(self, arrays: TokenArrays) -> None:
        """Learn the pad id from a batch.

        Three equal ids at a row's end are padding, if no loss is taken or the positions stand still.
        """
        for end in (slice(-3, None), slice(3)):
            ids = arrays.ids[:, end]
            is_run = (ids == ids[:, :1]).all(1)
            is_idle = is_run & False
            if arrays.labels is not None:
                is_idle |= (arrays.labels[:, end] == _IGNORED_LABEL).all(1)
            if (positions := arrays.position_ids) is not None:
                is_idle |= (positions[:, end] == positions[:, end][:, :1]).all(1)
            found = ids[is_run & is_idle, 0]
            is_named = self.named_pad is not None and (self.named_pad.id in found or self._has_seen_padding)
            if found.size and not is_named and self._learnt_pad is None:
                self._learnt_pad, self._source = int(found[0]), sources.LABELS

    def _padding(self, arrays: TokenArrays, is_pad: Any) -> Any:
        padding = _at_ends(is_pad)
        in_runs = padding.sum(1) > 1
        self._has_seen_padding |= bool(in_runs.any())
        ignored = None if arrays.labels is None else padding & (arrays.labels == _IGNORED_LABEL)
        self._labels_mark_padding |= ignored is not None and bool(ignored.any())
        named = self.named_pad if self._learnt_pad is None else None
        if named is not None and not named.ends_sequences:
            return padding if ignored is None or self._has_seen_padding else ignored
        # This id may also be a real token, such as the one that ends a sequence.
        if ignored is not None and self._labels_mark_padding:
            return ignored
        if named is None:
            return padding
        self._repeating_rows += int(in_runs.sum())
        padding[:, 1:] &= is_pad[:, :-1]  # the first of a run is taken for the end of its sequence
        return padding & in_runs[:, None]


def _at_ends(flags: Any) -> Any:
    """The true values that run from the start of their row, or to its end."""
    others_so_far = (~flags).cumsum(1)
    return flags & ((others_so_far == 0) | (others_so_far == others_so_far[:, -1:]))


def _restarts(arrays: TokenArrays, sequence_ids: Any, real: Any, rows: int, length: int) -> int | None:
    """How often a token starts a new sequence straight after a token of another. None if nothing tells."""
    if (positions := arrays.position_ids) is not None and sequence_ids is None:
        is_new = positions[:, 1:] <= positions[:, :-1]
    elif sequence_ids is not None:
        is_new = sequence_ids[:, 1:] != sequence_ids[:, :-1]
    elif (boundaries := arrays.boundaries) is not None:
        starts = boundaries[..., :-1][boundaries[..., 1:] > boundaries[..., :-1]]  # some lists end in filler
        if real is not None and rows == 1:
            starts = starts[real[0, starts.clip(0, length - 1)] != 0]
        return max(0, int(starts.size) - rows)
    else:
        return None
    if real is not None:
        is_token = real != 0
        is_new &= is_token[:, 1:] & (is_token.cumsum(1)[:, :-1] > 0)
    return int(is_new.sum())
