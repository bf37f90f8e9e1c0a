"""Counts each batch of a pass, from all that its loader, its trainer and its own arrays tell."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from ..._core import count_sources as sources
from .loaders import Drawn, PadToken, SamplerWatch, find_pad_token
from .samples import SampleCount, SampleReader
from .sequences import TokenCount
from .tokens import Reading, TokenReader


class BatchLayout(NamedTuple):
    """What an adapter knows of all of its framework's batches."""

    first_axis_is_samples: bool = False
    pad_token: PadToken | None = None
    sequence_shards: int = 1  # the ranks between which each sequence was cut before the step saw it


class Counted(Struct, frozen=True, gc=False):
    """One batch's samples, tokens, positions and rows.

    Each is a number, a tensor or function that is read later, or None. `rows` is known at once.
    """

    samples: Any
    tokens: Any
    positions: Any
    rows: int | None  # the same as `samples`, unless sequences are packed


class BatchReader:
    """Reads the batches of one loader. It keeps the first source of its samples, or the first doubt."""

    def __init__(self) -> None:
        self.sample_source: str | None = None
        self.doubt = ""
        self._samples, self._tokens = SampleReader(), TokenReader()
        self._next_drawn: Callable[[], Drawn | None] = lambda: None
        self._loaders_pad: PadToken | None = None
        self._is_ray_data = False
        self._streamed = 0  # the batches of this pass whose loader could not say whether they were full
        self._layout = BatchLayout()

    @property
    def token_source(self) -> str | None:
        return self._tokens.source

    def follow(self, loader: Any, watch: SamplerWatch) -> None:
        """Take the coming batches to be this loader's. `expect` must follow."""
        if self._streamed == 1 and not self.doubt and self._samples.could_be_transposed():
            self.sample_source, self.doubt = sources.GUESS, "A stream gave one batch, which may not be full"
        self._streamed = 0
        self._tokens.look_again()
        self._next_drawn = watch.draws_of(loader)
        self._is_ray_data = type(loader).__module__.startswith("ray.data.")  # its batches are columns
        self._loaders_pad = find_pad_token(getattr(loader, name, None) for name in ("collate_fn", "dataset"))

    def expect(self, layout: BatchLayout) -> None:
        self._layout = layout
        self._samples.first_axis_is_samples = layout.first_axis_is_samples or self._is_ray_data
        self._tokens.counter.named_pad = self._loaders_pad or layout.pad_token

    def read(self, batch: Any) -> Counted:
        drawn = self._next_drawn()
        if drawn is not None and not drawn.is_exact:
            self._streamed += 1
        by_axis = self._samples.count(batch, drawn)
        tokens = self._tokens
        if tokens.has_none:
            return Counted(self._settle(by_axis), None, None, by_axis.size)
        plain = tokens.by_plain_mask(batch)
        if plain is not None and self._layout.sequence_shards == 1:
            return Counted(self._settle(by_axis), plain.tokens, plain.positions, by_axis.size)
        tokens.counter.may_be_time_major = bool(by_axis.doubt)
        readings: list[Reading] = (
            tokens.read(batch, self._samples.is_time_major) if plain is None else [plain]
        )
        if not readings:
            return Counted(self._settle(by_axis), None, None, by_axis.size)
        first, is_whole = readings[0], self._layout.sequence_shards == 1
        if len(readings) == 1 and type(first) is TokenCount and first.restarts is None and is_whole:
            return Counted(self._settle(by_axis), first.tokens, first.positions, by_axis.size)
        if not any(map(callable, readings)):
            return self._add_up(readings, by_axis, drawn)
        later = functools.cache(lambda: self._add_up(readings, by_axis, drawn))
        return Counted(
            lambda: later().samples, lambda: later().tokens, lambda: later().positions, by_axis.size
        )

    def _add_up(self, readings: list[Reading], by_axis: SampleCount, drawn: Drawn | None) -> Counted:
        """Add up a batch's token readings.

        For a batch on a device, this runs on the thread that reads values.
        """
        counts = [each() if callable(each) else each for each in readings]
        known = [each for each in counts if each is not None]
        if len(known) < len(counts):
            return Counted(self._settle(by_axis), None, None, by_axis.size)
        shards, rows = self._layout.sequence_shards, by_axis.size
        # Runs of tokens are either the batch's rows, in a list, or parts of the same samples.
        packed = known if len(known) == rows and all(each.rows == 1 for each in known) else known[:1]
        are_marked_rows = all(each.rows == 1 and each.restarts is not None for each in packed)
        if are_marked_rows or any(each.restarts for each in packed):
            rows = sum(each.rows for each in packed)
            by_axis = _by_boundaries(rows + shards * sum(each.restarts or 0 for each in packed), drawn)
        tokens, positions = _sum(each.tokens for each in known), _sum(each.positions for each in known)
        if shards > 1:
            tokens, positions = tokens * shards, positions and positions * shards
        return Counted(self._settle(by_axis), tokens, positions, rows)

    def _settle(self, count: SampleCount) -> int | None:
        if count.size is not None and not self.doubt and (count.doubt or self.sample_source is None):
            self.sample_source, self.doubt = count.source, count.doubt
        return count.size


def _by_boundaries(sequences: int, drawn: Drawn | None) -> SampleCount:
    """Count a packed batch's samples by its sequences.

    More sequences than the loader drew are no surprise: its dataset may hold packed rows.
    """
    if drawn is not None and drawn.is_exact and sequences < drawn.size:
        doubt = f"The loader gave a batch {drawn.size} samples, but it holds {sequences} packed sequences"
        return SampleCount(sequences, sources.DISPUTED, doubt)
    return SampleCount(sequences, sources.BOUNDARIES)


def _sum(amounts: Iterable[Any]) -> Any:
    first, *others = amounts
    return None if first is None or any(each is None for each in others) else sum(others, first)
