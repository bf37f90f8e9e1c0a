"""Tells training from evaluation in a plain torch loop, by what follows the fetches from each loader.

A pass that is fetched without gradients is evaluation at once. But many scripts turn them off only inside
the loop, so any other pass is *in doubt* at first, and its time is held back. A backward pass shows it to
be training. If it ends without one, or goes on for long, it was evaluation.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Literal

from .._core.categories import EVALUATION, TRAINING_PREPARATION
from .._session.recording.timeline import COMPUTE, OTHER
from . import BatchCounts, Frame, Instrumentation, Training
from .batches.reader import BatchReader
from .held_time import HeldTime

# No script fetches so far ahead of its first backward pass.
_LONGEST_DOUBT_NS = 5_000_000_000
_MOST_FETCHES_IN_DOUBT = 1024


class Pass:
    """One `for` over a loader. It keeps neither the loader nor its iterator alive."""

    def __init__(self, loader: Any) -> None:
        self.kind: Literal["training", "evaluation", "unknown"] = "unknown"
        self.loader: Callable[[], Any] = weakref.ref(loader) if loader is not None else lambda: None
        self.iterator: Callable[[], Any] = lambda: self  # until there is one
        self.reader = BatchReader()
        self.fetches = self.first_fetch_ns = self.last_fetch_ns = 0
        self.is_exhausted = False

    @property
    def likely_end_ns(self) -> int | None:
        """When the work on its latest batch ended, if that took as long as the earlier ones did."""
        if self.fetches < 2 or not self.first_fetch_ns:
            return None
        return self.last_fetch_ns + (self.last_fetch_ns - self.first_fetch_ns) // (self.fetches - 1)

    @property
    def is_dropped(self) -> bool:
        """Whether the script has left it before its end, as by `break`."""
        return not self.is_exhausted and self.iterator() is None


class Passes:
    """Holds the counts of the batches that wait for their step, and opens and closes evaluations."""

    def __init__(self, training: Training, tools: Instrumentation) -> None:
        self.waiting: list[tuple[Pass, BatchCounts | None]] = []  # fetched, and not yet trained on
        self.is_settled = True  # nothing is being evaluated, or is in doubt
        self._training, self._tools = training, tools
        self._reader = self._trained_reader = BatchReader()  # in use, and of the latest training batch
        self._held: HeldTime | None = None
        self._in_doubt: list[Pass] = []
        self._evaluation: Frame | None = None
        self._evaluated: Pass | None = None
        self._spare: list[tuple[Pass, BatchCounts | None]] = []  # of a pass that seemed to be evaluation

    def before_fetch(self, current: Pass, has_gradients: bool) -> None:
        """Decide whether the coming fetch is training, evaluation or in doubt.

        Call it with no batch open. `iter(loader)` counts as a fetch that gives nothing.
        """
        self._spare = self._spare if current is self._evaluated else []
        if current.kind == "evaluation" or not has_gradients:
            self._end_doubt()
            self._evaluate(current)
            return
        self.cut_evaluation(OTHER)
        self.end_evaluation()
        if current in self._in_doubt:
            assert self._held is not None
            is_long = self._tools.now_ns() - self._held.since_ns > _LONGEST_DOUBT_NS
            if (is_long and current.fetches > 1) or current.fetches > _MOST_FETCHES_IN_DOUBT:
                self._decide_for_evaluation(current)
            return
        # Loaders that are zipped all start before any gives a batch, and so are judged together.
        if any(each.fetches for each in self._in_doubt):
            self._end_doubt()
        if current.kind == "unknown":
            self.waiting = [entry for entry in self.waiting if not entry[0].is_dropped]
            self._held = self._held or self._tools.hold_time()
            self._in_doubt.append(current)
            self.is_settled = False
            self._read_with(current.reader)
            self._training.start_pass(current.loader())

    def add_batch(self, current: Pass, batch: Any) -> None:
        current.fetches += 1
        if not self.is_settled:
            current.last_fetch_ns = self._tools.now_ns()
            if current.fetches == 1:
                current.first_fetch_ns = current.last_fetch_ns
        if batch is None:  # what a collate function gives for a batch to skip
            return
        if self._evaluation is None:
            if current.reader is not self._reader:
                self._read_with(current.reader)
            self.waiting.append((current, self._tools.count(batch)))
            if len(self.waiting) > 2 * _MOST_FETCHES_IN_DOUBT:  # so this pass no longer feeds steps
                current.kind, self.waiting = "evaluation", []
        elif self._spare:
            self._read_with(current.reader)
            self._spare = [(current, self._tools.count(batch))]
            self._read_with(self._trained_reader)

    def end_pass(self, current: Pass) -> None:
        """Settle what a pass was, now that it is over.

        Call it with no batch open, when a pass is exhausted or `ends_an_evaluation`.
        """
        if current in self._in_doubt and current.fetches:
            self._decide_for_evaluation(current)
        elif self._in_doubt == [current]:
            self._release()
        if current is self._evaluated:
            self.end_evaluation()

    def ends_an_evaluation(self, dropped: Pass) -> bool:
        """Whether the end of a dropped pass is the end of an evaluation.

        A single batch may yet be trained on, as after `next(iter(loader))`.
        """
        return dropped is self._evaluated or (dropped in self._in_doubt and dropped.fetches > 1)

    def see_training(self, needs_batch: bool) -> bool:
        """Take the waiting batches for training, at a backward pass or a step.

        Say whether `waiting` may hold skipped batches.

        That is so where a pass seemed to be evaluation, and yet nothing else can have fed this step.
        """
        self.cut_evaluation(COMPUTE)
        self.end_evaluation()
        spare, self._spare = self._spare if needs_batch else [], []
        takes_spare = bool(spare) and not self.waiting
        self.waiting = self.waiting or spare
        for each, _ in self.waiting:
            each.kind, self._trained_reader = "training", each.reader
        self._release()
        return takes_spare

    def settle(self) -> None:
        """Settle any pass in doubt, and end any evaluation.

        Call it with no batch open, as the attempt ends.
        """
        self._end_doubt()
        self.cut_evaluation(OTHER)
        self.end_evaluation()

    def cut_evaluation(self, then: int) -> None:
        """End an evaluation that was broken off unseen, and book the time since its last batch as `then`.

        That is so where the script or a loader with persistent workers keeps the iterator.
        """
        end_ns = None if self._evaluated is None else self._evaluated.likely_end_ns
        if end_ns is not None and end_ns < self._tools.now_ns():
            self._training.enter(then, end_ns)
            self.end_evaluation()

    def end_evaluation(self) -> None:
        if (evaluation := self._evaluation) is not None:
            self._evaluation = self._evaluated = None
            self._training.leave(evaluation)
            self.is_settled = self._held is None and not self._spare

    def _evaluate(self, current: Pass) -> None:
        self._evaluated, self.is_settled = current, False
        if self._evaluation is None:
            self._evaluation = self._training.enter(EVALUATION)

    def _end_doubt(self) -> None:
        """Settle the passes in doubt, as the script has turned to something else with no backward pass."""
        doubted = self._in_doubt
        if any(each.fetches > 1 for each in doubted):
            self._decide_for_evaluation(doubted[-1], doubted[-1].likely_end_ns)
            self._spare = []
            self.end_evaluation()
        elif doubted and all(each.is_dropped for each in doubted):  # it only looked at a batch
            self.waiting = [entry for entry in self.waiting if entry[0] not in doubted]
            self._release(OTHER if self._training.progress.begun else TRAINING_PREPARATION)
        else:  # its one batch still waits for a step, which may need another loader's too
            self._release()

    def _decide_for_evaluation(self, current: Pass, until_ns: int | None = None) -> None:
        for each in self._in_doubt:
            each.kind = "evaluation"
        self._spare = [entry for entry in self.waiting if entry[0] in self._in_doubt]
        self.waiting = [entry for entry in self.waiting if entry[0] not in self._in_doubt]
        self._evaluate(current)
        self._release(EVALUATION, until_ns)

    def _read_with(self, reader: BatchReader) -> None:
        self._reader = reader
        self._tools.read_with(reader)

    def _release(self, instead: str | int | None = None, until_ns: int | None = None) -> None:
        held, self._held, self._in_doubt = self._held, None, []
        self._read_with(self._trained_reader)  # the report tells of this one's doubts
        if held is not None:
            held.release(instead, until_ns)
        self.is_settled = self._evaluation is None
