"""What a running instruction is part of, read from its function's bytecode. No variable is looked at."""

from __future__ import annotations

import bisect
import builtins
import dis
import functools
import os
import re
import sys
import threading
from collections.abc import Collection
from itertools import islice
from types import CodeType

_COMPREHENSIONS = ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>")
# What a model is made of, and the few parts into which a method divides each batch.
_LAYERS = re.compile(
    r"layer|block|module|depth|stage|head|children|expert|branch|tower|scales|levels|views|crops|tasks",
    re.IGNORECASE,
)
_DATA = re.compile(r"batch(?!_?norm)|sample|(?<!h)param|\b(bs|bsz)\b", re.IGNORECASE)
_TIME_STEPS = frozenset({"t", "time_step", "timestep"})  # the variable of a recurrent model's loop
_TRAINING = frozenset({"step", "backward"})
_TO_TENSORS = re.compile(r"torch|tensor|from_numpy|jax|jnp|\btf\b", re.IGNORECASE)
_NAMED = frozenset({*dis.hasname, *dis.haslocal, *dis.hasfree})
_CACHED_FUNCTIONS = 256
_READ_AT_ONCE = 100  # instructions


def read_more(code: CodeType) -> bool:
    """Read a little more of a function, and give whether all of it had been read.

    A long script takes milliseconds, for which no step should wait. The other calls read it whole.
    """
    return _cached(code).read(_READ_AT_ONCE)


def callee(code: CodeType, offset: int) -> tuple[str, ...]:
    """The dotted name that the call at `offset` starts with, such as ("np", "sort"). Empty for no call."""
    function = _function(code)
    index = function.index_of(offset)
    while function.instructions[index].opname == "PRECALL":  # Python 3.11 makes some calls one step early
        index += 1
    if not _is_call(function.instructions[index]):
        return ()
    names: list[str] = []
    for instruction in function.expression(index):
        if names and instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            break
        names += _names([instruction])[-1:]
    return tuple(names)


