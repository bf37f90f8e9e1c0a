"""Measures the norms of a torch model, for any framework that trains one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._core import metrics
from .._core.guard import Guard, guarded
from .._platform.probes.torch_norms import (
    gradient_norm,
    has_sparse_gradients,
    parameter_count,
    parameter_norm,
)


class TorchNorms:
    """Measures a window's gradient and parameter norms.

    They stay tensors, to be read later. `log_norms` is the option of that name.
    """

    count_parameters = staticmethod(parameter_count)

    def __init__(self, log_norms: bool | None, guard: Guard) -> None:
        self.wanted = log_norms is not False
        self._may_wait, self._guard = log_norms is True, guard
        self._values: dict[str, Any] = {}

    @property
    def has_gradients(self) -> bool:
        return metrics.GRAD_NORM in self._values

    @guarded
    def measure_gradients(self, optimizer: Any, scale: Any = None) -> None:
        """Measure the gradients' norm, just before the optimizer's step.

        `scale` is the loss scale, if they still carry it.
        """
        norm = self._values[metrics.GRAD_NORM] = gradient_norm(optimizer, scale, may_wait=self._may_wait)
        if norm is None and not self._may_wait and has_sparse_gradients(optimizer):
            self._guard.note("The norm of sparse gradients waits for the device: set log_norms=True for it.")

    @guarded
    def measure_parameters(self, parameters: Iterable[Any]) -> None:
        norm = self._values[metrics.PARAM_NORM] = parameter_norm(parameters, may_wait=self._may_wait)
        if norm is None and not self._may_wait:
            self._guard.note("Norms of sharded parameters need communication: set log_norms=True for them.")

    def take(self) -> dict[str, Any]:
        values, self._values = self._values, {}
        return values
