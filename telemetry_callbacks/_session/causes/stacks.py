"""From a thread's stack to the line that answers for it. It reads no source text and no variable."""

from __future__ import annotations

import functools
import gc
import operator
import os
import sys
import traceback
from itertools import chain
from pathlib import Path
from types import CodeType, FrameType
from typing import cast

from ..recording.owners import CodeLocation

_OURS = str(Path(__file__).parents[2]).replace(os.sep, "/") + "/"
_STANDARD = os.path.dirname(functools.__file__).replace(os.sep, "/") + "/"
_INSTALLED = ("/site-packages/", "/dist-packages/")
# An installed package that is none of these may well be the user's own.
_FRAMEWORKS = frozenset(
    [
        "torch",
        "torchvision",
        "torchaudio",
        "torchmetrics",
        "lightning",
        "pytorch_lightning",
        "lightning_fabric",
        "numpy",
        "PIL",
        "keras",
        "lightning_utilities",
        "tensorflow",
        "jax",
        "jaxlib",
        "optree",
        "transformers",
        "accelerate",
        "fsspec",
        "h5py",
        "pandas",
    ]
)
_USERS, _PACKAGE, _FRAMEWORK, _PLUMBING = range(4)

_LOADER = "torch/utils/data/dataloader.py"
# Where a fetch begins, or a wait for workers. The lines further out only asked for a batch.
_FETCHES = ((_OURS + "_loop.py", "track"), (_LOADER, "_get_data"))
_STARTING_WORKERS = ((_LOADER, "__init__"), (_LOADER, "_shutdown_workers"))
# Where a worker begins to make a batch.
_PRODUCERS = (
    ("torch/utils/data/_utils/fetch.py", "fetch"),
    ("data_adapters/py_dataset_adapter.py", "get_index"),
    ("tensorflow/python/ops/script_ops.py", "__call__"),
)
_FETCH, _STARTS_WORKERS, _PRODUCER = 1, 2, 3

_call = operator.methodcaller("__call__")
_READ_FRAMES = {True: (gc.disable, sys._current_frames, gc.enable), False: (bool, sys._current_frames)}


def current_frames() -> dict[int, FrameType]:
    """Before Python 3.11.9, a collection inside `sys._current_frames` can deadlock. The collector is held
    off in one go, with no Python code between the calls, so that no other thread can see or upset it.
    """
    calls = chain.from_iterable(map(_READ_FRAMES.__getitem__, map(_call, (gc.isenabled,))))
    # No variable here may hold them: this frame is among them, and a cycle would keep all their tensors.
    return cast("dict[int, FrameType]", list(map(_call, calls))[1])


class Stacks:
    """The `outer` lines, such as the call of `fit`, are behind everything and explain nothing."""

    def __init__(self, outer: frozenset[tuple[CodeType, int]] = frozenset()) -> None:
        self._outer = outer

    def of_training(self, frame: FrameType | None) -> tuple[CodeLocation | None, bool]:
        """The line, and whether workers would be to blame instead, if this is a wait for input."""
        line, starts_workers = self._walk(frame, _FETCH)
        return line, not starts_workers and (line is None or line.kind != "line")

    def of_producer(self, frame: FrameType | None) -> CodeLocation | None:
        """None unless the thread is making a batch."""
        outer = frame
        while outer is not None and _role(outer.f_code.co_filename, outer.f_code.co_name) != _PRODUCER:
            outer = outer.f_back
        return None if outer is None else self._walk(frame, _PRODUCER)[0]

    def _walk(self, frame: FrameType | None, last: int) -> tuple[CodeLocation | None, bool]:
        """The innermost line of the user's; failing that of a package, a framework, or Python itself."""
        best, best_owner, starts_workers = None, _PLUMBING + 1, False
        while frame is not None and best_owner != _USERS:
            code, number = frame.f_code, frame.f_lineno
            owner, role = _owner(code.co_filename), _role(code.co_filename, code.co_name)
            if owner < _FRAMEWORK and (code, number) in self._outer:
                break
            if owner < best_owner and not code.co_filename.startswith(_OURS):
                best, best_owner = (code, number), owner
            if role == last:
                break
            starts_workers |= role == _STARTS_WORKERS
            frame = frame.f_back
        if best is None:
            return None, starts_workers
        kind = "line" if best_owner == _USERS else "library"
        return CodeLocation(kind, best[0].co_name, best[0].co_filename, best[1] or 0), starts_workers


def lines_on_stack() -> frozenset[tuple[CodeType, int]]:
    return frozenset((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe().f_back))


def is_users(code: CodeType) -> bool:
    return _owner(code.co_filename) == _USERS


@functools.lru_cache(maxsize=4096)
def _owner(path: str) -> int:
    path = path.replace(os.sep, "/")
    if path.startswith(_OURS):
        return _PLUMBING
    for folder in _INSTALLED:
        if folder in path:
            return _FRAMEWORK if path.rpartition(folder)[2].partition("/")[0] in _FRAMEWORKS else _PACKAGE
    is_generated = path.startswith(("<frozen ", "<eval_with_key>")) or any(
        mark in path for mark in ("/torchinductor_", "/__autograph_generated_file")
    )
    return _PLUMBING if is_generated or path.startswith(_STANDARD) else _USERS


@functools.lru_cache(maxsize=4096)
def _role(path: str, function: str) -> int:
    path = path.replace(os.sep, "/")
    for role, places in ((_FETCH, _FETCHES), (_STARTS_WORKERS, _STARTING_WORKERS), (_PRODUCER, _PRODUCERS)):
        if any(function == name and path.endswith(ending) for ending, name in places):
            return role
    return 0
