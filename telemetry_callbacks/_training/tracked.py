"""The wrapper that `Telemetry.track` puts around a loader."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

_Batch = TypeVar("_Batch")


class Tracked(Iterable[_Batch]):
    """Stands in for a loader: each `for` is a new pass, and its length and attributes are the loader's."""

    def __init__(
        self, batches: Iterable[_Batch], new_pass: Callable[[Iterable[_Batch]], Generator[_Batch, None, None]]
    ) -> None:
        self._batches, self._new_pass = batches, new_pass

    def __iter__(self) -> Iterator[_Batch]:
        return self._new_pass(self._batches)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]  # a TypeError, as the loader's own

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)
