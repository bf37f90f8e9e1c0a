"""Counts each batch of a pass, from all that its loader, its trainer and its own arrays tell."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from ..._core import count_sources as sources
from .loaders import Drawn, SamplerWatch
from .samples import SampleCount, SampleReader
from .sequences import TokenCount
from .special_tokens import SpecialTokens, find_special_tokens
from .tokens import Reading, TokenReader


class BatchLayout(NamedTuple):
    """What an adapter knows of all of its framework's batches."""

    first_axis_is_samples: bool = False
    special: SpecialTokens = SpecialTokens()
    sequence_shards: int = 1  # the ranks between which each sequence was cut before the step saw it


class BatchCounts(Struct, frozen=True, gc=False):
    """What a batch holds. Each is None if unknown. The first four may be tensors or functions, read later."""

    samples: Any = None
    tokens: Any = None
    flops: Any = None  # under flops_per_batch="auto", a `BatchShape` until `AmountCounter.total` has them
    positions: Any = None  # in `input_ids`, where padding can be told from tokens
    size: Any = None  # a measure of its work that is no guess, for a batch with no tokens
    rows: int | None = None  # the same as `samples`, unless sequences are packed


class BatchReader:
    """Reads the batches of one loader. It keeps the first source of its samples, or the first doubt."""

    def __init__(self) -> None:
        self._samples, self._tokens = SampleReader(), TokenReader()
        self._settled = SampleCount(None, "")
        self._next_drawn: Callable[[], Drawn | None] = lambda: None
        self._loaders_layout = BatchLayout()
        self._shards = 1
        self._is_packed = False

    @property
    def doubt(self) -> str:
        """Why the count of samples may be wrong, if it may."""
        return self._settled.doubt or self._tokens.doubt

    @property
    def sample_source(self) -> str | None:
        return sources.DISPUTED if self._tokens.doubt else self._settled.source or None

    @property
    def token_source(self) -> str | None:
        return self._tokens.source

    def follow(self, loader: Any, watch: SamplerWatch) -> None:
        """Take the coming batches to be this loader's. `expect` must follow."""
        self._tokens.look_again()
        self._next_drawn = watch.draws_of(loader)
        collate, dataset = (getattr(loader, name, None) for name in ("collate_fn", "dataset"))
        is_ray_data = type(loader).__module__.startswith("ray.data.")  # its batches are columns
        is_stacked = getattr(collate, "__name__", "") == "default_collate"
        self._loaders_layout = BatchLayout(is_ray_data or is_stacked, find_special_tokens([collate, dataset]))

    def expect(self, layout: BatchLayout) -> None:
        own, self._shards = self._loaders_layout, layout.sequence_shards
        self._samples.first_axis_is_samples = own.first_axis_is_samples or layout.first_axis_is_samples
        self._tokens.counter.special = own.special.filled_from(layout.special)

    def read(self, batch: Any) -> BatchCounts:
        """Count the loader's next batch."""
        drawn, tokens = self._next_drawn(), self._tokens
        by_axis = self._samples.count(batch, drawn)
        if not tokens.has_none:
            tokens.counter.may_be_time_major = by_axis.doubt != "" and not self._is_packed
            if (count := tokens.read_by_plan(batch)) is not None:
                if count.restarts is None and not by_axis.doubt and self._shards == 1:
                    return BatchCounts(by_axis.size, count.tokens, None, count.positions, None, by_axis.size)
                return self._with_tokens(count, by_axis, drawn)
            if readings := tokens.read(batch, self._samples.is_time_major):
                return self._with_readings(readings, by_axis, drawn)
        samples = self._settle(by_axis)
        return BatchCounts(samples, None, None, None, self._samples.work_in(batch, by_axis), samples)

    def _with_readings(
        self, readings: list[Reading], by_axis: SampleCount, drawn: Drawn | None
    ) -> BatchCounts:
        def add_up() -> BatchCounts:
            counts = [each() if callable(each) else each for each in readings]
            known = [each for each in counts if each is not None]
            if len(known) < len(counts):
                samples = self._settle(by_axis)
                return BatchCounts(samples, size=None if by_axis.doubt else samples, rows=samples)
            return self._with_tokens(_joined(known, by_axis.size), by_axis, drawn)

        if not any(map(callable, readings)):
            return add_up()
        later = functools.cache(add_up)  # for a batch on a device, on the thread that reads values
        return BatchCounts(
            lambda: later().samples,
            lambda: later().tokens,
            None,
            lambda: later().positions,
            rows=by_axis.size,
        )

    def _with_tokens(self, count: TokenCount, samples: SampleCount, drawn: Drawn | None) -> BatchCounts:
        tokens, positions, rows, shards = count.tokens, count.positions, samples.size, self._shards
        if count.restarts is not None:
            rows, samples = count.rows, _by_boundaries(count.rows + shards * count.restarts, drawn)
            self._is_packed = self._is_packed or count.restarts > 0
        if shards > 1:
            tokens, positions = tokens * shards, positions and positions * shards
        return BatchCounts(self._settle(samples), tokens, None, positions, None, rows)

    def _settle(self, count: SampleCount) -> int | None:
        if (count.doubt or not self._settled.source) and count.size is not None and not self._settled.doubt:
            self._settled = count
        return count.size


def _joined(counts: list[TokenCount], samples: int | None) -> TokenCount:
    """Add up a batch's runs of tokens, which are either its rows in a list, or parts of the same samples."""
    rows = counts if len(counts) == samples and all(each.rows == 1 for each in counts) else counts[:1]
    is_marked = all(each.restarts is not None for each in rows) or any(each.restarts for each in rows)
    return TokenCount(
        _sum(each.tokens for each in counts),
        _sum(each.positions for each in counts),
        sum(each.rows for each in rows),
        sum(each.restarts or 0 for each in rows) if is_marked else None,
    )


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
