"""The sink for Weights & Biases, which logs to the user's run if there is one, else to one of our own."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .._core import alert_names, metrics
from .._core.extras import require
from .._core.guard import Guard
from .._core.kinds import is_a
from .._core.text import printable
from ._alerts import AlertFilter, slack_text
from ._base import PartlyDropped, Record, RunInfo, Sink
from ._files import checked_path
from ._scalars import ScalarNamer, numbers, stage_prefix, summary_figures
from ._wandb_run import is_finished, run_of_logger, share, start_run, writes_trainer_step

AXIS = "telemetry/step"
# Uncommitted rows merge, so there each kind needs its own axis, or a later one would move a window's point.
_MERGED_AXES = {
    "metrics": AXIS,
    "epoch": "telemetry/epoch_end_step",
    "goodput": "telemetry/goodput_step",
    "system": "telemetry/system_step",
}
_OUR_KEYS = "telemetry/keys"
_MOST_WAITING = 200
_FATAL = frozenset(
    {alert_names.HANG, alert_names.NON_FINITE_LOSS, alert_names.FAILURE, alert_names.CRASH_LOOP}
)
_DROPPED = "telemetry/records_dropped"
_FINISHED_EARLY = "Training went on after `wandb.finish()`, so W&B lacks the later steps."


def is_wandb_logger(logger: object) -> bool:
    return is_a(logger, "WandbLogger")


@dataclass(frozen=True)
class WandbContext:
    """What the sink needs to know of the fit that it serves."""

    logger: Any = None
    axis: Callable[[], int] | None = None
    logged: Callable[[str], bool] | None = None
    step_key: str | None = None  # the axis of a callback that logs to the run and never passes `step=`
    catch_up: Callable[[], Record | None] = lambda: None  # delivers all figures so far, and gives a summary


class WandbSink(Sink):
    """Logs to the run of a `WandbLogger` or of `wandb.init`. With neither, it starts its own.

    On a run from `wandb.init`, rows wait until they are known not to displace the user's. `commit=True` sends
    each at once, which is safe unless the user passes `step=`. `commit=False` merges them into the user's.
    `alerts=True` also raises a W&B alert for a hang, a failure and the like.
    The other arguments apply only to a run of our own.
    """

    _modules_to_preload = ("wandb", "email.parser", "yaml", "wandb.sdk.lib.gitlib")
    _wants_alerts = False  # for a sink that was pickled before the option existed

    def __init__(
        self,
        *,
        commit: bool | None = None,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        dir: str | os.PathLike[str] | None = None,
        alerts: bool = False,
    ) -> None:
        require("wandb", 'The "wandb" sink', "wandb")
        if commit is not None and not isinstance(commit, bool):
            raise TypeError(f"commit must be True, False or None, not {commit!r}")
        if not isinstance(alerts, bool):
            raise TypeError(f"alerts must be True or False, not {alerts!r}")
        for option, text in {"project": project, "entity": entity, "name": name}.items():
            if text is not None and not (isinstance(text, str) and text):
                raise ValueError(f"{option} must be a non-empty string or None, not {text!r}")
        if tags is not None and not (
            isinstance(tags, (list, tuple)) and all(isinstance(t, str) for t in tags)
        ):
            raise TypeError(f"tags must be a list of strings, not {tags!r}")
        if mode not in (None, "online", "offline", "disabled"):
            raise ValueError(f'mode must be "online", "offline", "disabled" or None, not {mode!r}')
        self._commit, self._wants_alerts = commit, alerts
        options = {"project": project, "entity": entity, "name": name, "tags": tags, "mode": mode}
        self._options = {k: v for k, v in {**options, "dir": checked_path("dir", dir)}.items() if v}
        self._forget()

    def _may_gather_figures(self) -> bool:
        return self._commit is not False  # rows that merge would overwrite each other

    def _forget(self) -> None:
        self._trainer = WandbContext()
        self._may_start = True
        self._guard: Guard | None = None
        self._rows: _HistoryRows | None = None
        self._scalars, self._prefix = ScalarNamer(""), ""
        self._waiting: deque[tuple[Record, dict[str, float]]] = deque(maxlen=_MOST_WAITING)
        self._alerts: AlertFilter | None = None
        self._empty_write_due = None

    def __getstate__(self) -> dict[str, Any]:
        live = ("_trainer", "_may_start", "_rows", "_scalars", "_waiting", "_alerts", "_guard")
        return {key: value for key, value in self.__dict__.items() if key not in live}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget()

    def _surround(self, context: WandbContext, guard: Guard, may_start: bool) -> None:
        self._trainer, self._guard, self._may_start = context, guard, may_start

    def open(self, run: RunInfo) -> None:
        self._rows, self._scalars, self._prefix = None, ScalarNamer(run.host), stage_prefix(run)
        self._waiting.clear()
        self._alerts = AlertFilter(run) if self._wants_alerts else None
        if self._join() is None and self._may_start and self._trainer.logger is None:
            self._rows = _HistoryRows(
                start_run(run, self._options), WandbContext(), None, commit=True, ours=True
            )
            self._sdk_added_exit_hook = True

    def write(self, records: Sequence[Record]) -> None:
        found = [(record, _charted(self._scalars.of(record))) for record in records]
        found = [
            (record, values) for record, values in found if values or record.kind in ("summary", "event")
        ]
        rows = self._rows if self._rows and not is_finished(self._rows.run) else self._join()
        if rows is None:
            self._waiting += found
            return
        found[:0] = self._waiting
        self._waiting.clear()
        for sent, (record, values) in enumerate(found):
            if is_finished(rows.run):
                # The totals were sent ahead of `finish`, so only later steps are a loss.
                if lost := sum(record.step > rows.summarised_step for record, _ in found[sent:]):
                    raise PartlyDropped(lost, _FINISHED_EARLY)
                return
            rows.send(record, values)
        self._raise_alerts([record for record, _ in found])

    def _raise_alerts(self, records: Sequence[Record], *, last: bool = False) -> None:
        if self._alerts is None or self._rows is None or is_finished(self._rows.run):
            return
        for alert in self._alerts.take(records, last=last):
            if alert.message:
                self._rows.run.alert(
                    title=f"Telemetry: {alert.name.replace('_', ' ')}",
                    text=f"Step {alert.step:,}: {slack_text(alert.message)}",
                    level="ERROR" if alert.name in _FATAL else "WARN",
                )
        self._empty_write_due = self._alerts.due

    def close(self) -> None:
        if self._waiting:
            self.write([])
        self._raise_alerts([], last=True)
        rows, lost = self._rows, len(self._waiting) if self._may_start else 0
        self._forget()
        if rows is not None:
            rows.shared.let_go()
        if lost:
            raise PartlyDropped(lost, "The wandb sink wrote nothing: the WandbLogger never started its run.")
        if rows is not None and rows.ours and not is_finished(rows.run):
            rows.run.finish(exit_code=0 if rows.status in ("completed", "exited", "running") else 1)

    def _join(self) -> _HistoryRows | None:
        """Take up the user's run, if it has started. This imports nothing and starts nothing."""
        trainer = self._trainer
        run = run_of_logger(trainer.logger)
        if run is None:
            trainer = WandbContext(step_key=trainer.step_key, catch_up=trainer.catch_up)
            run = getattr(sys.modules.get("wandb"), "run", None)
        if run is not None and not is_finished(run):
            if self._rows is not None:
                self._rows.shared.let_go()
            self._rows = _HistoryRows(
                run, trainer, self._guard, commit=self._commit, ours=False, prefix=self._prefix
            )
            self._sdk_added_exit_hook = True
        return self._rows