def is_between_calls(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` is one that only Python itself runs, such as a loop's jump."""
    function = _function(code)
    name = function.instructions[function.index_of(offset)].opname
    return "JUMP_BACKWARD" in name or name in ("RESUME", "JUMP_ABSOLUTE")


def works_on_numpy(code: CodeType, offset: int, host_names: Collection[str]) -> bool:
    """Whether the instruction at `offset` works on what a call of `.numpy()` gave, and not on a tensor.

    A call does so if it is an array's method, or if a built-in or one of `host_names` is given an array. Any
    other function may be a jitted one, which takes NumPy's arrays too, and gives its own.
    """
    if "numpy" not in code.co_names:
        return False
    function = _function(code)
    index, arrays = function.index_of(offset), {"numpy"}

    def has_array(first: int, last: int) -> bool:
        while first <= last:
            instruction = function.instructions[last]
            if not _is_call(instruction):
                if not arrays.isdisjoint(_names([instruction])):
                    return True
                last -= 1
                continue
            start, arguments = function.parts_of_call(last)
            if has_array(start, arguments - 1):
                return True
            if has_array(arguments, last - 1):
                name = callee(code, instruction.offset)
                if name and (name[0] in host_names or hasattr(builtins, name[0])):
                    return True
            last = start - 1
        return False

    def is_array(last: int) -> bool:
        expression = function.expression(last)
        names = _names(expression)
        if arrays.isdisjoint(names) or _TO_TENSORS.search(" ".join(names)):
            return False
        return has_array(last + 1 - len(expression), last)

    for place, instruction in enumerate(function.instructions[:index]):
        if instruction.opname in ("STORE_FAST", "STORE_NAME"):
            (arrays.add if is_array(function.source_of(place)) else arrays.discard)(instruction.argval)
    return is_array(index + (function.instructions[index].opname == "PRECALL"))


def in_loop_over_data(
    code: CodeType, offset: int, caller: tuple[CodeType, int] | None, step_lines: Collection[int] = ()
) -> bool:
    """Whether the instruction is in a loop that is not over a model's layers, over time or over steps.

    The names that the loop goes over tell which it is. A comprehension's stand in its `caller`. A loop around
    one of the `step_lines`, at which training began, is over steps.
    """
    function = _function(code)
    index = function.index_of(offset)
    for first, last in function.loops:
        if first <= index <= last and not function.is_over_steps_or_time(first, last, step_lines):
            names = function.iterated_by(first)
            if code.co_name in _COMPREHENSIONS and names in ([], [".0"]) and caller is not None:
                outer = _function(caller[0])
                names = outer.last_iterated(outer.index_of(caller[1]))
            text = " ".join(names)
            if not _LAYERS.search(text) and ("self" not in names or _DATA.search(text)):
                return True
    return False


class _Instructions:
    """A function's instructions, and its loops as the indices of their first and last."""

    def __init__(self, code: CodeType) -> None:
        self.instructions: list[dis.Instruction] = []
        self._code = code
        self.loops: list[tuple[int, int]] = []
        self._offsets: list[int] = []
        self._unread = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
        self._lock = threading.Lock()  # fits that overlap share the cache

    def read(self, count: int | None) -> bool:
        """Read so many more instructions, or all, and give whether none was left."""
        with self._lock:
            new = list(islice(self._unread, count))
            for each in new:
                self._add(each)
        return not new

    def _add(self, last: dis.Instruction) -> None:
        self.instructions.append(last)
        self._offsets.append(last.offset)
        # An exception's handler jumps back too, with a name of its own.
        if "JUMP" in last.opname and "NO_INTERRUPT" not in last.opname and last.argval < last.offset:
            loop = bisect.bisect_left(self._offsets, last.argval), len(self._offsets) - 1
            if self._is_loop(*loop):
                self.loops.append(loop)

    def index_of(self, offset: int) -> int:
        return max(0, bisect.bisect_right(self._offsets, offset) - 1)

    def is_over_steps_or_time(self, first: int, last: int, step_lines: Collection[int]) -> bool:
        body = self.instructions[first : last + 1]
        names = _names(body)
        if not _TRAINING.isdisjoint(names):
            return True
        if names and names[0] in _TIME_STEPS and "range" in self.iterated_by(first):
            return True
        offsets = range(body[0].offset, body[-1].offset + 1)
        return any(line in step_lines and start in offsets for start, _, line in self._code.co_lines())

    def expression(self, last: int) -> list[dis.Instruction]:
        """The instructions which, ending with that one, put one value on the stack."""
        first, pushed = last + 1, 0
        while first and pushed < 1:
            first -= 1
            pushed += dis.stack_effect(self.instructions[first].opcode, self.instructions[first].arg)
        return self.instructions[first : last + 1]

    def parts_of_call(self, call: int) -> tuple[int, int]:
        """Where a call's expression starts, with what is called, and where its arguments do."""
        start = call + 1 - len(self.expression(call))
        # What is called takes two places on the stack, except for a plain function in Python 3.10.
        is_plain = sys.version_info < (3, 11) and self.instructions[call].opname != "CALL_METHOD"
        places = 1 if is_plain else 2
        arguments, pushed = start, 0
        for index, each in enumerate(self.instructions[start:call], start):
            if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
                return start, start  # both branches would be counted, so what is called is unknown
            pushed += dis.stack_effect(each.opcode, each.arg)
            if pushed <= places and each.opname != "PRECALL":
                arguments = index + 1
        return start, arguments

    def source_of(self, store: int) -> int:
        """The last instruction of what a store takes its value from: a whole tuple, or an import's module."""
        while self.instructions[store].opname.startswith(("STORE_", "UNPACK_", "IMPORT_FROM")):
            store -= 1
        return store

    def iterated_by(self, first: int) -> list[str]:
        """The names in what the loop that starts there goes over. A `while` loop has none."""
        return self.last_iterated(first) if self.instructions[first].opname == "FOR_ITER" else []

    def last_iterated(self, before: int) -> list[str]:
        for index in range(before, -1, -1):
            if self.instructions[index].opname == "GET_ITER":
                return _names(self.expression(index))
        return []

    def _is_loop(self, first: int, last: int) -> bool:
        """Whether a backward jump closes a loop.

        From Python 3.12, the code that handles a `with` block's error lies at the end, and jumps back.
        """
        is_handler = self.instructions[last - 1].opname in ("POP_TOP", "POP_EXCEPT") and any(
            each.opname == "POP_EXCEPT" for each in self.instructions[max(0, last - 3) : last]
        )
        return self.instructions[first].opname == "FOR_ITER" or not is_handler


_cached = functools.lru_cache(maxsize=_CACHED_FUNCTIONS)(_Instructions)
if hasattr(os, "register_at_fork"):  # one may be half read, and locked
    os.register_at_fork(after_in_child=_cached.cache_clear)


def _function(code: CodeType) -> _Instructions:
    function = _cached(code)
    function.read(None)
    return function


def _is_call(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith("CALL") and "INTRINSIC" not in instruction.opname


def _names(instructions: list[dis.Instruction]) -> list[str]:
    named = [each.argval for each in instructions if each.opcode in _NAMED]
    # From Python 3.13, one instruction can load two variables.
    return [name for value in named for name in (value if isinstance(value, tuple) else (value,))]
