"""Finds the sequences in packed rows. It works on NumPy arrays, with a row for each of the batch's."""

from __future__ import annotations

import math
import sys
from collections import deque
from typing import Any, NamedTuple

from .special_tokens import SpecialTokens

_FULL_ROWS = 0.9  # of the longest. A packer fills its rows further than that
_MOST_KNOWN_ROWS = 1024
_LATEST_FIRST_POSITION = 2  # RoBERTa's


class TokenArrays(NamedTuple):
    """What a batch holds for one run of tokens. Any may be None, and the first five have one shape."""

    ids: Any
    mask: Any
    labels: Any
    position_ids: Any
    sequence_ids: Any  # each position's sequence within its row
    boundaries: Any  # the sequences' cumulative lengths
    # Of a mask with a value for each pair of positions: those for a position and itself, or the one before.
    on_itself: Any = None
    on_previous: Any = None


def count_restarts(arrays: TokenArrays, sequence_ids: Any, real: Any, shape: tuple[int, int]) -> int | None:
    """Count the tokens that start a sequence straight after a token of another. None if nothing tells.

    `real` is true for the tokens, or is None where there is no padding.
    """
    if sequence_ids is not None:
        is_new = sequence_ids[:, 1:] != sequence_ids[:, :-1]
    elif (positions := arrays.position_ids) is not None:
        is_new = positions[:, 1:] <= positions[:, :-1]
        # Positions may also stand still, or step back within a sample, as GLM's do for each blank.
        is_new &= positions[:, 1:] <= _LATEST_FIRST_POSITION
    elif (boundaries := arrays.boundaries) is not None:
        rows, length = shape
        starts = boundaries[..., :-1][boundaries[..., 1:] > boundaries[..., :-1]]  # some lists end in filler
        if real is not None and rows == 1:
            starts = starts[real[0, starts.clip(0, length - 1)] != 0]
        return max(0, int(starts.size) - rows)
    else:
        is_new = None
    if arrays.on_previous is not None and (is_new is None or not is_new.any()):
        # A token attends to itself, whichever value stands for that in this mask.
        is_new = (arrays.on_previous == 0) != (arrays.on_itself[:, 1:] == 0)
    if is_new is None:
        return None
    if real is not None:
        is_token = real != 0
        is_new &= is_token[:, 1:] & (is_token.cumsum(1)[:, :-1] > 0)
    return int(sys.modules["numpy"].count_nonzero(is_new))


def tokens_by_diagonal(arrays: TokenArrays) -> Any:
    """Give the positions that attend to themselves, or None if the mask sets no padding apart.

    Masks differ in whether zero means to attend, so the padding is the part whose ids are all one.
    """
    is_zero = arrays.on_itself == 0
    if is_zero.all() or not is_zero.any():
        return None
    tokens = [each for each in (is_zero, ~is_zero) if (ids := arrays.ids[~each]).min() == ids.max()]
    return tokens[0] if len(tokens) == 1 else None


class EndWatch:
    """Notices rows that hold several sequences, with nothing but an end-of-sequence token between them.

    Such a token may also end a turn or a part of one sample, so it gives a doubt and no count.
    """

    def __init__(self) -> None:
        self._rows = self._ended_rows = self._tokens = self._inner_ends = 0
        self._longest = self._largest_id = 0
        self._may_be_chat = False
        self._known_rows: deque[int] = deque(maxlen=_MOST_KNOWN_ROWS)  # hashes; a repeat is no more evidence

    @property
    def has_seen_packing(self) -> bool:
        if self._may_be_chat and self._tokens < _FULL_ROWS * self._longest * self._rows:
            return False
        # Random tokens, as in a test of speed, hold the id as often as any other, and do not end in it.
        by_chance = 0 if 2 * self._ended_rows > self._rows else self._tokens / (self._largest_id + 1)
        return self._inner_ends > 1.1 * by_chance + 4 * math.sqrt(by_chance) + (by_chance > 0)

    def look_at(self, ids: Any, real: Any, special: SpecialTokens) -> None:
        """Take a batch's ids. `real` is true for the tokens, or is None where there is no padding."""
        numpy = sys.modules["numpy"]
        places = {hash(row.tobytes()): place for place, row in enumerate(ids)}
        if not (fresh := places.keys() - self._known_rows):
            return
        self._known_rows += fresh
        rows = [places[each] for each in fresh]
        ids = ids[rows]
        is_token = numpy.ones(ids.shape, bool) if real is None else real[rows] != 0
        is_end = numpy.isin(ids, special.ends)
        is_text = is_token & ~is_end
        texts_so_far = is_text.cumsum(1)
        follows_text = is_end[:, 1:] & is_text[:, :-1]
        is_inner = follows_text & (texts_so_far[:, 1:] < texts_so_far[:, -1:])
        lengths = is_token.sum(1)
        self._rows += len(ids)
        self._ended_rows += int((follows_text & ~is_inner & is_token[:, 1:]).sum())
        self._tokens += int(lengths.sum())
        self._inner_ends += int(is_inner.sum())
        self._longest = max(self._longest, int(lengths.max()))
        self._largest_id = max(self._largest_id, int(ids.max(initial=0, where=is_text)))
        self._may_be_chat = special.has_chat_template
