"""The tools with which an adapter sees what its framework has no hook for."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._core import parts
from .._core.guard import guarded
from .._core.patches import Patches, Wrapper
from .._session.recording.events import PartTallies, SideTime, State
from .._session.recording.timeline import DATA, Frame
from .._session.session import Session
from .amounts import AmountCounter, BatchCounts
from .devices import Devices
from .held_time import HeldTime
from .hooks import Hooks
from .inputs import InputTimes
from .phases import UserPhase
from .tuning import Tuning
from .uploads import time_ray_uploads

_Result = TypeVar("_Result")


class Instrumentation:
    """Patches, timers and probes for one fit. `open_training` gives it beside the fit's `Training`."""

    def __init__(
        self,
        session: Session,
        enter: Callable[[State | UserPhase], Frame | None],
        leave: Callable[[Frame | None], None],
        amounts: AmountCounter,
        inputs: InputTimes,
        devices: Devices,
    ) -> None:
        self.options = session.options
        self.guard = self._guard = session.guard
        self.patches = Patches(session.guard)  # undone when the fit closes
        self.hooks = Hooks(session.timeline, self.patches, session.guard)  # times the other callbacks
        self.read_with = amounts.read_with  # for an adapter that takes turns between loaders
        self.dispute_counts = amounts.dispute  # where the adapter has reason to doubt them
        self.now_ns = session.timeline.now_ns
        self.saved_weights = session.saved_weights  # for checkpoints with no room for the run's name or step
        self._timeline, self._enter, self._leave = session.timeline, enter, leave
        self._amounts, self._inputs, self._devices = amounts, inputs, devices
        self.tuning = Tuning(session.timeline, session.guard)  # brackets a search for a setting
        if session.tuned_ns:
            self.tuning.report("a search before the fit", session.tuned_ns)
        amounts.watch_samplers(self.patches)
        time_ray_uploads(self.patches, self.timed)

    def on_training_thread(self) -> bool:
        return threading.get_ident() == self._timeline.thread

    def timed(self, activity: State | UserPhase, when: Callable[..., object] | None = None) -> Wrapper:
        """Make a wrapper for `patches.wrap` that books calls as `activity`, if `when` accepts them."""

        def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
            def timed_call(*args: Any, **kwargs: Any) -> Any:
                token = None
                with self._guard("Timing a call"):
                    token = self._enter(activity) if when is None or when(*args, **kwargs) else None
                try:
                    return original(*args, **kwargs)
                finally:
                    self._leave(token)

            return timed_call

        return wrapper

    def fetch(self, advance: Callable[[], _Result]) -> _Result:
        """Call `advance`, and book the call as a wait for the next batch."""
        token = self._enter(DATA)
        try:
            return advance()
        finally:
            self._leave(token)

    @guarded
    def count(self, batch: Any, known: BatchCounts | None = None, /) -> BatchCounts | None:
        """Count a batch for `BatchResult`, as soon as it is seen: the step may take it apart.

        Pass None for a batch that cannot be seen. What the trainer has `known` outranks what the batch
        shows, but not the user's options.
        """
        if self._inputs.awaits_first_batch:
            self._inputs.has_first_batch(batch)
        return self._amounts.of(batch, known)

    @property
    def wants_flop_count(self) -> bool:
        """Whether flops_per_batch="auto" has yet to learn the FLOPs of the batch that was last counted."""
        return self._amounts.wants_flop_count

    def learn_flops(self, flops: float | None, counts: BatchCounts | None) -> None:
        """Take a batch's FLOPs from an adapter whose step is not torch's."""
        self._amounts.learn_flops(flops, counts)

    def hold_time(self) -> HeldTime:
        """Keep what is booked from now on from the recorder, until it is known what it was."""
        return HeldTime(self._timeline)

    def add_rollout(self, lengths: Sequence[int], prompt_tokens: int = 0) -> None:
        """Count a rollout, by the tokens in each of its completions.

        Give `prompt_tokens` only if the completions are the job's samples. Rates then go by rollouts.
        """
        if lengths and not 0 <= min(lengths) <= max(lengths) < 2**31:
            self._guard.warn("completions", "A completion's length must be its number of tokens, from 0 up.")
        elif lengths:
            tallies = {
                parts.COMPLETIONS: len(lengths),
                parts.COMPLETION_TOKENS: sum(lengths),
                parts.LONGEST_TOKENS: max(lengths) * len(lengths),
                parts.PROMPT_TOKENS: prompt_tokens,
            }
            self._timeline.append(PartTallies(tallies))

    def add_side_time(self, member: str, since_ns: int) -> None:
        """Book a member of a part, such as `reward/judge`, that ran until now on another thread."""
        self._timeline.append(SideTime(member, self.now_ns() - since_ns))

    @guarded
    def follow_device(self, device: Any) -> None:
        """Take times from a `torch.device`'s clock, where `Job` names none or comes too late."""
        self._devices.follow(device)

    @guarded
    def follow_arrays(self, arrays: Any) -> None:
        """Take times from JAX arrays, in any nest, that are ready once the work queued so far is done."""
        self._devices.watch(arrays)
