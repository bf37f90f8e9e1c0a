"""What a framework's adapter tells a `Session` as it opens one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from .._core.records import FIT, Ending
from .._platform.ranks.world import World


@dataclass(frozen=True)
class FitStart:
    """What an adapter knows in its first hook."""

    framework: str
    world: World | None = None  # where the framework knows better than the launcher's variables
    job_folder: str | None = None  # shared by all attempts of the run and no other, such as its backups'
    checkpoint_folder: str | None = None  # where the framework saves, which may be shared with other runs
    stage: str = FIT  # or "validate", "test" or "predict", in which each batch is a step
    handles_sigterm: bool = False  # the framework does, and ends the fit with an exception
    began_ns: int | None = None  # when the fit was called, if that was before the first hook
    tuned_ns: int = 0  # spent before that call on a search for its settings
    is_repeat: bool = False  # the callback has seen a fit before
    restored_ns: int = 0  # spent before that call on reading a checkpoint
    status_at_exit: Ending = "failed"  # if the process exits first, with no exception
    error_at_exit: Callable[[], BaseException | None] = lambda: None  # one that only the adapter has seen
    # From any thread: gives the error, if the fit has been left without a word to the adapter.
    find_abandonment: Callable[[], BaseException | None] = lambda: None
