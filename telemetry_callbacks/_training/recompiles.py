"""Finds which function a compiler is compiling again, and why.

A reason names an argument, never its value.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from types import CodeType
from typing import Any

from .._session.causes.frames import own_stack
from .._session.causes.stacks import Stacks, is_users
from .._session.recording.owners import CodeLocation
from .._session.recording.timeline import Timeline

_MAX_DEPTH = 12
_MAX_FUNCTIONS = 512
_NAME = r"(?:[GL]\[')?([A-Za-z_]\w*)"
# What a failed guard of Dynamo's says, which goes on with values and source text, and our words for it.
_TORCH_REASONS = [
    (rf"tensor '{_NAME}.*?' (?:size|rank) mismatch", "the shape of {} changed"),
    (rf"tensor '{_NAME}.*?' (dtype|stride|requires_grad) mismatch", "the {1} of {0} changed"),
    (r"GLOBAL_STATE changed", "grad mode, autocast or another global setting changed"),
    (rf"(?:\d+ <= )?{_NAME}\S*\.size\(\)", "the shape of {} changed"),
    (rf"len\({_NAME}", "the length of {} changed"),
    (rf"___check_type_id\({_NAME}", "the type of {} changed"),
    (rf"___check_obj_id\({_NAME}", "{} is another object"),
    (rf"{_NAME}\S* (?:==|is) ", "a Python value in {} changed"),
]


class Recompiles:
    """Names the function and the reason of a recompile, from the compiler's frames as it starts.

    A first compilation gives None.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._signatures: dict[CodeType, tuple[int, int, int]] = {}

    def of_torch(self) -> CodeLocation | None:
        found = _variables_of("torch._dynamo.convert_frame", "code", "recompile_reason")
        if found is None or not isinstance(found[0], CodeType) or not isinstance(found[1], str):
            return None
        guard = re.sub(r"^\S*\d+/\d+\S*: ", "", found[1])
        for pattern, words in _TORCH_REASONS:
            if match := re.match(pattern, guard):
                return self._location(found[0], words.format(*match.groups()))
        return self._location(found[0], "")

    def of_jax(self) -> CodeLocation | None:
        if (found := _variables_of("jax._src.pjit", "fun", "in_type")) is None:
            return None
        function = inspect.unwrap(found[0])
        while isinstance(function, functools.partial):
            function = inspect.unwrap(function.func)
        if not isinstance(code := getattr(function, "__code__", None), CodeType):
            return None
        arrays = getattr(found[1], "vals", ())
        shapes, types = (tuple(getattr(array, name, None) for array in arrays) for name in ("shape", "dtype"))
        before, now = self._signatures.get(code), (len(shapes), hash(shapes), hash(types))
        if before is not None or len(self._signatures) < _MAX_FUNCTIONS:
            self._signatures[code] = now
        if before is None:
            return None
        changes = (
            "the number of arrays changed",
            "an argument's shape changed",
            "an argument's dtype changed",
        )
        reason = next(
            (words for words, old, new in zip(changes, before, now, strict=True) if old != new), None
        )
        return self._location(code, reason or "a static argument changed, or the function was made anew")

    def _location(self, code: CodeType, reason: str) -> CodeLocation:
        """Describe a recompile of `code`.

        A library's function, such as an operation outside `jax.jit`, is placed at its caller's line.
        """
        file, number = code.co_filename, code.co_firstlineno
        if not is_users(code):
            line, _ = Stacks(self._timeline.outer_lines).of_training(own_stack())
            if line is not None and line.kind == "line":
                file, number = line.file, line.line
        return CodeLocation(
            "recompile", f"{code.co_name} ({reason})" if reason else code.co_name, file, number
        )


def _variables_of(module: str, *names: str) -> list[Any] | None:
    frame = sys._getframe().f_back
    for _ in range(_MAX_DEPTH):
        if frame is None:
            break
        code = frame.f_code
        if frame.f_globals.get("__name__") == module and set(names) <= {*code.co_varnames, *code.co_cellvars}:
            return [frame.f_locals.get(name) for name in names]
        frame = frame.f_back
    return None
