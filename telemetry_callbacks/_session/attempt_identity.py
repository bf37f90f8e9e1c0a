"""Who an attempt is: its process and host, and the run that it belongs to."""

from __future__ import annotations

import functools
import os
import socket
from dataclasses import replace

from .._core.guard import Guard
from .._core.records import FIT, FORMAT_VERSION, Start
from .._journal.runs import process_identity
from .._platform.probes.cgroup import Cgroup
from .._platform.ranks.stores import store_available
from .._platform.ranks.world import World
from . import containers, naming
from .fit_start import FitStart
from .labels import automatic_labels
from .options import Options
from .peers import Hello
from .process import Process
from .stages import StageLink
from .state import Restored


class AttemptIdentity:
    """Identifies one rank's attempt to its journal and to the other ranks.

    Make it on the training thread. `now` and `origin` are Unix times: the present, and the attempt's start.
    """

    def __init__(
        self, options: Options, fit_start: FitStart, link: StageLink, now: float, origin: float, guard: Guard
    ) -> None:
        self._options, self._fit_start, self._link, self._origin = options, fit_start, link, origin
        self.pid, hostname, node = os.getpid(), socket.gethostname(), containers.node_name()
        self.host, self._pod = (node, hostname) if node else (hostname, "")
        self.resume_step_is_unknown = False
        self._token = os.urandom(6).hex()
        self._fit_number = Process.fits = Process.fits + (fit_start.stage == FIT)
        self._fresh_name = naming.fresh_name(now, self._token)
        self._automatic_labels = automatic_labels(guard)

    def name_by_launch(self) -> None:
        """Use a fresh name that every rank works out alike, for ranks that cannot tell each other."""
        self._fresh_name = naming.launch_name(self._fit_number, self._fit_start.stage)

    def of_run(self, world: World, restored: Restored | None, *, resuming: bool) -> naming.Identity:
        """Give all that is known of which run this attempt belongs to."""
        if self._fit_start.stage != FIT:
            return self._link.identity_of_stage(self._fresh_name)
        named, folder = self._options.run_name, self._fit_start.job_folder
        restored = restored or Restored(None, None)
        # Each rank has a pod of its own, so one may name the run only if it can tell the others.
        may_use_pod = world.size == 1 or (world.rank == 0 and store_available())
        identity = naming.identify(
            named or restored.run_name, folder, self._fit_number, self._fresh_name, resuming, may_use_pod
        )
        if named or restored.carried is None or world.rank or os.environ.get(naming.NAME_VARIABLE):
            return identity
        return replace(identity, saved_step=restored.carried.step)

    def hello(self, device_uuid: str) -> Hello:
        return Hello(self.host, device_uuid, self.pid, self._process, self._pod)

    def start_record(self, world: World) -> Start:
        return Start(
            version=FORMAT_VERSION,
            run_name="",
            token=self._token,
            origin=self._origin,
            rank=world.rank,
            world_size=world.size,
            host=self.host,
            pid=self.pid,
            process=self._process,
            framework=self._fit_start.framework,
            max_downtime_seconds=self._options.max_downtime_seconds,
            labels=dict(self._options.labels or {}),
            automatic_labels=self._automatic_labels,
            oom_kills=self._oom_kills,
            stage=self._fit_start.stage,
            beside=self._link.fit.token if self._link.fit else "",
            stages_before=self._link.stages_before,
            pod=self._pod,
            resume_step_is_unknown=self.resume_step_is_unknown,
        )

    def has_seen_oom_kill(self) -> bool:
        """Whether the kernel has killed a process of this control group since the attempt started."""
        return self._oom_kills is not None and Cgroup().oom_kills() > self._oom_kills

    @functools.cached_property
    def _process(self) -> str:
        return process_identity(self.pid)

    @functools.cached_property
    def _oom_kills(self) -> tuple[int, int] | None:
        group, count = Cgroup().oom_kills()
        return (group, count) if group else None
