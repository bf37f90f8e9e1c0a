"""One attempt: starts its parts in order, and closes them once, however it ends."""

from __future__ import annotations

import atexit
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .._core import clock as _clock
from .._core.categories import CHECKPOINT_RESTORE
from .._core.guard import Guard
from .._core.records import FIT, Begin, Ending, Exit, ExitKind, Note, Setting
from .._core.streams import print_harmlessly
from .._journal import storage
from .._platform.probes.identity import DeviceIdentity
from .._platform.ranks.mailbox import Mailbox
from .._platform.ranks.stores import store_available
from .._platform.ranks.world import World, detect_world
from .._platform.timers import Timers, TimerTap
from ..sinks import Record, WandbSink
from ..sinks._dispatcher import Dispatcher
from ..sinks._registry import FrameworkLoggers, make_sinks
from . import containers, exits, naming
from .attempt_identity import AttemptIdentity
from .causes.collector import collect_what_is_nearly_due
from .exit_watch import ExitWatch, at_end_of_child
from .fit_start import FitStart
from .journal import Journal
from .leader import Leader
from .messages import Close, Launch, Message, Wake
from .notices import Notices
from .options import Options
from .peers import Alone, Follower, Hello, Peers
from .process import Process, UnseenError, start_up_seconds, status_after
from .recording import timeline as tl
from .recording.events import Entry, Switch
from .recording.recorder import BUILTIN_TIMERS
from .sampling import Sampler
from .saved_weights import SavedWeights
from .sigterm import SigtermWatch
from .stages import StageLink
from .state import Restored, to_state
from .worker import Worker

_SIGTERM_SECONDS = 3.0
_DISCARD_SECONDS = 2.0


