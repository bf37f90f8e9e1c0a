"""Writes the page of an attempt that has just ended, within the time that its close allows."""

from __future__ import annotations

from .._core import clock
from .._core.guard import Guard
from .._journal.loading import fold_all, open_runs
from .._journal.stage_folders import fit_folder
from .._ledger.account import build_account, judge_all
from .._ledger.attempt import Attempt
from .._report.build import build_report, report_on
from .._report.model import Report
from . import summariser
from .history import HistoryReader
from .page import write_page

_MAX_PAGE_BYTES = 8 << 20  # of journals; with more to read, the charts are left to another process


class LivePage:
    """Writes the page in the run's folder. Call it on the journal's thread, or at exit."""

    def __init__(self, attempt: Attempt, reader: HistoryReader, guard: Guard) -> None:
        self._attempt, self._reader, self._guard = attempt, reader, guard
        self._written_figures: object = None

    @property
    def is_written(self) -> bool:
        return self._written_figures is not None

    def write_if_changed(self, report: Report) -> None:
        if report._figures == self._written_figures:
            return
        try:
            self._write_page(report)
            self._renew_page_of_fit(report)
            self._written_figures = report._figures
        except OSError as error:
            self._guard.fault("Writing the HTML report", error)

    def _write_page(self, report: Report) -> None:
        run, sources = report._run, self._reader.all_sources()
        assert run.folder is not None
        # The other ranks' journals may hold what no store brought.
        ranks = self._attempt.start.world_size if self._attempt.partial_steps else 1
        if (
            sources
            and sources[-1].unread_bytes(None) * (1 if self._attempt.reduced_live else ranks)
            <= _MAX_PAGE_BYTES
        ):
            run.sources = sources
            if ranks > 1:
                report = build_report(run, build_account(judge_all(fold_all(sources), False)))
            write_page(report)
        else:
            write_page(report)  # with a note that it has no charts
            summariser.write_page_later(run.folder, self._attempt.start.token)

    def _renew_page_of_fit(self, report: Report) -> None:
        """Write the fit's page again so that it lists this stage, if the stage has followed a fit."""
        if not (token := self._attempt.start.beside) or report._run.folder is None:
            return
        fit_dir = fit_folder(report._run.folder)
        for fit in open_runs(fit_dir, clock.current.wall())[-1:]:
            if fit.sources[-1].start.token == token:
                write_page(report_on(fit))
