"""A run's labels, kept small so that a listing of many runs with many labels fits in memory."""

from __future__ import annotations

import functools
from collections.abc import ItemsView, Iterator, Mapping

from msgspec import msgpack

_decode_texts = msgpack.Decoder(list[str]).decode


class PackedLabels(Mapping[str, str]):
    """A mapping of labels that holds its texts in one string of bytes, and shares its names
    with other runs.
    """

    __slots__ = ("_places", "_texts")

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._places = _places_of(tuple(labels))
        self._texts = msgpack.encode(list(labels.values()))

    def __getitem__(self, name: str) -> str:
        place = self._places[name]
        return _decode_texts(self._texts)[place]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def items(self) -> ItemsView[str, str]:
        """Unpack the texts once, where `Mapping` would do so for each name."""
        return dict(zip(self._places, _decode_texts(self._texts), strict=True)).items()


def unpacked(labels: Mapping[str, str]) -> dict[str, str]:
    return dict(labels.items())


@functools.lru_cache(maxsize=256)
def _places_of(names: tuple[str, ...]) -> dict[str, int]:
    return {name: place for place, name in enumerate(names)}
