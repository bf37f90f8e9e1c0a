"""Keeps a stretch of the timeline from the recorder, until it is known what the stretch was."""

from __future__ import annotations

from collections.abc import Iterator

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

    def release(self, instead: State | None = None, until_ns: int | None = None) -> None:
        """Hand the stretch on as it was booked, or with its fetches and batches booked as `instead`.

        From `until_ns` on, they are `other`.
        """
        timeline = self._timeline
        if timeline.append != self._events.append:  # the attempt has closed
            return
        timeline.append, timeline.is_held = self._append, False
        for event in self._events if instead is None else self._rebooked(instead, until_ns):
            timeline.append(event)

    def _rebooked(self, instead: State, until_ns: int | None) -> Iterator[TimelineEvent]:
        timeline, state = self._timeline, None
        for event in self._events:
            if type(event) is not Switch:
                if type(event) not in (InputTime, BatchEnd):
                    yield event
                continue
            if until_ns is not None and event.ns > until_ns:
                if state == instead:
                    yield Switch(state := tl.OTHER, until_ns)
                instead, until_ns = tl.OTHER, None
            previous, state = state, instead if isinstance(event.state, int) else event.state
            if state != previous:
                event.state = state
                yield event
        if state != (present := timeline.stack[-1][0]):
            yield Switch(present, timeline.now_ns(), timeline.mark())
