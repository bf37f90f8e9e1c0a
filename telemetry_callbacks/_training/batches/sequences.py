"""Tells tokens from padding, and counts them and their sequences. It works on NumPy arrays."""

from __future__ import annotations

import sys
from typing import Any

from msgspec import Struct

from ..._core import count_sources as sources
from .packing import EndWatch, TokenArrays, count_restarts, tokens_by_diagonal
from .special_tokens import SpecialTokens

_IGNORED_LABEL = -100
# Real text seldom ends in a repeated token. Above either share, such ends may be padding.
_REPEATING_ROWS, _REPEATED_POSITIONS = 0.2, 0.01
_FEW_ROWS = 32  # up to here, a loop over the rows' ends is quicker than NumPy


class TokenCount(Struct, frozen=True, gc=False):
    """The tokens, positions and rows of one run of tokens, and how often a packed sequence starts anew."""

    tokens: Any
    positions: int | None  # where padding can be told
    rows: int = 0
    restarts: int | None = None  # sequences beyond the first of each row, if they outrank the rows


class SequenceCounter:
    """Counts one loader's batches, and learns from them how they are padded."""

    def __init__(self) -> None:
        self.special = SpecialTokens()
        self._ends = EndWatch()
        self._has_seen_restarts = self._has_read_blocks = False
        self.plain_masks = 0  # those read in a row that held only zeros and ones; -1 after any other
        self.may_be_time_major = False
        self._learnt_pad: int | None = None
        self._source: str | None = None
        self._has_seen_padding = self._labels_mark_padding = self._mask_marks_padding = False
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

    @property
    def doubt(self) -> str:
        """Why the count of samples may be wrong, going by the tokens so far."""
        if not self._has_seen_restarts and self._ends.has_seen_packing:
            return (
                "Rows hold end-of-sequence tokens inside, so each may pack several samples. Rows were counted"
            )
        if self._has_seen_restarts and self._has_read_blocks and self.source == sources.GUESS:
            return "Some of the blocks in the attention mask may be padding, and all were counted as samples"
        return ""

    def count(self, arrays: TokenArrays, looks_for_ends: bool = False) -> TokenCount:
        """Count the tokens and the packed sequences in one batch's arrays.

        Each array but `boundaries` has a row for each of the batch's.
        """
        mask, sequence_ids = arrays.mask, arrays.sequence_ids
        rows, length = shape = (arrays.ids if mask is None else mask).shape
        if arrays.on_itself is not None:
            self._has_read_blocks, mask = True, tokens_by_diagonal(arrays)
        if mask is None:
            real = self._without_padding(arrays)
            knows_padding = self.special.pad is not None or self._learnt_pad is not None
        else:
            self._source, knows_padding = self._source or sources.MASK, True
            real, sequence_ids = self._by_mask(mask, arrays.ids, sequence_ids)
        tokens = rows * length if real is None else int(sys.modules["numpy"].count_nonzero(real))
        restarts = count_restarts(arrays, sequence_ids, real, shape)
        if restarts and restarts + rows >= tokens:
            restarts = 0  # positions that never advance are no sequences
        if restarts:
            self._has_seen_restarts = True
        elif looks_for_ends and arrays.ids is not None:
            self._ends.look_at(arrays.ids, real, self.special)
        positions = rows * length if knows_padding or self._source == sources.MASK else None
        return TokenCount(tokens, positions, rows, restarts if restarts or rows == 1 else None)

    def _by_mask(self, mask: Any, ids: Any, sequence_ids: Any) -> tuple[Any, Any]:
        """Give which positions are tokens, and each one's sequence if the mask or `sequence_ids` tell."""
        if ids is not None and not self._mask_marks_padding and self.plain_masks >= 0:
            self._mask_marks_padding = _marks_padding(mask, ids)
        # An additive mask has zero for a token too.
        is_inverted = self._mask_marks_padding or (mask.dtype.kind == "f" and mask.min() < 0)
        is_inverted = is_inverted or (mask.dtype.kind in "fb" and not mask.any())
        has_values = not is_inverted and mask.max() > 1
        self.plain_masks = -1 if is_inverted or has_values or self.plain_masks < 0 else self.plain_masks + 1
        if has_values and _numbers_sequences(mask):
            sequence_ids = mask
        return mask == 0 if is_inverted else mask, sequence_ids

    def _without_padding(self, arrays: TokenArrays) -> Any:
        """Which positions are tokens, or None for all. Padding is a run of the pad id at a row's end."""
        ids, named = arrays.ids, self.special.pad
        rows, length = ids.shape
        self._rows += rows
        self._positions += ids.size
        self._source = self._source or (sources.LENGTH if named is None else sources.PAD_ID)
        if length < 3:
            self._repeated_positions += ids.size if self.may_be_time_major and named is None else 0
            return None if named is None or named in self.special.ends else ids != named
        pad = named if self._learnt_pad is None else self._learnt_pad
        if rows <= _FEW_ROWS and not self.may_be_time_major and _has_plain_ends(ids, pad):
            return None
        repeats = (ids[:, -1] == ids[:, -2]) | (ids[:, 0] == ids[:, 1])
        if repeats.any() and self._learnt_pad is None:
            self._learn_pad(arrays)
            pad = named if self._learnt_pad is None else self._learnt_pad
        is_padded = (ids[:, -1] == pad) | (ids[:, 0] == pad)
        real = ~self._padding(arrays, ids == pad) if is_padded.any() else None
        if (others := ids[repeats & ~is_padded]).size:
            runs = (_at_ends(others == others[:, -1:]) | _at_ends(others == others[:, :1])).sum(1) - 1
            self._repeating_rows += len(others)
            self._repeated_positions += int(runs[runs > 2].sum())
        if self.may_be_time_major and real is not None:
            self._repeated_positions += int((real & (ids == pad)).sum())
        elif self.may_be_time_major and rows > 2:
            self._columns += length
            self._repeating_columns += int(((ids[-1] == ids[-2]) | (ids[0] == ids[1])).sum())
        return real

    def _learn_pad(self, arrays: TokenArrays) -> None:
        """Learn the pad id from a batch.

        Three equal ids at a row's end are padding, if no loss is taken or the positions stand still.
        """
        named = self.special.pad
        for end in (slice(-3, None), slice(3)):
            ids = arrays.ids[:, end]
            is_run = (ids == ids[:, :1]).all(1)
            is_idle = is_run & False
            if arrays.labels is not None:
                is_idle |= (arrays.labels[:, end] == _IGNORED_LABEL).all(1)
            if (positions := arrays.position_ids) is not None:
                is_idle |= (positions[:, end] == positions[:, end][:, :1]).all(1)
            found = ids[is_run & is_idle, 0]
            is_named = named is not None and (named in found or self._has_seen_padding)
            if found.size and not is_named and self._learnt_pad is None:
                self._learnt_pad, self._source = int(found[0]), sources.LABELS

    def _padding(self, arrays: TokenArrays, is_pad: Any) -> Any:
        padding = _at_ends(is_pad)
        in_runs = padding.sum(1) > 1
        self._has_seen_padding |= bool(in_runs.any())
        ignored = None if arrays.labels is None else padding & (arrays.labels == _IGNORED_LABEL)
        self._labels_mark_padding |= ignored is not None and bool(ignored.any())
        named = self.special.pad if self._learnt_pad is None else None
        if named is not None and named not in self.special.ends:
            return padding if ignored is None or self._has_seen_padding else ignored
        # This id may also be a real token, such as the one that ends a sequence.
        if ignored is not None and self._labels_mark_padding:
            return ignored
        if named is None:
            return padding
        self._repeating_rows += int(in_runs.sum())
        padding[:, 1:] &= is_pad[:, :-1]  # the first of a run is taken for the end of its sequence
        return padding & in_runs[:, None]


