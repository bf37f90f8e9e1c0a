"""A model's FLOPs for one micro-batch: its matrix products, convolutions and attention, forward and back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._core.guard import Guard

if TYPE_CHECKING:
    from .flop_mode import CountingMode

_ADVICE = "Give flops_per_batch a number or a function to get TFLOP/s and MFU."


class TorchFlopCount:
    """Counts the FLOPs of what torch runs between `start` and `stop`. Call both on the training thread."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._mode: CountingMode | None = None
        self._left: CountingMode | None = None
        self._flops: float | None = None

    def start(self) -> None:
        if self._mode is not None:
            return
        self._flops = None
        with self._guard("Starting the FLOP count"):
            from .flop_mode import CountingMode, would_stop_compiling

            if would_stop_compiling():
                _give_up(self._guard, "on a torch this old, counting would switch torch.compile off")
            else:
                self._mode = CountingMode(self._guard).__enter__()

    def leave(self) -> None:
        """Stop watching, with no verdict yet: the batch may turn out not to count."""
        mode, self._mode = self._mode, None
        if mode is not None:
            with self._guard("Ending the FLOP count"):
                mode.leave()
                self._left = mode

    def stop(self) -> float | None:
        """Stop counting, and give the FLOPs, or None with a note. Further calls give the same answer."""
        self.leave()
        mode, self._left = self._left, None
        if mode is not None:
            with self._guard("Ending the FLOP count"):
                self._flops = self._verdict(mode)
        return self._flops

    def _verdict(self, mode: CountingMode) -> float | None:
        if obstacles := mode.obstacles():
            _give_up(self._guard, f"the step uses {', '.join(obstacles[:5])}")
        elif not mode.flops:
            _give_up(self._guard, "the step ran no matrix product, convolution or attention")
        elif not mode.saw_backward:
            _give_up(self._guard, "the counted step had no backward pass")
        else:
            if mode.passed_over:
                names = ", ".join(sorted(mode.passed_over)[:5])
                self._guard.note(f"The FLOP count leaves out custom operators that have no formula: {names}.")
            return mode.flops
        return None


def xla_flops(jitted_function: Any, *args: Any, guard: Guard) -> float | None:
    """FLOPs of one call over all its devices. The function is traced, never run, so nothing is donated."""
    with guard.outside("Counting the step's FLOPs"):
        import jax

        from .flop_jaxpr import ProgramCost, Uncountable

        jitted = jitted_function if hasattr(jitted_function, "trace") else jax.jit(jitted_function)
        try:
            if flops := ProgramCost().flops(jitted.trace(*args).jaxpr):
                return flops
            _give_up(guard, "the step has no matrix product or convolution")
        except Uncountable as obstacle:
            _give_up(guard, f"the step uses {obstacle}")
    return None


def _give_up(guard: Guard, reason: str) -> None:
    guard.note(f"FLOPs were not counted: {reason}. {_ADVICE}")
