"""Finds the line that answers for a thread's stack. It reads no source text and no variable."""

from __future__ import annotations

import enum
import functools
import inspect
import os
import re
from pathlib import Path
from types import CodeType

from ..._core.packages import package_of
from ..recording.owners import CodeLocation
from . import bytecode
from .frames import Stack, StackEntry, own_stack

_OURS = str(Path(__file__).parents[2]).replace(os.sep, "/") + "/"
_STANDARD = os.path.dirname(functools.__file__).replace(os.sep, "/") + "/"
_NAMELESS = ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>", "<lambda>")
_GENERATED = ("/torchinductor_", "/__autograph_generated_file")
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

_LOADER = "torch/utils/data/dataloader.py"
# Where a fetch begins, or a wait for workers. The lines further out only asked for a batch.
_FETCHES = (
    (_OURS + "_training/loop.py", "track"),
    (_OURS + "_training/torch_loop.py", "fetch"),
    (_LOADER, "_get_data"),
)
_STARTING_WORKERS = ((_LOADER, "__init__"), (_LOADER, "_shutdown_workers"))
# Where a worker begins to make a batch.
_PRODUCERS = (
    ("torch/utils/data/_utils/fetch.py", "fetch"),
    ("data_adapters/py_dataset_adapter.py", "get_index"),
    ("tensorflow/python/ops/script_ops.py", "__call__"),
)
_FETCH, _STARTS_WORKERS, _PRODUCER = 1, 2, 3
# Python does not list its audit hooks. One is known by its parameters, as a callback of the collector's is,
# or by running inside a built-in function that calls nothing else.
_HOOK_PARAMETERS = re.compile(r"_?(event|event_name|name) _?(args|arguments|event_args)?|_?phase _?(info)?")
_AUDITED_CALLS = (("id",), ("open",), ("sys", "_getframe"))


class Owner(enum.IntEnum):
    """Whose code a file holds. The lower, the more a line of it tells the user."""

    USER = 0
    PACKAGE = 1
    FRAMEWORK = 2
    PYTHON = 3
    GENERATED = 4
    US = 5


class Stacks:
    """Finds the line that answers for a stack. `outer` lines, such as the call of `fit`, explain nothing."""

    def __init__(self, outer: frozenset[tuple[CodeType, int]] = frozenset()) -> None:
        self._outer = outer

    def outer_lines_of(self, code: CodeType) -> list[int]:
        return [line for outer, line in self._outer if outer is code]

    def of_training(self, stack: Stack) -> tuple[CodeLocation | None, bool]:
        """Give the line that answers for the training thread's stack.

        Also give whether workers would be to blame instead, if this is a wait for input.
        """
        line, starts_workers = self._walk(stack, _FETCH)
        return line, not starts_workers and (line is None or line.kind != "line")

    def of_producer(self, stack: Stack) -> CodeLocation | None:
        """Give the line that answers for a thread that is making a batch, and None for any other thread."""
        is_producing = any(_role(code.co_filename, code.co_name) == _PRODUCER for code, _, _ in stack)
        return self._walk(stack, _PRODUCER)[0] if is_producing else None

    def inside_fit(self, stack: Stack) -> Stack:
        """Give the part of a stack that lies within the outer lines, and outside the interpreter's own hooks.

        The line that sets off an audit hook answers for its time: `deepcopy` does so for each object.
        """
        first = 0
        for index, (code, number, _) in enumerate(stack):
            if owner_of(code.co_filename) < Owner.FRAMEWORK:
                if (code, number) in self._outer:
                    return stack[first:index]
                if index + 1 < len(stack) and _is_interpreters_hook(code, stack[index + 1]):
                    first = index + 1
        return stack[first:]

    def _walk(self, stack: Stack, last: int) -> tuple[CodeLocation | None, bool]:
        """Find the innermost line of the user's; failing that of a package, a framework, or Python itself."""
        best, best_owner, starts_workers = None, Owner.US, False
        inside = self.inside_fit(stack)
        for index, (code, _, _) in enumerate(inside):
            owner, role = owner_of(code.co_filename), _role(code.co_filename, code.co_name)
            if owner < best_owner:
                best, best_owner = index, owner
            if role == last or owner == Owner.USER:
                break
            starts_workers |= role == _STARTS_WORKERS
        return None if best is None else location(inside, best), starts_workers


def location(stack: Stack, index: int) -> CodeLocation:
    """The line of one call. A comprehension or a lambda takes the name of the function that runs it."""
    code, number, _ = stack[index]
    names = (outer.co_name for outer, _, _ in stack[index:] if outer.co_filename == code.co_filename)
    name = next((name for name in names if name not in _NAMELESS), code.co_name)
    return CodeLocation("line" if is_users(code) else "library", name, code.co_filename, number or 0)


def _is_interpreters_hook(code: CodeType, caller: StackEntry) -> bool:
    """Whether a function was called as an audit hook, or as a callback of the garbage collector."""
    parameters = [name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")]
    if len(parameters) != 2 and not code.co_flags & inspect.CO_VARARGS:
        return False
    is_named_so = _HOOK_PARAMETERS.fullmatch(" ".join(parameters)) is not None
    # Reading the caller's bytecode is slow, and its names rule nearly all out.
    if not is_named_so and not any(call[-1] in caller[0].co_names for call in _AUDITED_CALLS):
        return False
    called = bytecode.callee(caller[0], caller[2])
    return called[-1:] != (code.co_name,) and (is_named_so or called in _AUDITED_CALLS)


def is_in_collective(stack: Stack) -> bool:
    return any(code.co_filename.endswith("distributed_c10d.py") for code, _, _ in stack)


def lines_on_stack() -> frozenset[tuple[CodeType, int]]:
    """The calling thread's lines, from its caller outwards."""
    return frozenset((code, line or 0) for code, line, _ in own_stack()[1:])


def is_users(code: CodeType) -> bool:
    return owner_of(code.co_filename) == Owner.USER


@functools.lru_cache(maxsize=4096)
def owner_of(path: str) -> Owner:
    path = path.replace(os.sep, "/")
    if path.startswith(_OURS):
        return Owner.US
    if package := package_of(path):
        return Owner.FRAMEWORK if package in _FRAMEWORKS else Owner.PACKAGE
    if path.startswith("<eval_with_key>") or any(mark in path for mark in _GENERATED):
        return Owner.GENERATED
    return Owner.PYTHON if path.startswith(("<frozen ", _STANDARD)) else Owner.USER


@functools.lru_cache(maxsize=4096)
def _role(path: str, function: str) -> int:
    path = path.replace(os.sep, "/")
    for role, places in ((_FETCH, _FETCHES), (_STARTS_WORKERS, _STARTING_WORKERS), (_PRODUCER, _PRODUCERS)):
        if any(function == name and path.endswith(ending) for ending, name in places):
            return role
    return 0