class Session:
    """One attempt on one rank: it starts the journal, the worker and the samplers, and closes them once.

    It is made on the training thread, in the first hook. `begin` follows just before the first step.
    """

    def __init__(
        self, options: Options, timers: Timers, fit_start: FitStart, restored: Restored | None
    ) -> None:
        Process.close_abandoned_fits()
        clock = _clock.current
        now_ns, now = clock.now_ns(), clock.wall()
        self._called_ns = fit_start.began_ns or now_ns
        before_call_ns = fit_start.tuned_ns + fit_start.restored_ns
        age = max(start_up_seconds(fit_start.stage), (now_ns - self._called_ns + before_call_ns) / 1e9)
        self.stage, self._link = fit_start.stage, StageLink(fit_start.stage, options)
        options = self._link.options
        saves = fit_start.checkpoint_folder, fit_start.job_folder, os.fspath(options.save_on_preemption or "")
        if (lasting := containers.lasting_log_dir(os.fspath(options.log_dir), saves)) is not None:
            options = replace(options, log_dir=lasting)
        self.options, self.framework = options, fit_start.framework
        self.closed = self.begun = self.is_discarded = False
        self.world = fit_start.world or detect_world()
        self.dispatcher: Dispatcher | None = None
        self.before_close: list[Callable[[Ending | None], object]] = []  # None for a discarded attempt
        self.after_close: list[Callable[[], object]] = []
        self.end_window_early: Callable[[], object] = lambda: None
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        post = self._inbox.put
        self.guard = Guard(lambda text: post(Note(text)))
        self.wake = functools.partial(post, Wake())
        self.timeline = tl.Timeline(clock.now_ns)
        self.tuned_ns = fit_start.tuned_ns  # of preparation, which would otherwise be `startup`
        if fit_start.restored_ns:
            self.timeline.append(Switch(CHECKPOINT_RESTORE, now_ns - before_call_ns))
        self.timeline.append(Switch(self.timeline.base[0], now_ns - self.tuned_ns))
        self.timers = TimerTap(timers, self.guard)
        self._fit_start, self._restored = fit_start, restored
        self._origin_ns = now_ns - round(age * 1e9)
        self._identity = AttemptIdentity(options, fit_start, self._link, now, now - age, self.guard)
        self._earlier_error = id(sys.exc_info()[1])  # one that was being handled as the attempt started
        self._exit_watch: ExitWatch | None = None
        self._closers: dict[str, list[int]] = {}  # `setdefault` picks the first: a lock could block a signal
        self._is_over = threading.Event()
        self._journal = Journal(
            storage.absolute(options.log_dir), self.guard, self.wake, self._link.take_in_stages
        )
        is_named = bool(options.run_name or os.environ.get(naming.NAME_VARIABLE))
        self.saved_weights = SavedWeights(
            self._journal, storage.absolute(options.log_dir), is_named, lambda: self._mailbox, self.guard
        )
        self._worker = Worker(
            options,
            self.timeline,
            self._origin_ns,
            self._journal,
            self._inbox,
            self.world.rank,
            self._check_abandonment,
            self.guard,
        )
        self.traces = self._worker.traces
        self.free_read_values = self._worker.free_read_values
        self.bursts = self._worker.bursts
        self._sampler = Sampler(options, self.world, post, self.guard)
        self._sigterm = SigtermWatch(self._before_sigterm)
        self.notices = Notices(self._sigterm, self.guard)
        # The worker starts last, so that a fault above leaves no thread behind to report a hang.
        self._worker.start()
        Process.live.add(self)
        atexit.register(self._at_exit)
        with self.guard("Starting"):
            self._open_provisionally()
            for name, (level, _) in BUILTIN_TIMERS.items():
                if options.timer_barriers or not name.endswith("barrier_wait"):
                    self.timers.add_builtin(name, level, functools.partial(self._timer_seconds, name))
            while Process.left_watches:
                Process.left_watches.pop().remove()
            if fit_start.status_at_exit == "completed":
                self._exit_watch = ExitWatch(self.guard)
                self.after_close += [self._exit_watch.remove, at_end_of_child(self.close, priority=99)]
            if not fit_start.handles_sigterm:
                self._sigterm.install()

    @property
    def run_dir(self) -> str | None:
        place = self._journal.place
        return None if place is None else place.run_dir

    @property
    def shown_run_dir(self) -> str | None:
        """The folder that the user's `run_dir` gives: for a stage after a fit, that fit's."""
        return self.run_dir if self._link.fit is None else self._link.fit.run_dir

    @property
    def is_restored(self) -> bool:
        return self._restored is not None

    def find_world(self) -> World:
        """Find this process's rank again, and give it.

        A process group may come up at any time before the first step.
        """
        if not self.begun:
            self.world = self._fit_start.world or detect_world()
        return self.world

    def restore(self, restored: Restored) -> None:
        """Take the state of the checkpoint that training is about to resume from."""
        if not self.begun:
            self._restored = restored
            self._open_provisionally()

    def begin(
        self,
        step: int,
        settings: Mapping[str, Setting],
        device: DeviceIdentity,
        framework_loggers: FrameworkLoggers,
    ) -> None:
        """Meet the other ranks and start the sinks and samplers, just before the first step.

        `settings` describes the job; `docs/journal.md` lists the keys.
        """
        self.find_world()
        self.begun = True
        self._identity.resume_step_is_unknown = bool(settings.get("resume_step_is_unknown"))
        self._worker.surveys.describe_job(settings)
        peers = self._meet_peers(self._identity.hello(device.uuid))
        if self.world.rank == 0:
            with self.guard.outside("Looking at the container"):
                identity = self._identity.of_run(self.world, self._restored, resuming=bool(step))
                is_named = bool(identity.name or identity.family or step) or self.stage != FIT
                containers.warn_of_gaps(
                    os.fspath(self.options.log_dir), is_named, self.world.size, self.guard
                )
            with self.guard("Preparing the sinks"):
                if sinks := make_sinks(
                    self.options.sinks, framework_loggers, self.guard, self._catch_up_wandb
                ):
                    self.dispatcher = Dispatcher(sinks, self.guard, on_exit=self._at_exit)
        collect_what_is_nearly_due()
        self._launch(step, peers)
        exchange = {} if isinstance(peers, Alone) else {"exchange": True}
        self.timeline.append(Entry(Begin(step, {**settings, **exchange})))
        self.wake()
        self._sampler.start(self.world, self._identity.host, self._where, self._fit_start.is_repeat)

    def state(self) -> dict[str, Any]:
        """Give the run's state for a checkpoint.

        It waits a moment at most for the worker to bring the totals up to date.
        """
        is_current = self.closed or not self.begun or self.world.rank
        snapshot = self._worker.snapshot if is_current else self._worker.refreshed(with_totals=True)
        place, identity = (
            self._journal.place,
            self._identity.of_run(self.world, self._restored, resuming=False),
        )
        name = place.name if place else identity.likely_name
        return to_state(name, snapshot.carried)

    def close(self, error: BaseException | None) -> None:
        """End the attempt, with the status that `error` implies.

        Any thread may call it, at any time. It returns once the attempt has ended.
        """
        status = status_after(error)
        if isinstance(error, UnseenError):
            self.guard.note("The fit ended early, by an exception or Ctrl-C that could not be seen.")
        kind = exits.kind_of(error) if error is not None and status == "failed" else None
        has_stopped = self.notices.has_stopped
        is_save_error = has_stopped and status == "failed" and not isinstance(error, SystemExit)
        is_signalled = self._sigterm.seen or (has_stopped and not is_save_error)
        if "preempted" in (status, kind) or (is_signalled and status != "interrupted"):
            status, kind = "preempted", "preempted"
        name = type(error).__name__ if status == "failed" else ""
        has_lost_child = kind == "exception" and error is not None and exits.may_be_killed_child(error)
        if has_lost_child and self._identity.has_seen_oom_kill():
            # Without the error's name, which would read as a device's lack of memory.
            self._close_as(status, name, self._exit("out_of_memory"))
        else:
            self._close_as(status, name, kind and self._exit(kind, name))

    def close_by_hand(self) -> None:
        """End the attempt for a `close()`, which may stand in `finally`, `except` or an exit handler."""
        main, error = threading.main_thread(), sys.exc_info()[1]
        if threading.current_thread() is main and not main.is_alive():
            self._at_exit()
        else:
            is_failure = id(error) != self._earlier_error and not exits.is_orderly_stop(error)
            self.close(error if is_failure else None)

    def close_if_abandoned(self) -> None:
        if (error := self._fit_start.find_abandonment()) is not None:
            self.close(error)

    def discard(self) -> None:
        """End the attempt and delete its traces, for what turned out to be no fit, such as a search."""
        Process.fits -= self.stage == FIT and not self.closed
        self._close(Close("completed", "", _DISCARD_SECONDS, discard=True))

    def runs_on_this_thread(self) -> bool:
        return not self.closed and self.timeline.thread == threading.get_ident()

    def forget_in_child(self) -> None:
        self.closed = True
        self.timeline.mute()
        self._sigterm.remove()

    def _close_as(self, status: Ending, error: str = "", exit: Exit | None = None) -> None:
        seconds, page = self.options.close_timeout_seconds, self.options.html_report
        self._close(Close(status, error, seconds, page, exit=exit))

    def _exit(self, kind: ExitKind, error: str = "") -> Exit:
        time = self.notices.heard_at if kind == "preempted" else 0.0
        return Exit(self.world.rank, self._identity.host, kind, error, time or _clock.current.wall())

    def _close(self, closing: Close) -> None:
        if os.getpid() != self._identity.pid:
            return
        claim = [threading.get_ident()]
        if (first := self._closers.setdefault("first", claim)) is not claim:
            if first == claim:
                self._worker.close(closing)  # from a signal handler that has interrupted the first call
            else:
                self._is_over.wait(closing.left())
            return
        self.closed, self.is_discarded = True, closing.discard
        try:
            self._stop_recording(closing)
            self._worker.close(closing)
            self._release()
            self._tell_link(closing)
        finally:
            self._is_over.set()
        if self._worker.summary:
            with self.guard.outside("Printing the summary"):
                print_harmlessly(self._worker.summary, self.options.summary_stream)

    def _stop_recording(self, closing: Close) -> None:
        for action in self.before_close:
            with self.guard("Closing"):
                action(None if closing.discard else closing.status)
        with self.guard("Closing"):
            if not self.begun and not closing.discard:
                self._launch(None, Alone())
            self.timeline.enter(tl.OTHER)
        self.timeline.mute()
        self.notices.close(closing.left(0.05), has_failed=closing.status != "completed")
        self._sampler.close(closing.left(closing.device_share))

    def _release(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            Process.left_watches.append(self._sigterm)
        for release in (self.timers.close, self._sigterm.remove, *self.after_close):
            with self.guard("Closing"):
                release()
        atexit.unregister(self._at_exit)
        Process.live.discard(self)

    def _tell_link(self, closing: Close) -> None:
        if not closing.discard:
            with self.guard("Closing"):
                seconds = (self.timeline.now_ns() - self._called_ns) / 1e9
                start = self._identity.start_record(self.world)
                self._link.end(self._journal.place, start, seconds, self._worker.snapshot.stage)

    def _check_abandonment(self) -> None:
        """Keep the notices' deadlines, and close the attempt if its fit was abandoned.

        The closing gets a new thread, since this runs on the worker's, which cannot wait for itself.
        """
        self.notices.tick()
        if not self.closed and (error := self._fit_start.find_abandonment()) is not None:
            threading.Thread(target=self.close, args=(error,), name="telemetry-close", daemon=True).start()

    def _before_sigterm(self) -> None:
        seconds = min(_SIGTERM_SECONDS, self.options.close_timeout_seconds)
        self._close(Close("preempted", "", seconds, exit=self._exit("preempted")))

    def _at_exit(self) -> None:
        self.close_if_abandoned()
        error = self._fit_start.error_at_exit() or getattr(sys, "last_value", None)
        if error is not None or self._sigterm.seen or self.notices.has_stopped:
            self.close(error)
            return
        if self._exit_watch is None or self.closed:
            self._close_as(self._fit_start.status_at_exit)
        elif (ending := self._exit_watch.ending()) is not None:
            self.close(ending)
        else:
            seconds, page = self.options.close_timeout_seconds, self.options.html_report
            self._close(Close("completed", "SystemExit", seconds, page, awaits_exit_code=True))

    def _catch_up_wandb(self) -> Record | None:
        """Deliver what is due to a W&B run that the user is finishing, and give the summary so far."""
        if self.closed or self.dispatcher is None:
            return None
        self.end_window_early()
        seconds = self.options.close_timeout_seconds / 2
        summary = self._worker.summary_so_far(seconds)
        self.dispatcher.flush(seconds, WandbSink)
        return summary

    @functools.cached_property
    def _mailbox(self) -> Mailbox | None:
        """The way to the other ranks, if there are any and they have a store. Its first use opens it."""
        if self.find_world().size == 1 or not store_available():
            return None
        Process.shared_fits += self.stage == FIT
        Process.shared_stages += self.stage != FIT
        channel = f"fit{Process.shared_fits}" if self.stage == FIT else f"stage{Process.shared_stages}"
        mailbox = Mailbox(self.world, channel, self.guard)
        mailbox.on_announcement = self.wake
        return mailbox

    def _meet_peers(self, hello: Hello) -> Peers:
        world = self.world
        if world.size == 1:
            return Alone()
        if (mailbox := self._mailbox) is None:
            self._identity.name_by_launch()
            self.guard.note(
                "The ranks have no store to meet in, so live figures are rank zero's. A report reduces the "
                "other ranks' journals where it can read them."
            )
            return Alone()
        if world.rank:
            return Follower(mailbox, world, hello)
        leader = Leader(mailbox, world, hello, self.options.hang_timeout_seconds, self.guard)
        if (count := self.saved_weights.agreed_count) is not None:
            leader.announce(restored_count=count)
        return leader

    def _launch(self, step: int | None, peers: Peers) -> None:
        restored = self._restored
        if step == 0 and restored is not None and restored.carried is not None and restored.carried.step > 0:
            restored = self._restored = None  # its weights were loaded, but training starts anew
        identity = self._identity.of_run(self.world, self._restored, resuming=bool(step))
        is_ours = restored is not None and restored.run_name == identity.name and self.world.rank == 0
        carried = restored.carried if restored and is_ours else None
        if step and self.world.rank == 0:
            identity = replace(identity, weights_key=self.saved_weights.resumed_key)
        before_call = (self._called_ns - self._origin_ns) // 1000
        start = self._identity.start_record(self.world)
        self._inbox.put(Launch(identity, start, step, carried, peers, self.dispatcher, before_call))

    def _open_provisionally(self) -> None:
        """Open rank zero's journal before the run's name is sure, so that an early kill leaves a trace."""
        if self.world.rank == 0:
            run = self._identity.of_run(self.world, self._restored, resuming=False)
            self._journal.open(run, self._identity.start_record(self.world))

    def _where(self) -> tuple[int, int]:
        """The present `at` and step, for any thread."""
        return (self.timeline.now_ns() - self._origin_ns) // 1000, self.timeline.step

    def _timer_seconds(self, name: str) -> float:
        snapshot = self._worker.snapshot if self.closed else self._worker.refreshed()
        return snapshot.timer_seconds.get(name, 0.0)
