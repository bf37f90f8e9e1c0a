"""Tells whether a torch model's weights have been swapped, as for a moving average during an evaluation."""

from __future__ import annotations

from typing import Any

_VALUES = 16


class WeightSample:
    """A few values of a model's first and last trainable parameters. Taking it waits for no device."""

    def __init__(self, model: Any) -> None:
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._parameters = trainable[:1] + trainable[-1:]
        self._values = [_first_values(parameter).clone() for parameter in self._parameters]

    def is_unchanged(self) -> bool:
        pairs = zip(map(_first_values, self._parameters), self._values, strict=True)
        return all(now.device == before.device and now.equal(before) for now, before in pairs)


def _first_values(parameter: Any) -> Any:
    """Read only this rank's shard, and no more than one row of it."""
    values = parameter.detach()
    values = values.to_local() if hasattr(values, "to_local") else values
    while values.dim() > 1 and len(values):
        values = values[0]
    return values.reshape(-1)[:_VALUES]
