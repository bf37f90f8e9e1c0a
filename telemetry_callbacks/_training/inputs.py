"""Times the input of training and of evaluations."""

from __future__ import annotations

from typing import Any

from .._session.recording import timeline as tl
from .._session.recording.events import Alive, EvaluationBatch, InputTime
from .._session.recording.timeline import Frame, Timeline
from .tensors import is_on_gpu

# Stands for a fetch inside an evaluation, all of which is one phase. It is never on the timeline's stack.
_EVALUATION_FETCH: Frame = [tl.DATA]


class InputTimes:
    """Times the fetches, transfers and first batches of training and of evaluations."""

    def __init__(self, timeline: Timeline) -> None:
        self.awaits_first_batch = False
        self._timeline, self._now_ns = timeline, timeline.now_ns
        self._first_wait_ns: int | None = None  # in all fetches since the pass began, up to its first batch
        self._fetch_ns = 0  # when a fetch for the first batch began
        self._may_transfer = False
        self._evaluation = _EvaluationPass(0)

    def start_pass(self, evaluating: bool) -> None:
        if evaluating:
            self._evaluation = _EvaluationPass(self._now_ns())
        elif not self.awaits_first_batch:  # or else making its loader has begun this pass already
            self.awaits_first_batch, self._first_wait_ns = True, None

    def start_fetch(self, evaluating: bool) -> Frame:
        if evaluating:
            self._evaluation.fetch_ns = self._now_ns()
            return _EVALUATION_FETCH
        if self.awaits_first_batch:
            self._fetch_ns = self._now_ns()
        return self._timeline.enter(tl.DATA)

    def end_fetch(self, fetch: Frame) -> None:
        if fetch is _EVALUATION_FETCH:
            evaluation = self._evaluation
            evaluation.fetched_ns = now = self._now_ns()
            evaluation.blocked_ns += now - evaluation.fetch_ns
        else:
            self._timeline.leave(fetch)
            self._may_transfer = True
            if self._fetch_ns:
                self._first_wait_ns = (self._first_wait_ns or 0) + self._now_ns() - self._fetch_ns
                self._fetch_ns = 0

    def end_transfer(self, evaluating: bool) -> None:
        if evaluating:
            if (since := self._evaluation.fetched_ns) is not None:
                self._evaluation.transfer_ns = self._now_ns() - since
        elif self._may_transfer and len(self._timeline.stack) == 1:
            self._may_transfer = False
            self._timeline.backdate(tl.TRANSFER, 0)  # to the latest event, which ended the fetch

    def has_first_batch(self, batch: Any) -> None:
        self.awaits_first_batch = False
        # A loader such as Fabric's moves the batch itself, and the copy may outlast the fetch.
        self._timeline.fetches_use_device = self._may_transfer and is_on_gpu(batch)
        if self._first_wait_ns is not None:
            self._timeline.append(InputTime("train/first_batch", self._first_wait_ns))

    def start_evaluation_batch(self) -> None:
        self._evaluation.batch_ns = self._now_ns()

    def end_evaluation_batch(self, *, counted: bool) -> None:
        """Book the input times of an evaluation's batch. A sanity check before training is not `counted`."""
        evaluation, timeline = self._evaluation, self._timeline
        if evaluation.batch_ns is None:
            return
        self._evaluation = _EvaluationPass(None)
        if not counted:
            timeline.append(Alive())
            return
        # TensorFlow fetches inside the batch.
        since = max(evaluation.batch_ns, evaluation.fetched_ns or 0)
        if evaluation.began_ns is not None and evaluation.fetched_ns is not None:
            timeline.append(InputTime("validation/first_batch", since - evaluation.began_ns))
        if evaluation.transfer_ns is not None:
            timeline.append(InputTime("validation/transfer", evaluation.transfer_ns))
        timeline.append(EvaluationBatch(evaluation.blocked_ns, since, self._now_ns(), timeline.mark()))


class _EvaluationPass:
    """Clock readings on the way to an evaluation's next batch. `began_ns` is set only for its first."""

    def __init__(self, began_ns: int | None) -> None:
        self.began_ns = began_ns
        self.fetch_ns = self.blocked_ns = 0
        self.fetched_ns: int | None = None
        self.transfer_ns: int | None = None
        self.batch_ns: int | None = None
