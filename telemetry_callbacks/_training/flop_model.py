"""Estimates the FLOPs of a batch of any shape, from a few that were counted."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

_MAX_COUNTS = 12  # each makes a step slower
_CHECKS = 2  # further counts that the curve through three must meet
_TOLERANCE = 0.02
_REACH = 2.0  # how far beyond the counted lengths the curve is trusted


class BatchShape(NamedTuple):
    """A batch's number of samples, and the shapes of one sample's arrays."""

    samples: float
    of_a_sample: tuple[tuple[int, ...], ...]  # each array's shape without the samples

    @property
    def length(self) -> int:
        """The elements of a sample, which rise evenly with a sequence's length or an image's area."""
        return sum(map(math.prod, self.of_a_sample))


def batch_shape(shapes: tuple[tuple[int, ...], ...], samples: object) -> BatchShape:
    """The shape of a batch of `samples`. Where they are packed together, the batch counts as one."""
    if not isinstance(samples, int | float) or samples <= 0:
        return BatchShape(1, shapes)
    if (
        shapes
        and all(shape[0] == 1 for shape in shapes if len(shape) > 1)
        and samples not in next(zip(*shapes, strict=False))
    ):
        return BatchShape(1, shapes)
    return BatchShape(samples, tuple(shape[1:] if shape[0] == samples else shape for shape in shapes))


class FlopModel:
    """Learns how a batch's FLOPs follow from its shape.

    Cost goes with the samples. Products are linear in a sample's length, and attention is quadratic.
    """

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._per_sample: dict[tuple[tuple[int, ...], ...], float] = {}
        self._curve: list[tuple[int, float]] = []  # three points, once the others have confirmed them
        self._counts = 0
        self._is_hopeless = False

    @property
    def may_count(self) -> bool:
        return self._counts < _MAX_COUNTS and not self._is_hopeless

    def of(self, shape: BatchShape) -> float | None:
        if (known := self._per_sample.get(shape.of_a_sample)) is not None:
            return known * shape.samples
        curve, length = self._curve, shape.length
        if curve and curve[0][0] / _REACH <= length <= curve[2][0] * _REACH:
            return _on_parabola(curve, length) * shape.samples
        if self._counts >= _MAX_COUNTS:
            self._note(
                f"The batches vary in shape, and {_MAX_COUNTS} counts showed no rule for their FLOPs, so "
                "some windows have none. Give flops_per_batch a function of the batch."
            )
        return None

    def learn(self, flops: float | None, shapes: list[BatchShape]) -> None:
        """Take the counted FLOPs of these batches together, or None if the step cannot be counted."""
        self._counts += 1
        if flops is None:
            self._is_hopeless = True
        elif len({shape.of_a_sample for shape in shapes}) == 1:
            self._per_sample[shapes[0].of_a_sample] = flops / sum(shape.samples for shape in shapes)
            self._fit()

    def _fit(self) -> None:
        points = sorted((BatchShape(1, key).length, flops) for key, flops in self._per_sample.items())
        distinct = sorted(dict(points).items())
        self._curve = []
        if len(distinct) >= 3 + _CHECKS:
            curve = [distinct[0], distinct[len(distinct) // 2], distinct[-1]]
            if all(abs(_on_parabola(curve, x) - flops) <= _TOLERANCE * flops for x, flops in points):
                self._curve = curve


def _on_parabola(points: list[tuple[int, float]], x: int) -> float:
    return sum(y * math.prod((x - b) / (a - b) for b, _ in points if b != a) for a, y in points)
