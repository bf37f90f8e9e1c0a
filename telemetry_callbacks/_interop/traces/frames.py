"""Finds the user's functions among a trace's Python frames."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from .spans import Spans, TraceWindow, innermost

_TORCH_FRAME = re.compile(r"(?P<file>.+)\((?P<line>\d{1,9})\): (?P<name>.+)")
_JAX_FRAME = re.compile(r"\$(?P<file>.+):(?P<line>\d{1,9}) (?P<name>.+)")
_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib/python3[.\d]*)/")
_ENCLOSING_SHARE = 0.8

_PLUMBING = sys.stdlib_module_names | {
    *("torch", "jax", "jaxlib", "numpy", "triton", "tqdm", "optree", "typing_extensions"),
    *("telemetry_callbacks", "lightning_utilities"),
}
_LIBRARIES = frozenset(
    {
        *("lightning", "pytorch_lightning", "lightning_fabric", "keras", "transformers", "accelerate"),
        *("torchvision", "torchaudio", "torchmetrics", "datasets", "PIL", "pandas", "flax", "optax"),
    }
)
# JAX's profiler leaves the folder out, so JAX's own files are known only by name.
_JAX_FILES = frozenset(
    {
        *("api", "api_util", "array", "array_methods", "compiler", "config", "core", "dispatch", "dtypes"),
        *("lax", "lax_numpy", "linear_util", "mesh", "mlir", "named_sharding", "partial_eval", "pjit"),
        *("profiler", "pxla", "sharding", "sharding_impls", "source_info_util", "stages", "traceback_util"),
        *("tree", "tree_util", "ufunc_api", "util", "xla", "xla_bridge", "xla_client", "__init__"),
    }
)


class Function(NamedTuple):
    """A Python function in a trace.

    `line` is that of the `def`, except in the call stacks of 2021's traces.
    """

    name: str
    file: str
    line: int
    is_users: bool


@functools.lru_cache(maxsize=1 << 14)
def function_of(frame: str) -> Function | None:
    """Parse a frame's label into a function.

    Give None for a built-in, and for the insides of Python, torch and JAX.
    """
    match = (_JAX_FRAME if frame.startswith("$") else _TORCH_FRAME).fullmatch(frame[:1000])
    if match is None:
        return None
    path = match["file"].replace("\\", "/")
    installed = _INSTALLED.match(path)
    file = path[installed.end() :] if installed else path
    package = file.partition("/")[0].removesuffix(".py")
    is_generated = file.startswith(("<frozen", "<eval_with_key", "<@")) or "torchinductor_" in file
    is_ours = "/telemetry_callbacks/" in file
    if package in _PLUMBING or is_generated or is_ours or (frame[0] == "$" and package in _JAX_FILES):
        return None
    return Function(match["name"], file, int(match["line"]), package not in _LIBRARIES)


def frame_to_blame(call_stack: str) -> str | None:
    """Pick the user's frame, or else a library's, from a stack that is written innermost first."""
    frames = [(frame, function) for frame in call_stack.split(";") if (function := function_of(frame))]
    return max(frames, key=lambda each: each[1].is_users)[0] if frames else None


def running_functions(frames: Spans[str], window: TraceWindow) -> Spans[Function]:
    """The function that answers for each instant of one thread."""
    known = {frame: function for frame in set(frames.labels) if (function := function_of(frame))}
    kept = Spans(
        (start, end, known[frame]) for start, end, frame in frames.where(map(known.get, frames.labels))
    )
    return Spans(innermost(_without_calls_into_libraries(kept.in_order(), window)))


def _without_calls_into_libraries(
    functions: Spans[Function], window: TraceWindow
) -> Iterator[tuple[float, float, Function]]:
    """Leave out the library functions that a user's function calls, since it answers for them.

    That does not hold for one that spans nearly the whole trace.
    """
    longest = _ENCLOSING_SHARE * (window[1] - window[0])
    answered_until = float("-inf")
    for start, end, function in functions:
        if function.is_users and min(end, window[1]) - max(start, window[0]) < longest:
            answered_until = max(answered_until, end)
        if function.is_users or start >= answered_until:
            yield start, end, function
