"""Asks a loader what it put into each batch, without changing it or the order of its data."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from ..._core.guard import Guard, guarded
from ..._core.kinds import is_a
from ..._core.patches import Patches

_MAX_SAMPLERS, _MAX_WAITING_BATCHES = 64, 4096
_PAD_NAMES = ("pad_token_id", "pad_id", "pad_idx", "pad_index", "padding_idx")
_UNSEEN = (
    "This version of torch differs, so a loader's batch sampler is not asked for the size of each batch."
)


class Drawn(Struct, frozen=True, gc=False):
    """How many samples a loader gave its collate function for one batch."""

    size: int
    is_exact: bool  # otherwise it is the loader's `batch_size`, of which a batch may fall short


class PadToken(NamedTuple):
    """A pad id, and whether the same id also ends sequences."""

    id: int
    ends_sequences: bool  # it is also the end-of-sequence token, and so may be a real one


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
    """Notes the length of each list of indices that torch's loaders draw from their batch samplers.

    A loader with workers draws as soon as it is started, so the watch must be there before any is known.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._sizes: dict[int, deque[int]] = {}  # by the sampler's id, so that none is kept alive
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
        is_own = type(size) is int and not getattr(sampler, "split_batches", False)
        at_most, key = Drawn(size, False) if size and is_own else None, id(sampler)
        self._asked.append(key)

        def next_drawn() -> Drawn | None:
            sizes = self._sizes.get(key)
            return Drawn(sizes.popleft(), True) if sizes else at_most

        return next_drawn

    def _noting(self, next_index: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def next_index_noted(iterator: Any) -> Any:
            indices = next_index(iterator)
            self._note(iterator, indices)
            return indices

        return next_index_noted

    @guarded
    def _note(self, iterator: Any, indices: Any, /) -> None:
        if not isinstance(indices, (list, tuple, range)) and getattr(indices, "ndim", 0) != 1:
            return
        if type(indices) is list and indices and indices[0] is None:
            return  # an iterable dataset's, whatever it goes on to yield
        key = id(iterator._index_sampler)
        sizes = self._sizes.get(key)
        if sizes is None or not (iterator._num_yielded or getattr(iterator, "_send_idx", 0)):
            if sizes is None and len(self._sizes) >= _MAX_SAMPLERS:
                self._sizes = {key: left for key, left in self._sizes.copy().items() if key in self._asked}
            sizes = self._sizes[key] = deque(maxlen=_MAX_WAITING_BATCHES)  # a new pass
        sizes.append(len(indices))


def inner_loader(loader: Any) -> Any:
    """The loader inside a progress bar, or `loader` itself."""
    return loader.iterable if is_a(loader, "tqdm") else loader


def find_pad_token(owners: Iterable[Any]) -> PadToken | None:
    """The first pad id that is named by one of `owners`: collators, datasets, tokenizers or models."""
    for owner in owners:
        for holder in _holders(owner):
            pad = next((value for name in _PAD_NAMES if type(value := holder(name)) is int), None)
            if pad is not None:
                ends = holder("eos_token_id")
                return PadToken(pad, pad in (ends if isinstance(ends, list) else [ends]))
    return None


def _holders(owner: Any) -> Iterator[Callable[[str], Any]]:
    """Yield functions that look up a name on `owner` or in what it holds.

    Only a tokenizer's or a configuration's properties are run.
    """
    owner = getattr(owner, "__self__", owner)  # a collate function may be a method
    is_model = is_a(owner, "Module") and hasattr(owner, "modules")
    for each in owner.modules() if is_model else [owner]:
        held = {**vars(type(each)), **getattr(each, "__dict__", {})}
        if type(each).__name__ == "partial":
            held |= each.keywords
        known = [held.get(name) for name in ("tokenizer", "config")]
        for named in [each] if "Tokenizer" in type(each).__name__ else known:
            yield lambda name, named=named: getattr(named, name, None)  # type: ignore[misc]
        yield held.get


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
