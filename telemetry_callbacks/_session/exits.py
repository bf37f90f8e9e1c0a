"""What the error that ends a rank says about why the job ended. Its text is looked at, and never kept."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .._core.records import ExitKind

_LONGEST_TEXT = 20_000
_MAX_CHAIN = 8
_MEMORY_TYPES = frozenset({"MemoryError", "OutOfMemoryError", "ResourceExhaustedError"})
_MEMORY_TEXT = re.compile(
    r"out of memory|RESOURCE_EXHAUSTED|can(?:'|no)t allocate memory|_ALLOC_FAILED|std::bad_alloc",
    re.IGNORECASE,
)
_PEER_TYPES = frozenset({"DistNetworkError", "DistStoreError"})
# How gloo, NCCL and JAX word the loss of another rank.
_PEER_TEXT = re.compile(
    r"gloo.*(?:closed by peer|reset by peer|Broken pipe|Timed out|Read error)|ncclRemoteError"
    r"|remote process exited|collective operation timeout|NCCL communicator was aborted"
    r"|(?:stopped sending|missed) heartbeat",
    re.IGNORECASE,
)
# A notice that is sent to a process group also reaches the loader's workers.
_TERMINATED_WORKER = re.compile(r"DataLoader worker .* killed by signal: Terminated")
# What a process sees when a child that it reads from has been killed.
_LOST_CHILD_TYPES = frozenset({"ConnectionError", "EOFError", "BrokenProcessPool"})
_LOST_CHILD_TEXT = re.compile(r"DataLoader worker .*(?:killed by signal: Killed|exited unexpectedly)")


def kind_of(error: BaseException) -> ExitKind:
    """Classify the error that ended a rank.

    An error that was raised from another, or while handling it, goes by the first that tells.
    """
    for types, text in _chain(error):
        if types & _MEMORY_TYPES or _MEMORY_TEXT.search(text):
            return "out_of_memory"
        if types & _PEER_TYPES or _PEER_TEXT.search(text):
            return "lost_peer"
        if _TERMINATED_WORKER.search(text):
            return "preempted"
    return "exception"


def is_orderly_stop(error: BaseException | None) -> bool:
    """Whether this only serves to leave a loop, going by names such as StopIteration or EarlyStop."""
    name = type(error).__name__
    return "Stop" in name and not name.endswith("Error")


def may_be_killed_child(error: BaseException) -> bool:
    """Whether the error is one that follows when a loader's worker or a pool's process is killed."""
    return any(types & _LOST_CHILD_TYPES or _LOST_CHILD_TEXT.search(text) for types, text in _chain(error))


def _chain(error: BaseException) -> Iterator[tuple[set[str], str]]:
    """Give the class names and the text of the error, and of those that led to it."""
    link: BaseException | None = error
    for _ in range(_MAX_CHAIN):
        if link is None:
            break
        is_native = isinstance(link, RuntimeError | OSError) or "Runtime" in type(link).__name__
        text = " ".join(part for part in link.args if type(part) is str)[:_LONGEST_TEXT] if is_native else ""
        yield {kind.__name__ for kind in type(link).__mro__}, text
        link = link.__cause__ or link.__context__
