"""Reads other threads' stacks without changing the life of any object of theirs.

A frame that is referred to outlives its function, and so do its variables: a file stays unflushed, a tensor
stays allocated. So the job must not run between the moment that we take a frame and the moment that we drop
it. Python switches threads only between bytecodes. Hence the work here is a chain of built-in iterators,
which one built-in call runs to its end. No action in such a chain may be a Python function, or raise.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, starmap, takewhile
from operator import attrgetter, methodcaller, truth
from types import CodeType, FrameType
from typing import Any

LazyAction = Iterator[Any]  # does its work as it is exhausted
StackEntry = tuple[
    CodeType, int | None, int
]  # the code, its running line, and its running instruction's offset
Stack = list[StackEntry]  # innermost first

# Reading `frame.f_code` calls audit hooks, which are Python functions. Importing filelock installs one.
_code_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyFrame_GetCode", ctypes.pythonapi))
_caller_of, _line_of, _offset_of = attrgetter("f_back"), attrgetter("f_lineno"), attrgetter("f_lasti")


def has_gil() -> bool:
    """Whether threads take turns. If they do not, no stack but one's own can be read harmlessly."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def call(function: Callable[..., object], *arguments: object) -> LazyAction:
    """An action that calls a built-in function."""
    return starmap(function, [arguments])


def keep(results: list[Any], function: Callable[..., object], *arguments: object) -> LazyAction:
    """An action that calls a built-in function, and appends what it gives to `results`."""
    return map(results.append, call(function, *arguments))


def run_and_drop(
    take: Callable[[Any], object], reduce: Callable[[Any], Any], items: Iterator[Any]
) -> LazyAction:
    """An action that gives `reduce(items)` to `take`, and at once frees whatever `items` still holds."""
    return map(take, map(reduce, call([items].pop)))


def run_at_once(*actions: LazyAction) -> None:
    """Runs the actions in order. Other threads run only where an action itself gives up the GIL."""
    deque(chain(*actions), maxlen=0)


class StackReading:
    """Reads the stacks of some threads when its `action` runs.

    That of a thread which has ended stays empty.
    """

    def __init__(self, threads: Iterable[int]) -> None:
        self.stacks: dict[int, Stack] = {thread: [] for thread in threads}
        self.threads: list[int] = []  # all that had frames, with those that a native library started
        walks = [_walk(thread, stack) for thread, stack in self.stacks.items()]

        def read(innermost: dict[int, FrameType]) -> LazyAction:
            return chain(call(self.threads.extend, innermost), *[walk(innermost) for walk in walks])

        self.action = _with_frames(read)


def all_stacks() -> dict[int, Stack]:
    census = StackReading(())
    run_at_once(census.action)
    reading = StackReading(census.threads)
    run_at_once(reading.action)
    return reading.stacks


def is_on_stack(frame: FrameType, thread: int) -> bool:
    """Whether that thread is still inside the call that `frame` belongs to."""
    frames: list[FrameType] = []
    answer: list[bool] = []

    def search(innermost: dict[int, FrameType]) -> LazyAction:
        gathering = _gather(innermost, thread, frames)
        return chain(gathering, keep(answer, frames.__contains__, frame), call(frames.clear))

    run_at_once(_with_frames(search))
    return answer[0]


def handled_exception(thread: int) -> BaseException | None:
    """Give the exception that a thread is handling.

    Other threads' exceptions lead to frames, so they are dropped at once.
    """
    found: list[Any] = []
    run_at_once(map(found.append, map(methodcaller("get", thread), call(sys._current_exceptions))))
    error: BaseException | None = found[0][1] if isinstance(found[0], tuple) else found[0]
    return error


def own_stack() -> Stack:
    """The calling thread's stack, from its caller outwards."""
    stack: Stack = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        stack.append((frame.f_code, frame.f_lineno, frame.f_lasti))
        frame = frame.f_back
    return stack


def _walk(thread: int, stack: Stack) -> Callable[[dict[int, FrameType]], LazyAction]:
    frames: list[FrameType] = []
    calls = zip(map(_code_of, frames), map(_line_of, frames), map(_offset_of, frames), strict=False)
    return lambda innermost: chain(
        _gather(innermost, thread, frames), call(stack.extend, calls), call(frames.clear)
    )


def _gather(innermost: dict[int, FrameType], thread: int, frames: list[Any]) -> LazyAction:
    """Fills `frames` with a thread's. The list is read as it grows, so each frame leads to its caller."""
    return map(frames.append, takewhile(truth, chain(call(innermost.get, thread), map(_caller_of, frames))))


def _with_frames(use: Callable[[dict[int, FrameType]], LazyAction]) -> LazyAction:
    """Runs the action that `use` gives while its argument holds each thread's innermost frame."""
    innermost: dict[int, FrameType] = {}
    taking = map(innermost.update, call(sys._current_frames)) if has_gil() else iter(())
    action = chain(taking, use(innermost), call(innermost.clear))
    if sys.version_info >= (3, 12):
        return action
    # Here any allocation can start a collection, whose finalizers are Python functions.
    was_enabled: list[bool] = []
    enabling = map(methodcaller("__call__"), map({True: gc.enable, False: bool}.__getitem__, was_enabled))
    return chain(keep(was_enabled, gc.isenabled), call(gc.disable), action, enabling)