def _marks_padding(mask: Any, ids: Any) -> bool:
    """Whether a mask is true for padding, as in torch's layers: one id lies under it, and text beside."""
    under, beside = ids[mask != 0], ids[mask == 0]
    return bool(
        under.size > 1 and beside.size and under.min() == under.max() and beside.min() != beside.max()
    )


def _numbers_sequences(mask: Any) -> bool:
    """Whether a mask's values rise along each row, as a packer's do, and not those for global attention."""
    return not ((mask[:, 1:] < mask[:, :-1]) & (mask[:, 1:] != 0)).any()


def _has_plain_ends(ids: Any, pad: int | None) -> bool:
    """Whether no row starts or ends with the pad id, or with a repeated token."""
    for first, second, before_last, last in ids.take((0, 1, -2, -1), 1).tolist():
        if first in (second, pad) or last in (before_last, pad):
            return False
    return True


def _at_ends(flags: Any) -> Any:
    """The true values that run from the start of their row, or to its end."""
    columns = sys.modules["numpy"].arange(flags.shape[1])
    first_false, last_false = flags.argmin(1), flags.shape[1] - 1 - flags[:, ::-1].argmin(1)
    return (columns < first_false[:, None]) | (columns > last_false[:, None]) | flags.all(1)[:, None]
