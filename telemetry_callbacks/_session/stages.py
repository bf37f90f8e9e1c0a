"""Links the stages of a process, which validate, test or predict, to the fit that ran beside them.

A stage has a journal of its own, so it changes none of a fit's steps or attempts. After a fit, it is written
inside that fit's folder. Otherwise it is a run of its own, which a fit that follows takes in.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace

from .._core.records import FIT, StageTotals, Start
from .._journal import storage
from .._journal.stage_folders import STAGES_FOLDER, move_attempt, stage_folder
from . import naming
from .journal import RunFolder
from .options import Options

_MOST_TAKEN_IN = 100


@dataclass
class Ended:
    """A fit or stage of this process, and where its journal lies now."""

    stage: str
    options: Options  # its callback's own object, by which that callback is known again
    asked_log_dir: str  # the option as an absolute path; in a container, the default may be moved
    name: str
    run_dir: str
    token: str
    rank: int
    is_beside_a_fit: bool
    totals: StageTotals | None  # a stage's, on rank zero


@dataclass
class _SoFar:
    last_fit: Ended | None = None
    stages: list[Ended] = field(default_factory=list)  # since that fit; a later one may take them in
    stage_seconds: float = 0.0  # likewise


_so_far = _SoFar()


def seconds_in_stages() -> float:
    """The time that stages have taken since the process began, or since its last fit."""
    return _so_far.stage_seconds


class StageLink:
    """Ties one attempt to the other fits and stages of its process.

    `options` are those that the attempt must use.
    """

    def __init__(self, stage: str, options: Options) -> None:
        self.options = options
        self.fit: Ended | None = None  # for a stage, the fit that came before it
        self._stage, self._given = stage, options
        self._log_dir = storage.absolute(options.log_dir)
        self._earlier: list[Ended] = []  # for a fit, the stages that it takes in
        if stage == FIT:
            self._earlier = [ended for ended in _so_far.stages if self._takes_in(ended)]
        else:
            self.fit = _so_far.last_fit if _so_far.last_fit and self._joins(_so_far.last_fit) else None
            self.options = self._options_for_stage()

    @property
    def stages_before(self) -> list[StageTotals]:
        return [ended.totals for ended in self._earlier if ended.totals is not None]

    def identity_of_stage(self, fresh_name: str) -> naming.Identity:
        """Give a stage's identity.

        A stage continues no earlier attempt, so it takes no name from a checkpoint.
        """
        job = naming.scheduler_job()
        family = job and f"{job}-{self._stage}"
        return naming.Identity(self._name_for_stage(), family, fresh_name, fingerprint=fresh_name)

    def take_in_stages(self, fit_dir: str) -> None:
        """Move the earlier stages into the fit's folder.

        It runs on the journal's thread whenever that folder is chosen, before it is read.
        """
        for ended in self._earlier:
            if (target := stage_folder(fit_dir, ended.stage)) != ended.run_dir:
                move_attempt(ended.run_dir, target, ended.rank, ended.token)
                ended.run_dir = target

    def end(self, place: RunFolder | None, start: Start, seconds: float, totals: StageTotals | None) -> None:
        """Remember the attempt for later ones.

        Call it once the attempt has closed, `seconds` after the framework was called.
        """
        ended = None
        if place is not None:
            where = place.name, place.run_dir, start.token, start.rank
            ended = Ended(self._stage, self._given, self._log_dir, *where, self.fit is not None, totals)
        if self._stage == FIT:
            _so_far.last_fit, _so_far.stages, _so_far.stage_seconds = ended, [], 0.0
            return
        _so_far.stage_seconds += seconds
        if ended is not None and not self._follows_own_fit:
            _so_far.stages = [*_so_far.stages, ended][-_MOST_TAKEN_IN:]

    @property
    def _follows_own_fit(self) -> bool:
        return self.fit is not None and self.fit.options is self._given

    def _joins(self, fit: Ended) -> bool:
        """Whether this stage belongs with that fit.

        It does not if its callback names another run, or another log_dir.
        """
        is_named_alike = self._given.run_name in (None, fit.name, fit.options.run_name)
        return is_named_alike and fit.asked_log_dir == self._log_dir

    def _takes_in(self, ended: Ended) -> bool:
        """Whether this fit takes an earlier stage into its folder.

        In a sweep, a stage between two fits goes with the one whose callback it has.
        """
        if ended.is_beside_a_fit:
            return ended.options is self._given and self._given.run_name is None
        is_named_otherwise = ended.options.run_name not in (None, self._given.run_name)
        return ended.asked_log_dir == self._log_dir and not is_named_otherwise

    def _name_for_stage(self) -> str | None:
        if self.fit is not None:
            return f"{self.fit.name}/{STAGES_FOLDER}/{self._stage}"
        given = self._given.run_name or naming.usable(os.environ.get(naming.NAME_VARIABLE))
        # A callback that predicts again and again keeps to one folder.
        earlier = [e for e in _so_far.stages if e.options is self._given and e.asked_log_dir == self._log_dir]
        return given or (earlier[-1].name if earlier else None)

    def _options_for_stage(self) -> Options:
        """Give the options that a stage runs with.

        A stage saves nothing. After a fit, what was said of batches and sinks was meant for that fit.
        """
        options = replace(self._given, run_name=None, save_on_preemption=None)
        if self.fit is not None:
            options.sinks, options.log_dir = [], self.fit.run_dir[: -len(self.fit.name) - 1]
        if self._follows_own_fit:
            options.total_steps = options.ray_dataset = None
            if options.flops_per_batch != "auto":
                options.flops_per_batch = None
            for name in ("samples_per_batch", "tokens_per_batch"):
                if not callable(getattr(options, name)):
                    setattr(options, name, None)
        return options


def _forget_all() -> None:
    global _so_far
    _so_far = _SoFar()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
