"""Asks a loader what it put into each batch, without changing it or the order of its data."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any

from msgspec import Struct

from ..._core.guard import Guard, guarded
from ..._core.kinds import is_a
from ..._core.patches import Patches

_MAX_SAMPLERS, _MAX_WAITING_BATCHES = 64, 4096
_UNSEEN = (
    "This version of torch differs, so a loader's batch sampler is not asked for the size of each batch."
)


class Drawn(Struct, frozen=True, gc=False):
    """How many samples a loader gave its collate function for one batch."""

    size: int
    is_exact: bool  # otherwise it is the loader's `batch_size`, of which a batch may fall short


class _StreamIndices(list[None]):
    """Stands in for the indices of a stream's batch, and counts the samples that were fetched for them.

    Torch's fetcher asks for an index, then for a sample, until either runs out. So it asks for one index
    more than it gets samples.
    """

    asks: Iterator[int]

    def __iter__(self) -> Iterator[None]:
        return map(itemgetter(1), zip(self.asks, super().__iter__(), strict=False))


class CombinedLoaders:
    """Several loaders in lists, tuples and dicts, whose batches come together in the same nest."""

    def __init__(self, nest: Any) -> None:
        self._nest = nest
        self.loaders = list(_leaves(nest))

    def split(self, batch: Any) -> list[Any] | None:
        """Split a combined batch into one for each of `loaders`, or give None if it has another form."""
        parts = list(_split(self._nest, batch))
        return parts if len(parts) == len(self.loaders) else None


class SamplerWatch:
    """Notes how many samples torch's loaders draw for each batch, from a batch sampler or from a stream.

    A loader with workers draws as soon as it is started, so the watch must be there before any is known.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        # By the sampler's id, so that none is kept alive. For a stream, each is the `asks` of its indices.
        self._sizes: dict[int, deque[Any]] = {}
        self._asked: deque[int] = deque(maxlen=_MAX_SAMPLERS // 2)  # those of the latest training loaders

    def start(self, patches: Patches) -> None:
        if (module := sys.modules.get("torch.utils.data.dataloader")) is not None:
            patches.wrap(getattr(module, "_BaseDataLoaderIter", None), "_next_index", self._noting, _UNSEEN)

    def draws_of(self, loader: Any) -> Callable[[], Drawn | None]:
        """Give a function to call once for each of the loader's batches, in their order."""
        sampler = getattr(loader, "batch_sampler", None)
        if sampler is None and hasattr(getattr(loader, "sampler", None), "batch_size"):
            sampler = loader.sampler  # the dataset is given whole lists of indices
        size = getattr(sampler, "batch_size", None)
        # With `split_batches`, Accelerate's sampler has the size of all ranks' batches together.
        is_split = any(getattr(each, "split_batches", False) for each in (sampler, loader))
        # One rank draws the batches of all, and deals them out.
        is_dealt = is_a(loader, "DataLoaderDispatcher") and loader.state.num_processes > 1
        is_full = type(sampler).__name__ == "BatchSampler" and getattr(sampler, "drop_last", False)
        is_own = type(size) is int and not is_split
        unasked = Drawn(size, bool(is_full) and not is_dealt) if size and is_own else None
        key = 0 if is_dealt else id(sampler)
        self._asked.append(key)

        def next_drawn() -> Drawn | None:
            if not (sizes := self._sizes.get(key)):
                return unasked
            size = sizes.popleft()
            return Drawn(size if type(size) is int else next(size) - 1, True)

        return next_drawn

    def _noting(self, next_index: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def next_index_noted(iterator: Any) -> Any:
            indices = next_index(iterator)
            return self._note(iterator, indices) or indices

        return next_index_noted

    @guarded
    def _note(self, iterator: Any, indices: Any, /) -> _StreamIndices | None:
        """Note a batch's size. For a stream, give the indices that will count its samples."""
        kind = type(indices)
        if kind is not list and kind not in (tuple, range) and getattr(indices, "ndim", 0) != 1:
            return None
        is_stream = kind is list and indices and indices[0] is None
        if is_stream and hasattr(iterator, "_send_idx"):
            return None  # a worker does the fetching, and does not tell
        key = id(iterator._index_sampler)
        sizes = self._sizes.get(key)
        if sizes is None or not (iterator._num_yielded or getattr(iterator, "_send_idx", 0)):
            if sizes is None and len(self._sizes) >= _MAX_SAMPLERS:
                self._sizes = {key: left for key, left in self._sizes.copy().items() if key in self._asked}
            sizes = self._sizes[key] = deque(maxlen=_MAX_WAITING_BATCHES)  # a new pass
        if not is_stream:
            sizes.append(len(indices))
            return None
        counting = _StreamIndices(indices)
        counting.asks = itertools.count()
        sizes.append(counting.asks)
        return counting


def inner_loader(loader: Any) -> Any:
    """The loader inside a progress bar, or `loader` itself."""
    return loader.iterable if is_a(loader, "tqdm") else loader


def _leaves(nest: Any) -> Iterator[Any]:
    if type(nest) not in (list, tuple, dict):
        yield nest
        return
    for each in nest.values() if type(nest) is dict else nest:
        yield from _leaves(each)


def _split(nest: Any, batch: Any) -> Iterator[Any]:
    if type(nest) not in (list, tuple, dict):
        yield batch
    elif type(nest) is dict and isinstance(batch, Mapping) and batch.keys() == nest.keys():
        for name in nest:
            yield from _split(nest[name], batch[name])
    elif type(nest) is not dict and type(batch) in (list, tuple) and len(batch) == len(nest):
        for each, part in zip(nest, batch, strict=True):
            yield from _split(each, part)