class _HistoryRows:
    """Turns records into rows with an axis of their own, since W&B's counter cannot go back at a restart."""

    def __init__(
        self,
        run: Any,
        trainer: WandbContext,
        guard: Guard | None,
        *,
        commit: bool | None,
        ours: bool,
        prefix: str = "",
    ) -> None:
        self.run, self.ours, self._prefix = run, ours, prefix
        self.shared = share(run, guard, watch=not ours)
        self.shared.before_finish = self._catch_up
        self.status, self.summarised_step = "running", -1
        self._trainer, self._commit_was_chosen = trainer, commit is not None
        passes_no_step = trainer.logger is not None or trainer.step_key is not None
        self._commit = passes_no_step if commit is None else commit
        self._free: dict[str, bool] = {}  # by key: False where the user logs it too

    def send(self, record: Record, values: dict[str, float]) -> None:
        if self._commit and self.shared.they_pass_step and not self._commit_was_chosen:
            self._commit, self._free = False, {}  # the keys are claimed anew, on their new axes
        if record.kind == "summary":
            self._summarise(record)
        elif record.kind == "event":
            name = printable(record.values.get("name", "event"))[:100]
            message = printable(str(record.values.get("message", ""))[:2000])
            self.run.summary.update(
                {f"{self._prefix}telemetry/events/{name}": f"step {record.step}: {message}"}
            )
        else:
            axis = self._prefix + (AXIS if self._commit else _MERGED_AXES[record.kind])
            values = {self._prefix + key: value for key, value in values.items()}
            self._claim([key for key in values if key not in self._free], axis)
            if row := {key: value for key, value in values.items() if self._free[key]}:
                self._log(row, {axis: record.step})

    def _log(self, row: dict[str, Any], axes: dict[str, int]) -> None:
        trainer = self._trainer
        if self._commit and trainer.axis is not None and writes_trainer_step(trainer.logger):
            axes["trainer/global_step"] = trainer.axis()  # or W&B fills in a stale one
        elif self._commit and trainer.step_key is not None and AXIS in axes:
            axes[trainer.step_key] = axes[AXIS]
        is_settled = self._commit or self._commit_was_chosen
        self.shared.log(row, axes, commit=self._commit if is_settled else None)

    def _catch_up(self) -> None:
        """Write the summary so far.

        It runs on the thread of a user who finishes the run while the fit is still open.
        """
        if (summary := self._trainer.catch_up()) is not None:
            self._summarise(summary)

    def _claim(self, keys: list[str], axis: str) -> None:
        """Put new keys on our axis, but leave alone those that the user logs: ours would overwrite theirs."""
        if not keys:
            return
        earlier: set[str] = set()
        taken: set[str] = set()
        if not self.ours:
            present = set(self.run.summary.keys())
            if _OUR_KEYS in present:
                earlier = set(str(self.run.summary[_OUR_KEYS]).split("\n"))
            taken = (present - earlier) | self.shared.their_keys.intersection(keys)
        logged = self._trainer.logged
        self.run.define_metric(axis, hidden=True)
        for key in keys:
            free = key not in taken and not key.startswith("_") and not (logged is not None and logged(key))
            self._free[key] = free
            # On the user's run their own names keep their axis, in case they log them later.
            is_built_in = key.startswith("hardware/") or metrics.is_built_in(key)
            if free and "*" not in key and (self.ours or self._prefix or is_built_in):
                self.run.define_metric(key, step_metric=axis, step_sync=False)
        if not self.ours:
            # A later fit or attempt on this run must not take these for the user's.
            claimed = earlier.union(key for key, free in self._free.items() if free)
            self.run.summary.update({_OUR_KEYS: "\n".join(sorted(claimed))})

    def _summarise(self, record: Record) -> None:
        import wandb

        report: Mapping[str, Any] = record.values.get("report") or {}
        self.status, self.summarised_step = str(report.get("status", self.status)), record.step
        seconds = numbers(report.get("seconds") or {})
        summary = {"status": self.status, **summary_figures(report)}
        self.run.summary.update({f"{self._prefix}telemetry/{key}": value for key, value in summary.items()})
        if seconds:
            bars = [list(pair) for pair in sorted(seconds.items(), key=lambda pair: -pair[1])]
            table = wandb.Table(columns=["category", "seconds"], data=bars)
            chart = wandb.plot.bar(table, "category", "seconds", title="Where the time went")
            axes = {self._prefix + AXIS: record.step} if self._commit else {}
            self._log({f"{self._prefix}telemetry/breakdown": chart}, axes)


def _charted(values: dict[str, float]) -> dict[str, float]:
    """Add a charted name for each key under `system/`.

    W&B stores keys under `system/` but draws no chart for them, so each gets a second name.
    """
    return values | {
        _DROPPED if key == metrics.DROPPED else key.replace("system/", "hardware/", 1): value
        for key, value in values.items()
        if key.startswith("system/")
    }
