"""Undoes a plain torch loop's division of its loss by the number of batches that it accumulates."""

from __future__ import annotations

from typing import Any

_NO_ACCUMULATION = frozenset({1})


class BatchLoss:
    """Keeps each batch's first loss, and the factor that makes it whole again.

    A last operation that divides it by the number of backward passes in a step is taken for that division.
    """

    def __init__(self) -> None:
        self._loss: Any = None
        self._divisor = 1
        self._passes = 0  # backward passes in this step so far
        self._last_passes = 0
        # The first step's passes, and those that two steps in a row have had. An epoch's odd step is neither.
        self._accumulations: set[int] = set()

    def see(self, loss: Any, *, is_whole: bool = False) -> None:
        """Keep the loss unless the batch has one already. Call it before any scaling or backward pass.

        It `is_whole` if a framework is yet to divide it.
        """
        if self._loss is None and getattr(loss, "ndim", None) == 0:
            self._loss = loss.detach()
            may_accumulate = self._passes or self._accumulations != _NO_ACCUMULATION
            self._divisor = _divisor_of(loss.grad_fn) if may_accumulate and not is_whole else 1

    def take(self, passes: int, *, ends_step: bool) -> tuple[Any, float]:
        """Give the loss of a batch that had so many backward `passes`, and its factor."""
        loss, self._loss = self._loss, None
        self._passes += passes
        if ends_step:
            if not self._accumulations or self._passes == self._last_passes:
                self._accumulations.add(max(1, self._passes))
            self._last_passes, self._passes = self._passes, 0
        if not self._accumulations and self._divisor > 1:
            return None, 1.0  # only the first step's end shows what the division was for
        return loss, float(self._divisor if self._divisor in self._accumulations else 1)


def _divisor_of(node: Any) -> int:
    """Give the whole number by which the last operation of a graph divides, or 1."""
    name = type(node).__name__
    if name not in ("DivBackward0", "MulBackward0") or node.next_functions[1][0] is not None:
        return 1
    if (
        getattr(node._raw_saved_other, "unpack_hook", None) is not None
    ):  # reading it could repeat a forward pass
        return 1
    other = node._saved_other
    if not getattr(other, "is_cpu", True) or not 0 < (number := float(other)) < 2**31:
        return 1
    divisor = number if name == "DivBackward0" else 1 / number
    return round(divisor) if 1 < divisor < 2**31 and abs(divisor - round(divisor)) < 1e-6 else 1
