"""What `Telemetry.track` gives back."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

_Batch = TypeVar("_Batch")


class Tracked(Iterator[_Batch]):
    """Stands in for a loader: each `for` is a new pass, and its length and attributes are the loader's.

    It is also an iterator. A pass that `next` has begun is the one that a following `for` goes on with.
    """

    def __init__(
        self, batches: Iterable[_Batch], new_pass: Callable[[Iterable[_Batch]], Generator[_Batch, None, None]]
    ) -> None:
        self._batches, self._new_pass = batches, new_pass
        self._pass: Generator[_Batch, None, None] | None = None
        self._is_spent = False

    def __iter__(self) -> Iterator[_Batch]:
        if self._pass is not None and not self._is_spent:
            return self
        self._pass, self._is_spent = None, False
        return self._new_pass(self._batches)

    def __next__(self) -> _Batch:
        if self._pass is None:
            self._pass = self._new_pass(self._batches)
        try:
            return next(self._pass)
        except StopIteration:
            self._is_spent = True
            raise

    def close(self) -> None:
        if self._pass is not None:
            self._pass.close()

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]  # a TypeError, as the loader's own

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)
