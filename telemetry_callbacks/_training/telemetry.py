"""The options, and the calls that a user makes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, TypeVar

from .._core.categories import EVALUATION
from .._core.errors import InputError
from .._core.guard import Guard, guarded
from .._core.records import FIT
from .._journal import storage
from .._journal.storage import DEFAULT_LOG_DIR
from .._platform.timers import Timers, callback_timers
from .._report.build import load_report
from .._report.model import Report
from .._session.options import Options
from .._session.process import Process
from .._session.session import Session
from .._session.state import Restored, from_state
from ..sinks import Sink
from . import FitStart, Instrumentation, Training
from .loop import Loop
from .phases import UserPhase
from .preemption import Place
from .tracked import Tracked
from .training import training_for

_Batch = TypeVar("_Batch")
_Self = TypeVar("_Self", bound="Telemetry")
_NOTHING: AbstractContextManager[None] = nullcontext()


class Telemetry:
    """Accounts for every second of a training job. Use it around a hand-written loop, or with Fabric.

    Args:
        run_name: The job's identity across restarts. By default it comes from the resumed checkpoint,
            `TELEMETRY_RUN_NAME` or the scheduler's job, or is made up.
        log_dir: The run's folder is `log_dir/run_name`. A path or an fsspec URL.
        sinks: Names or `Sink` objects. By default TensorBoard if it is installed, and W&B and MLflow
            if you have a run.
        log_every_n_steps: Length of a window, in optimizer steps.
        upload_interval_seconds: Goodput and hardware reach the sinks at least this often.
        timer_barriers: Put a barrier at the start and stop of the built-in step timer.
        timer_log_level: Timers above this level, 0 to 2, are off.
        timer_log_option: How `timers.log` shows the ranks: "max", "minmax" or "all".
        barrier_timeout_seconds: After this, a barrier names who is missing and goes on.
        samples_per_batch: For one micro-batch: a number, or a function of the batch. By default inferred.
        tokens_per_batch: Likewise.
        flops_per_batch: Likewise, forward plus backward, or "auto" to count a real step.
        data_parallel_size: How many different batches the job runs at once. By default inferred.
        peak_flops_per_second: Per device, for MFU. By default from a table of known devices.
        cost_per_device_hour: Lets the report price the run and its badput.
        log_norms: Gradient and parameter norms once a window. By default, where they need no communication.
        ray_dataset: A Ray dataset shard, for its stage times and object-store spill.
        system_interval_seconds: How often hardware is sampled, or None for never.
        hang_timeout_seconds: No progress for this long is reported, or None for never.
        on_hang: Called with that report, on a thread of its own.
        max_downtime_seconds: A longer gap between attempts is a pause, not job time.
        close_timeout_seconds: The most that the end of a fit waits for ranks, sinks and files together.
        print_summary: Rank zero prints a summary when the fit ends.
        html_report: Rank zero writes `report.html` into the run's folder when the fit ends.
        enabled: False makes everything a no-op.
        total_steps: The planned optimizer steps, where the framework does not know them.
        labels: Text by name, such as a team, kept with the run.
        find_causes: Survey the step, and find the lines behind costs, in short bursts. False: never sample.
        trace_on_slowdown: Keep a few steps of `torch.profiler` or `jax.profiler` when a slowdown starts.
        save_on_preemption: A folder. On SIGTERM or `request_stop`, all ranks save there, and exit with 143.
        patch_torch: False patches no class of torch's unasked, so waits for other ranks are not timed.
    """

    # A callback's attempts start with its framework's fit.
    _starts_itself = True
    # A callback's own object for the fit in progress. It is dropped at the close, and left out of copies.
    _fit: Any = None
    _stage: Any = None  # likewise, for a validation, test or prediction outside a fit

    def __init__(
        self,
        *,
        run_name: str | None = None,
        log_dir: str | os.PathLike = DEFAULT_LOG_DIR,  # type: ignore[type-arg]  # LightningCLI rejects PathLike[str]
        sinks: Sequence[str | Sink] | None = None,
        log_every_n_steps: int = 50,
        upload_interval_seconds: float = 30,
        timer_barriers: bool = False,
        timer_log_level: int = 2,
        timer_log_option: Literal["max", "minmax", "all"] = "minmax",
        barrier_timeout_seconds: float = 60,
        samples_per_batch: float | Callable[[Any], Any] | None = None,
        tokens_per_batch: float | Callable[[Any], Any] | None = None,
        flops_per_batch: float | Literal["auto"] | Callable[[Any], Any] | None = None,
        data_parallel_size: int | None = None,
        peak_flops_per_second: float | None = None,
        cost_per_device_hour: float | None = None,
        log_norms: bool | None = None,
        ray_dataset: Any = None,
        system_interval_seconds: float | None = 10,
        hang_timeout_seconds: float | None = 300,
        on_hang: Callable[[str], Any] | None = None,
        max_downtime_seconds: float = 86400,
        close_timeout_seconds: float = 10,
        print_summary: bool = True,
        html_report: bool = True,
        enabled: bool = True,
        total_steps: int | None = None,
        labels: Mapping[str, str] | None = None,
        find_causes: bool = True,
        trace_on_slowdown: bool = False,
        save_on_preemption: str | os.PathLike | None = None,  # type: ignore[type-arg]
        patch_torch: bool = True,
    ) -> None:
        self._options = Options(
            **{name: value for name, value in locals().items() if name not in ("self", "__class__")}
        )
        super().__init__()
        self._timers = callback_timers(timer_log_level, timer_log_option, barrier_timeout_seconds, enabled)
        self._guard = Guard()
        self._session: Session | None = None
        self._training: Training | None = None
        self._tools: Instrumentation | None = None
        self._loop: Loop | None = None
        self._restored: Restored | None = None
        self._last_state: dict[str, Any] = {}
        self._last_run_dir: str | None = None
        self._ended = self._has_stopped = self._has_request = False

    @property
    def timers(self) -> Timers:
        """Named timers, which reach the sinks and the report reduced across ranks."""
        return self._timers

    @property
    def run_dir(self) -> str | None:
        """The folder of the present or latest run, for `load_report`. None until the run has a name.

        After a fit it stays that fit's, whatever validates, tests or predicts next.
        """
        known = self._session.shown_run_dir if self._session is not None else self._last_run_dir
        if known is None and self._options.run_name is not None:
            return storage.join(storage.absolute(self._options.log_dir), self._options.run_name)
        return known

    @property
    def should_stop(self) -> bool:
        """After a notice to any rank, true on all ranks from the same point on: save, and leave the loop.

        Read it after each step, and between the batches of a long evaluation. Once a loop has read it, or
        has `save_on_preemption`, SIGTERM no longer ends the process.
        """
        if self._loop is None or (training := self._training) is None:
            return self._has_stopped
        training.stop_if_preempted(Place.PAUSE)
        return training.progress.is_stopping

    def request_stop(self) -> None:
        """Give the notice of preemption that SIGTERM gives, from any thread on any rank. It returns at once.

        A callback then saves and exits, and in a hand-written loop `should_stop` turns true. With no fit in
        progress, the notice waits for the next one.
        """
        if not self._options.enabled:
            return
        if self._options.save_on_preemption is None and not self._starts_itself:
            self._guard.warn("request", "request_stop() does nothing, as save_on_preemption names no folder.")
            return
        self._has_request = True
        self._pass_request_on()

    def _pass_request_on(self) -> None:
        if (session := self._session) is not None:
            session.notices.hear()

    def __enter__(self: _Self) -> _Self:
        self._ended = False
        self._live_loop()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._ended = True
        if (training := self._training) is not None:
            training.close(error)

    def close(self) -> None:
        """End the attempt. Needed only without `with`. An exception that is in flight sets its status."""
        self._ended = True
        if (session := self._session) is not None:
            with self._guard("Closing"):
                session.close_by_hand()

    def step(self, step: int) -> AbstractContextManager[None]:
        """Bracket one training step. `step` is the number of optimizer steps finished before it."""
        loop = self._live_loop()
        return _NOTHING if loop is None else _Step(loop, step)

    def track(
        self, batches: Iterable[_Batch], *, save: Callable[[int], object] | None = None
    ) -> Tracked[_Batch]:
        """Wrap a loader, so that each fetch is timed and its samples are counted. It serves every epoch.

        A loop cannot read `should_stop` while it waits for a batch. If a notice of preemption finds it
        waiting long, `save` is called on all ranks with the steps finished, and the job exits with 143.
        """
        self._live_loop()
        return Tracked(batches, functools.partial(self._new_pass, save))

    def phase(self, name: str, productive: bool = False) -> AbstractContextManager[None]:
        """Book a block's time under `name`, suspending whatever it is nested in.

        `device_init`, `training_preparation`, `compilation`, `data_loading`, `checkpoint_save`,
        `checkpoint_restore` and `evaluation` are categories of their own. Any other is `custom/<name>`.

        A `productive` phase is work that training needs, such as a rollout. It counts as a part of the
        step that it lies in or precedes, stays in goodput, and has the timer `train/<name>`.
        """
        self._live_loop()
        training = self._training
        if training is None or training.progress.closed:
            return _NOTHING
        return _PhaseBlock(training, UserPhase(name, bool(productive)))

    @guarded
    def record_completions(self, lengths: Iterable[int]) -> None:
        """Give the tokens in each completion of a rollout, for generation's rate and its slowdowns."""
        self._live_loop()
        training, tools = self._training, self._tools
        if training is not None and tools is not None and not training.progress.evaluating:
            with self._guard.outside("record_completions"):
                # An array is read at once: item by item, one on a GPU would wait for it each time.
                numbers = lengths.tolist() if hasattr(lengths, "tolist") else lengths
                tools.add_rollout([int(length) for length in numbers])

    def record(self, values: Mapping[str, Any]) -> None:
        """Log scalars: numbers, or tensors, which are read later with no sync. A window has their mean."""
        if not isinstance(values, Mapping):
            self._guard.warn("record", f"record() takes a dict of scalars, not {type(values).__name__}.")
        elif (loop := self._live_loop()) is not None:
            loop.record(values)
        elif (training := self._training) is not None:
            training.record(values)

    def report(self) -> Report:
        """Read the report of the present or latest run, as `load_report(telemetry.run_dir)` does."""
        if (run_dir := self.run_dir) is None:
            raise InputError("There is no report yet, since nothing has run with this object.")
        return load_report(run_dir)

    def state_dict(self) -> dict[str, Any]:
        """The run's name and totals, for a checkpoint."""
        if (session := self._session) is not None and session.stage == FIT:
            with self._guard("state_dict"):
                return session.state()
        return dict(self._last_state)

    @guarded
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue the run that a checkpoint came from. Call it before the first step."""
        self._restored = from_state(state_dict)
        if self._loop is not None:
            self._loop.expect_resume(self._restored)
        if self._session is not None:
            self._session.restore(self._restored)
            self._restored = None

    def __getstate__(self) -> dict[str, Any]:
        """Give the state for a pickle or a copy: the options, and none of a running attempt."""
        running = dict.fromkeys(("_session", "_training", "_tools", "_loop", "_fit", "_stage"))
        return {**vars(self), **running, "_guard": Guard()}

    def _live_loop(self) -> Loop | None:
        if self._loop is None and self._starts_itself and not self._ended:
            with self._guard("Starting"):
                restored = self._restored
                if opened := open_training(self, FitStart("loop", status_at_exit="completed")):
                    self._loop = Loop(*opened)
                    self._loop.expect_resume(restored)
            self._ended = self._loop is None
        return self._loop

    def _new_pass(
        self, save: Callable[[int], object] | None, batches: Iterable[_Batch]
    ) -> Generator[_Batch, None, None]:
        loop = self._live_loop()
        return (batch for batch in batches) if loop is None else loop.track(batches, save)

    def _forget(self) -> None:
        """Drop the attempt that has closed, and keep its state for checkpoints and for the next fit."""
        if (session := self._session) is not None and not session.is_discarded:
            self._last_run_dir = session.shown_run_dir
            if session.stage == FIT:
                self._last_state = session.state()
        self._has_stopped = self._training is not None and self._training.progress.is_stopping
        self._has_request = self._has_request and not self._has_stopped
        self._session = self._training = self._tools = self._loop = self._fit = self._stage = None
        self._guard, self._ended = Guard(), True


def open_training(
    telemetry: Telemetry, start: FitStart, callbacks: Sequence[object] = ()
) -> tuple[Training, Instrumentation] | None:
    """Start recording a fit. An adapter calls this in its first hook, with all of the fit's `callbacks`.

    It gives None if `telemetry` is disabled, has failed to start, or comes after another of its kind.
    A stage inside a fit is a part of that fit, so it gets None too.
    """
    options = telemetry._options
    if not options.enabled:
        return None
    # Two on one fit would each hide the framework's methods from the other.
    first = next((c for c in callbacks if isinstance(c, Telemetry) and c._options.enabled), telemetry)
    if first is not telemetry:
        telemetry._guard.warn("second", "This fit already has a TelemetryCallback, so another does nothing.")
        return None
    with telemetry._guard("Starting"), ExitStack() as on_fault:
        restored = last_fit = None
        if start.stage == FIT:
            restored, telemetry._restored = telemetry._restored, None
            last_fit = from_state(telemetry._last_state) if telemetry._last_state else None
        elif Process.is_recording_this_thread():
            return None
        is_repeat = telemetry._last_run_dir is not None
        session = Session(options, telemetry.timers, replace(start, is_repeat=is_repeat), restored)
        on_fault.callback(session.discard)  # with no steps to see, it would report a hang
        # A hand-written loop joins an earlier run only through `load_state_dict` or its name.
        training, tools = training_for(session, None if telemetry._starts_itself else last_fit)
        telemetry._training, telemetry._session, telemetry._guard = training, session, session.guard
        telemetry._tools = tools
        session.after_close.append(telemetry._forget)
        if telemetry._has_request:
            session.notices.hear()
        on_fault.pop_all()
        return training, tools
    return None


class _Step:
    __slots__ = ("_loop", "_number", "_started")

    def __init__(self, loop: Loop, number: int) -> None:
        self._loop, self._number = loop, number

    def __enter__(self) -> None:
        self._started = self._loop.start_step(self._number)

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        if self._started:
            self._loop.end_step(kind is None)


class _PhaseBlock:
    def __init__(self, training: Training, phase: UserPhase) -> None:
        self._training, self._phase = training, phase

    def __enter__(self) -> None:
        self._frame = self._training.enter(self._phase)

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._training.leave(self._frame)
        if self._frame is not None and self._phase == UserPhase(EVALUATION):
            self._training.record({}, averaged=False)
