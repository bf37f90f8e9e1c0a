"""What a sink is given, and what it implements."""

from __future__ import annotations

import abc
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar


@dataclass(frozen=True, slots=True)
class Record:
    """One thing that happened. A sink ignores kinds that it does not know.

    ==========  ==================================================================================
    `kind`      `values`
    ==========  ==================================================================================
    metrics     A window's figures and the user's own, as floats by metric key
    epoch       An epoch's totals, likewise
    goodput     `goodput/goodput`, each `badput/<category>` and `system/dropped_records`, likewise
    system      One host's hardware, likewise. `labels` has "host" and "rank"
    event       "name" and "message", as text. `labels` has "ending" where it tells of the attempt's end
    summary     The last record: "report", the report as a dict, and "text", as the terminal shows it
    ==========  ==================================================================================
    """

    kind: str
    step: int  # optimizer steps finished
    time: float  # Unix seconds
    values: Mapping[str, Any]
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RunInfo:
    """The attempt that a sink's records belong to."""

    name: str
    folder: str  # a path or an fsspec URL
    attempt: int  # from 1
    start_step: int
    world_size: int
    run_id: str = ""  # the same in all attempts of one run, and new when a name is reused
    attempt_id: str = ""  # the same whenever this attempt is sent, live or by `sync`
    start_time: float = 0.0  # Unix seconds
    host: str = ""  # rank zero's
    device: str = ""  # the accelerator's name, where known
    # The name and Unix time of each alert that the run's earlier attempts raised, oldest first.
    earlier_alerts: tuple[tuple[str, float], ...] = field(default=(), repr=False)
    stage: str = "fit"  # or "validate", "test" or "predict", whose steps are batches


class Sink(abc.ABC):
    """A destination for records. All three calls come in order, from the sink's own thread on rank zero.

    A `write` that raises drops that batch, counted, unless the error is a `RetryableError`.
    """

    # These have long names so that no attribute of a user's subclass meets them.
    # Private kinds of record that a built-in sink asks for; see `_details.py`.
    _private_kinds_wanted: ClassVar[frozenset[str]] = frozenset()
    # Where set, no other kind is queued for the sink, so none counts as dropped or crowds these out.
    _only_kinds_wanted: ClassVar[frozenset[str] | None] = None
    # What the sink's thread would import. `make_sinks` does so before the first step: see there.
    _modules_to_preload: ClassVar[tuple[str, ...]] = ()
    # A sink that holds something back sets this to the `time.monotonic` at which it wants an empty batch.
    _empty_write_due: float | None = None
    # True for the one built-in sink that must be called on the training thread.
    _needs_training_thread: ClassVar[bool] = False
    # Set by a sink whose SDK now has an exit hook, so that the dispatcher can put its own ahead of it.
    _sdk_added_exit_hook = False

    def _preload_imports(self) -> None:
        for module in self._modules_to_preload:
            importlib.import_module(module)

    def _may_gather_figures(self) -> bool:
        """Whether figures may wait a few seconds for others, as the destination shows none at once anyway."""
        return False

    def _look_around(self) -> None:  # noqa: B027
        """Note what only the training thread can see. It calls this once a window."""

    def open(self, run: RunInfo) -> None:  # noqa: B027
        """Connect to the destination. Constructors only store settings, so that a sink can be pickled."""

    @abc.abstractmethod
    def write(self, records: Sequence[Record]) -> None:
        """Send a batch, oldest first."""

    def close(self) -> None:  # noqa: B027
        """Send what is still held, and release the connection."""


class RetryableError(Exception):
    """Raise from `Sink.write` to be given the same batch again, after a pause that grows."""


class PartlyDropped(Exception):
    """Raised by a built-in `write` that lost `count` of its records and delivered the rest.

    The message is shown once and goes into the report, so it must hold no credential.
    """

    def __init__(self, count: int, message: str) -> None:
        super().__init__(count, message)
        self.count, self.message = count, message

    def __str__(self) -> str:
        return self.message

    @property
    def kind(self) -> str:
        """The message without its digits, since messages that differ only in their numbers are one fault."""
        return "".join(c for c in self.message if not c.isdigit())


class SetupError(Exception):
    """Raised by a built-in sink that cannot work until the user acts. The sink is then left out.

    Its text is the one message that the user sees, so it holds the remedy and no credential.
    """
