"""Finds the threads on which autograd runs a GPU's backward pass, with its hooks."""

from __future__ import annotations

import threading

from .frames import Stack
from .scheduler import Moment

_ENGINE = "/torch/autograd/"


def waits_for_backward(stack: Stack) -> bool:
    """Whether a thread is waiting in autograd's engine."""
    return bool(stack) and _ENGINE in stack[0][0].co_filename.replace("\\", "/")


class BackwardThreads:
    """Tells autograd's threads from the others that `threading` did not start.

    Autograd's run Python only while the training thread waits for them.
    """

    def __init__(self, training_thread: int) -> None:
        self.candidates: set[int] = set()
        self._training_thread = training_thread
        self._ruled_out: set[int] = set()
        self._has_seen_the_rest = False  # of the step, without which any thread would pass

    def update(self, moment: Moment) -> None:
        """Take a look at the job."""
        if not waits_for_backward(moment.stacks[self._training_thread]):
            self._has_seen_the_rest = True
            self._ruled_out.update(moment.threads)
        elif unknown := set(moment.threads) - self._ruled_out - self.candidates:
            named = (each.ident for each in threading.enumerate() if not each.name.startswith("Dummy-"))
            self._ruled_out |= unknown.intersection(named)
            self.candidates |= unknown
        self.candidates -= self._ruled_out

    def step_stack(self, moment: Moment) -> Stack:
        """Give the training thread's stack, beneath that of a thread which is running Python for it."""
        stack = moment.stacks[self._training_thread]
        if self._has_seen_the_rest and waits_for_backward(stack):
            for thread in self.candidates:
                if moment.stacks.get(thread):
                    return moment.stacks[thread] + stack
        return stack
