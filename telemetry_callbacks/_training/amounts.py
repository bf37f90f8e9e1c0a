"""How many samples, tokens and FLOPs a batch holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from .._core.guard import Guard
from .._platform.probes.flops import TorchFlopCount
from .._platform.probes.scalars import to_floats
from .._session.options import Options
from .batch_reading import BatchReader, shapes_of
from .flop_model import BatchShape, FlopModel, batch_shape
from .tensors import detached


class BatchCounts(Struct, frozen=True, gc=False):
    """What a batch holds. Each is a number, a tensor or function that is read later, or None if unknown."""

    samples: Any = None
    tokens: Any = None
    flops: Any = None  # under flops_per_batch="auto", a `BatchShape` until `total` has them
    positions: Any = None  # in `input_ids`, where a mask gave the tokens


_UNKNOWN = BatchCounts()


class AmountCounter:
    def __init__(self, options: Options, guard: Guard) -> None:
        self.wants_flop_count = options.flops_per_batch == "auto"
        self.reader = BatchReader(guard.note)
        self.split: Callable[[Any], Sequence[Any]] | None = None  # into the batches of several loaders
        self._rules = (options.samples_per_batch, options.tokens_per_batch, options.flops_per_batch)
        self._has_rules = self._rules != (None, None, None)
        self._guard = guard
        self._readers = [self.reader]
        self._flops = FlopModel(guard.note) if self.wants_flop_count else None
        self._flop_count: TorchFlopCount | None = None
        self._has_counted = False  # the last batch's FLOPs, which are then in `_counted`
        self._counted: float | None = None

    def of(self, batch: Any) -> BatchCounts:
        """`batch` is None where it cannot be seen."""
        samples_rule, tokens_rule, flops_rule = self._rules
        if batch is None or (samples_rule is not None and tokens_rule is not None):
            inferred = _UNKNOWN
        else:
            inferred = _read(self.reader, batch) if self.split is None else self._read_each(self.split(batch))
        if not self._has_rules:
            return inferred
        samples, tokens, positions = inferred.samples, inferred.tokens, inferred.positions
        if samples_rule is not None:
            samples = self._apply("samples", samples_rule, batch)
        if tokens_rule is not None:
            tokens, positions = self._apply("tokens", tokens_rule, batch), None
        is_auto = flops_rule == "auto"
        flops = self._shape(batch, samples) if is_auto else self._apply("flops", flops_rule, batch)
        return BatchCounts(samples, tokens, flops, positions)

    def total(self, measured: Sequence[BatchCounts | None]) -> BatchCounts:
        """Of the batches that have just been trained on together. None is one that could not be measured."""
        if self._rules[2] == "auto":
            return self._total_with_flops([each or _UNKNOWN for each in measured])
        if len(measured) == 1:
            return measured[0] or _UNKNOWN
        return _added([each or _UNKNOWN for each in measured])

    def start_counting_flops(self) -> None:
        if self._flop_count is None:
            self._flop_count = TorchFlopCount(self._guard)
            self._flop_count.start()

    def stop_counting_flops(self) -> None:
        """When the batch's work is over. `total` takes the count."""
        if (count := self._flop_count) is not None:
            self._flop_count = None
            self._counted, self._has_counted = count.stop(), True

    def learn_flops(self, flops: float | None, *measured: BatchCounts | None) -> None:
        """Take the count of these batches together, from which later batches' follow."""
        self.wants_flop_count = False
        if self._flops is not None:
            self._flops.learn(flops, [each.flops for each in measured if each and each.flops is not None])

    def cannot_count_flops(self, why: str) -> None:
        if self._flops is not None:
            self.wants_flop_count, self._flops = False, None
            self._guard.note(f'flops_per_batch="auto" {why}')

    def _read_each(self, batches: Sequence[Any]) -> BatchCounts:
        self._readers += [BatchReader(self._guard.note) for _ in batches[len(self._readers) :]]
        pairs = zip(self._readers, batches, strict=False)
        return _added([_read(reader, batch) for reader, batch in pairs if batch is not None])

    def _shape(self, batch: Any, samples: Any) -> BatchShape | None:
        if self._flops is None:
            return None
        shape = batch_shape(shapes_of(batch), samples)
        if batch is not None and not shape.of_a_sample:
            self._guard.note("The batches hold no arrays, so the first one's FLOPs a sample stand for all.")
        self.wants_flop_count |= self._flops.may_count and self._flops.of(shape) is None
        return shape

    def _total_with_flops(self, measured: list[BatchCounts]) -> BatchCounts:
        total = _added([BatchCounts(each.samples, each.tokens, None, each.positions) for each in measured])
        flops, model = None, self._flops
        if self._has_counted:
            flops, self._has_counted = self._counted, False
            self.learn_flops(flops, *measured)
        elif model is not None:
            flops = _total([each.flops and model.of(each.flops) for each in measured])
        return BatchCounts(total.samples, total.tokens, flops, total.positions)

    def _apply(self, name: str, rule: Any, batch: Any) -> Any:
        if not callable(rule):
            return rule
        if batch is not None:
            with self._guard.outside(f"{name}_per_batch"):
                return detached(rule(batch))
        return None


def _read(reader: BatchReader, batch: Any) -> BatchCounts:
    samples = reader.samples(batch)
    tokens, positions = reader.tokens(batch)
    return BatchCounts(samples, tokens, None, positions)


def _added(batches: Sequence[BatchCounts]) -> BatchCounts:
    if not batches:
        return BatchCounts(0, 0, 0, 0)
    return BatchCounts(*(_total(column) for column in zip(*map(astuple, batches), strict=True)))


def _total(amounts: Sequence[Any]) -> Any:
    if any(amount is None for amount in amounts):
        return None
    if len(amounts) == 1:
        return amounts[0]
    is_plain = all(type(amount) in (int, float) for amount in amounts)
    return sum(amounts) if is_plain else functools.partial(_read_total, amounts)


def _read_total(amounts: Sequence[Any]) -> float | None:
    """Off the training thread."""
    values = [amount() if callable(amount) else amount for amount in amounts]
    numbers = [number for number in to_floats(values) if number is not None]
    return sum(numbers) if len(numbers) == len(amounts) else None
