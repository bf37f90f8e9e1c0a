"""Keeps a stretch of the timeline from the recorder, until it is known what the stretch was."""

from __future__ import annotations

from .._session.recording import timeline as tl
from .._session.recording.events import BatchEnd, InputTime, State, Switch, TimelineEvent


class HeldTime:
    """Holds back the timeline's events from when it is made until `release`.

    Meanwhile the timeline's stack is live, so samplers and hang reports work.
    """

    def __init__(self, timeline: tl.Timeline) -> None:
        self.since_ns = timeline.now_ns()
        self._timeline, self._append = timeline, timeline.append
        self._events: list[TimelineEvent] = []
        timeline.append, timeline.is_held = self._events.append, True

    def release(self, instead: State | None = None) -> None:
        """Hand the stretch on as it was booked, or with its fetches and batches booked as `instead`."""
        timeline = self._timeline
        if timeline.append != self._events.append:  # the attempt has closed
            return
        timeline.append, timeline.is_held, state = self._append, False, None
        for event in self._events:
            if instead is not None and type(event) in (InputTime, BatchEnd):
                continue
            if instead is not None and type(event) is Switch:
                previous, state = state, instead if isinstance(event.state, int) else event.state
                if state == previous:
                    continue
                event.state = state
            timeline.append(event)
        if instead is not None and state != (present := timeline.stack[-1][0]):
            timeline.append(Switch(present, timeline.now_ns(), timeline.mark()))
