"""Counts the samples, tokens and FLOPs that a batch holds."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import astuple, replace

from .._core import count_sources
from .._core.guard import Guard
from .._core.patches import Patches
from .._platform.probes.flops import TorchFlopCount
from .._platform.probes.scalars import to_floats
from .._session.options import Options
from .batches.loaders import CombinedLoaders, SamplerWatch, inner_loader
from .batches.parts import shapes_of
from .batches.reader import BatchCounts as BatchCounts
from .batches.reader import BatchLayout, BatchReader
from .batches.special_tokens import SpecialTokens, find_special_tokens
from .flop_model import BatchShape, FlopModel, batch_shape
from .job import Job
from .tensors import detached

_UNKNOWN, _EMPTY = BatchCounts(), BatchCounts(0, 0, 0, 0, 0, 0)


class AmountCounter:
    """Counts each batch by the user's options, then by the trainer's word, then by reading it."""

    def __init__(self, options: Options, guard: Guard) -> None:
        self.wants_flop_count = options.flops_per_batch == "auto"
        self._rules = (options.samples_per_batch, options.tokens_per_batch, options.flops_per_batch)
        self._has_rules = self._rules != (None, None, None)
        self._guard = guard
        self._samplers, self._may_patch = SamplerWatch(guard), options.patch_torch
        self._layout = BatchLayout()
        self._combined: CombinedLoaders | None = None
        self._readers = [BatchReader()]  # one for each loader
        # The sources that outrank the readers'.
        self._sample_source = None if options.samples_per_batch is None else count_sources.OPTION
        self._token_source = None if options.tokens_per_batch is None else count_sources.OPTION
        self._is_disputed = False
        self._flops = FlopModel(guard.note) if self.wants_flop_count else None
        self._flop_count: TorchFlopCount | None = None
        self._counted: TorchFlopCount | None = None  # of the last batch, until `total` takes it

    def watch_samplers(self, patches: Patches) -> None:
        """Start watching torch's batch samplers. Call it before any loader is started."""
        if self._sample_source is None and self._may_patch:
            self._samplers.start(patches)

    def expect(self, job: Job) -> None:
        """Take what the adapter knows of the batches, as training begins."""
        special = SpecialTokens()
        with self._guard.outside("Looking for the pad id"):
            special = find_special_tokens([*job.may_know_pad_id, job.model])
        self._layout = BatchLayout(job.first_axis_is_samples, special, job.sequence_shards)
        for reader in self._readers:
            reader.expect(self._layout)

    def follow(self, loader: Any) -> None:
        """Take the coming batches to be those of `loader`, which may be `CombinedLoaders`."""
        self._combined = loader if isinstance(loader, CombinedLoaders) else None
        loaders = [inner_loader(loader)] if self._combined is None else self._combined.loaders
        self._readers += [BatchReader() for _ in loaders[len(self._readers) :]]
        for reader, each in zip(self._readers, loaders, strict=False):
            with self._guard.outside("Asking the loader about its batches"):
                reader.follow(each, self._samplers)
            reader.expect(self._layout)

    def read_with(self, reader: BatchReader, *others: BatchReader) -> None:
        """Count the coming batches with `reader`, which follows their loader, or will.

        `others` have read batches that were trained on too, so their doubts still hold.
        """
        self._readers = [reader, *others]

    def dispute(self, doubt: str) -> None:
        """Mark all counts as unsure, unless the user's options give them."""
        if self._sample_source != count_sources.OPTION:
            self._guard.note(f"{doubt}. If the count is wrong, set samples_per_batch.")
        self._is_disputed = True

    def of(self, batch: Any, known: BatchCounts | None = None) -> BatchCounts:
        """Count one batch.

        `batch` is None where it cannot be seen. `known` has what the trainer says of it.
        """
        if known is None and not self._has_rules and self._combined is None and batch is not None:
            return self._readers[0].read(batch)
        samples_rule, tokens_rule, flops_rule = self._rules
        samples, tokens, flops, positions, _, _ = astuple(known or _UNKNOWN)
        if samples_rule is not None:
            samples = self._apply("samples", samples_rule, batch)
        elif samples is not None:
            self._sample_source = count_sources.TRAINER
        if tokens_rule is not None:
            tokens, positions = self._apply("tokens", tokens_rule, batch), None
        elif tokens is not None:
            self._token_source = count_sources.TRAINER
        reads_samples = samples is None and samples_rule is None
        reads_tokens = tokens is None and tokens_rule is None
        rows, size = samples, samples if type(samples) in (int, float) else None
        if batch is not None and (reads_samples or reads_tokens):
            read = self._read(batch)
            size = read.size or size
            if reads_samples:
                samples, rows = read.samples, read.rows
            if reads_tokens:
                tokens, positions = read.tokens, read.positions
        if flops_rule == "auto":
            flops = self._shape(batch, rows)
        elif flops_rule is not None:
            flops = self._apply("flops", flops_rule, batch)
        return BatchCounts(samples, tokens, flops, positions, size, rows)

    def sources(self) -> dict[str, str | None]:
        """Where the counts so far came from, as settings for the journal. A doubt also leaves a note."""
        if self._sample_source is None and (
            doubt := next(filter(None, (r.doubt for r in self._readers)), "")
        ):
            self._guard.note(f"{doubt}. If that is wrong, set samples_per_batch.")
        found = {
            "samples_source": self._sample_source or _least_sure(r.sample_source for r in self._readers),
            "tokens_source": self._token_source or _least_sure(r.token_source for r in self._readers),
        }
        for name, source in found.items():
            if self._is_disputed and source not in (None, count_sources.OPTION):
                found[name] = count_sources.DISPUTED
        return found

    def total(self, measured: Sequence[BatchCounts | None]) -> BatchCounts:
        """Add up the counts of batches that have just been trained on together.

        None is one that could not be measured.
        """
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
        """Stop counting FLOPs, as the batch's work is over. `total` takes the count."""
        if (count := self._flop_count) is not None:
            self._flop_count, self._counted = None, count
            count.leave()

    def learn_flops(self, flops: float | None, *measured: BatchCounts | None) -> None:
        """Take the count of these batches together, from which later batches' follow."""
        self.wants_flop_count = False
        if self._flops is not None:
            self._flops.learn(flops, [each.flops for each in measured if each and each.flops is not None])

    def cannot_count_flops(self, why: str) -> None:
        if self._flops is not None:
            self.wants_flop_count, self._flops = False, None
            self._guard.note(f'flops_per_batch="auto" {why}')

    def _read(self, batch: Any) -> BatchCounts:
        parts = [batch] if self._combined is None else self._combined.split(batch)
        if parts is None:
            self._guard.note("A batch is not nested as its loaders are, so it is not counted.")
            return _UNKNOWN
        pairs = zip(self._readers, parts, strict=False)
        return _added([reader.read(part) for reader, part in pairs if part is not None])

    def _shape(self, batch: Any, samples: Any) -> BatchShape | None:
        if self._flops is None:
            return None
        shape = batch_shape(shapes_of(batch), samples)
        if batch is not None and not shape.of_a_sample:
            self._guard.note("The batches hold no arrays, so the first one's FLOPs a sample stand for all.")
        self.wants_flop_count |= self._flops.may_count and self._flops.of(shape) is None
        return shape

    def _total_with_flops(self, measured: list[BatchCounts]) -> BatchCounts:
        total = _added([replace(each, flops=None) for each in measured])
        flops, model = None, self._flops
        if self._counted is not None:
            flops, self._counted = self._counted.stop(), None
            self.learn_flops(flops, *measured)
        elif model is not None:
            flops = _total([each.flops and model.of(each.flops) for each in measured])
        return replace(total, flops=flops)

    def _apply(self, name: str, rule: Any, batch: Any) -> Any:
        if not callable(rule):
            return rule
        if batch is not None:
            with self._guard.outside(f"{name}_per_batch"):
                return detached(rule(batch))
        return None


def _least_sure(sources: Iterable[str | None]) -> str | None:
    return max(filter(None, sources), key=count_sources.UNSURE.__contains__, default=None)


def _added(batches: Sequence[BatchCounts]) -> BatchCounts:
    if not batches:
        return _EMPTY
    return BatchCounts(*(_total(column) for column in zip(*map(astuple, batches), strict=True)))


def _total(amounts: Sequence[Any]) -> Any:
    kinds = set(map(type, amounts))
    if type(None) in kinds:
        return None
    if len(amounts) == 1:
        return amounts[0]
    return sum(amounts) if kinds <= {int, float} else functools.partial(_read_total, amounts)


def _read_total(amounts: Sequence[Any]) -> float | None:
    """Read and add up amounts that were not plain numbers. It runs off the training thread."""
    values = [amount() if callable(amount) else amount for amount in amounts]
    numbers = [number for number in to_floats(values) if number is not None]
    return sum(numbers) if len(numbers) == len(amounts) else None
