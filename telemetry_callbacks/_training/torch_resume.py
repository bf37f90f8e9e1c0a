"""Works out the step at which a plain torch loop resumes, from its weights or else its optimizer."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from .._platform.probes.cuda import is_capturing
from .._session.naming import digest
from . import Instrumentation, Progress

_PARAMETERS, _VALUES = 16, 256  # read of each optimizer, and of each of those
# A rank's wait for rank zero's answer, which in a pipeline comes only after this rank's backward pass.
_PATIENCE_SECONDS, _PATIENCE_AFTER_A_LOAD_SECONDS = 1.0, 10.0


class ResumePoint:
    """Notes which weights each save holds, so that a later attempt can tell its step from its own."""

    def __init__(self, tools: Instrumentation, progress: Progress, optimizers: Iterable[Any]) -> None:
        self._saved, self._guard = tools.saved_weights, tools.guard
        self._progress, self._optimizers = progress, optimizers
        self._noted: tuple[str | None, int | None] = None, None  # the latest key, and its step

    def find(self, *, has_loaded: bool, may_skip_updates: bool) -> int | None:
        """Give the steps that were finished before this attempt, or None if nothing tells.

        Call it before the first step. `has_loaded` says whether the script may have loaded any weights.
        """
        optimizers, rank = list(self._optimizers), self._progress.rank
        has_loaded = has_loaded or any(each.state for each in optimizers)
        key = self._key() if rank == 0 else None
        found = step = None if key is None else self._saved.find(key)
        if step is None and len(optimizers) == 1 and not may_skip_updates:
            with self._guard.outside("Reading the optimizer's step"):
                step = _updates_of(optimizers[0])
        if step is None and not has_loaded:
            step = 0
        patience = _PATIENCE_AFTER_A_LOAD_SECONDS if has_loaded else _PATIENCE_SECONDS
        first = self._saved.agree(step or 0, rank, patience)
        self._noted = key, first
        if found is not None:
            self._saved.resumed_key = key
        elif key is not None:
            self._saved.note(key, first)  # for a restart that comes before the first save
        return step if rank == 0 else first

    def before_save(self) -> None:
        (last_key, last_step), step = self._noted, self._progress.step
        if self._progress.rank == 0 and step != last_step and (key := self._key()) is not None:
            self._saved.note(key, None if key == last_key else step)  # weights that stand still tell no step
            self._noted = key, step

    def _key(self) -> str | None:
        """Hash a sample of the weights. With no name for the run, only the same script can go on with it."""
        with self._guard.outside("Reading the weights"):
            samples = sorted(filter(None, (_sample(each) for each in self._optimizers)))
            script = "" if self._saved.is_named else os.path.basename("".join(sys.argv[:1]))
            return digest(samples, script) if samples else None
        return None


def _sample(optimizer: Any) -> list[str]:
    """Give hashes of a few values from all over the parameters that an optimizer trains on this rank."""
    parameters = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    hashes = []
    for parameter in _spread(parameters, _PARAMETERS):
        values = parameter.detach()
        values = values.to_local() if hasattr(values, "to_local") else values
        # A lazy device would run its whole graph for them.
        if values.device.type in ("meta", "xla", "lazy") or (values.is_cuda and is_capturing()):
            return []
        # A sharding engine may have freed a parameter's memory, and a subclass may run any code.
        if type(values) is sys.modules["torch"].Tensor and values.untyped_storage().nbytes():
            hashes.append(digest(_spread(values.reshape(-1), _VALUES).tolist()))
    return hashes


def _spread(items: Sequence[Any], count: int) -> Any:
    return items[:: len(items) // count + 1]


def _updates_of(optimizer: Any) -> int | None:
    """Give an optimizer's own count of its updates, which Adam and most others keep, but not SGD."""
    states = _spread(list(optimizer.state.values()), _PARAMETERS)
    counts = [int(state["step"]) for state in states if isinstance(state, dict) and "step" in state]
    return max(counts, default=None)
