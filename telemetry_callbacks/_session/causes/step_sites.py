"""What a stack from inside the step shows: whose line is running, and what kind of work that is."""

from __future__ import annotations

import builtins
import functools
import re
from typing import NamedTuple

from ..._core.packages import package_of
from ..._core.speed_settings import ANOMALY_DETECTION, HOST_COPIES, OPTIMIZER_LOOP
from ..recording.owners import CodeLocation
from . import bytecode
from .frames import Stack, StackEntry
from .stacks import Owner, Stacks, location, owner_of

_COMPUTING_PACKAGES = frozenset({"torch", "keras", "tensorflow"})
# Their work is no operator of the model's, even where it is native code.
_HOST_PACKAGES = frozenset({"numpy", "scipy", "pandas", "sklearn", "skimage", "PIL", "cv2", "matplotlib"})
HOST_NAMES = _HOST_PACKAGES | {"np", "pd", "time", "sleep", "os", "json", "pickle", "zlib", "hashlib"}
# Python's own modules that only pass a call on.
_WRAPPERS = ("contextlib.py", "functools.py", "typing.py", "<frozen abc>", "<string>")
# Parts of torch that are not the model's work.
_CHORES = ("/torchmetrics/", "/torch/_tensor_str.py")
# Saving and preparing inputs, where even native calls are no operators of the model's.
_HOST_FILES = re.compile(
    r"/torch/serialization\.py$"
    r"|/transformers/(.*/)?(tokenization_|(image_)?processing_|feature_extraction_|data_collator)"
)
_DEBUGGING_HOOKS = "/transformers/debug_utils.py"  # on every layer, so no line of the model answers for them
_MODULE_CALL = "/torch/nn/modules/module.py"
_LAYERS, _BUILDING_AND_COPYING = "/torch/nn/modules/", ("__init__", "state_dict", "load_state_dict")
_RUNTIMES = (
    "/torch/distributed/",
    "/tensorflow/python/eager/execute.py",
    "/backend/jax/trainer.py",
    "/jax/_src/array.py",
)


class Site(NamedTuple):
    """What one stack from inside the step shows: its line, and the kind of work there."""

    line: CodeLocation | None = None
    has_framework: bool = False  # torch, Keras or TensorFlow is on the stack
    is_compiled: bool = False  # generated code is running, which may keep the GIL through its kernels
    is_in_runtime: bool = False  # in a call that hands work to other threads, and waits for them
    is_own: bool = False  # the line itself is running, or a chore that it called, and no layer or optimizer
    is_foreign: bool = False  # it has called something that is no part of a framework, such as NumPy
    in_loop: bool = False  # over samples or the like; `line` is then in that loop
    is_python: bool = False  # the instruction shows that no operator can be running
    is_plain: bool = False  # its own work is not a call of an operator, as far as names tell
    setting: str = ""  # the slow setting that the work is owed to


def read_some_bytecode(stack: Stack, stacks: Stacks) -> bool:
    """Read a little of the bytecode that `site_of` may need, and give whether all of it had been read."""
    codes = (code for code, _, _ in stacks.inside_fit(stack) if owner_of(code.co_filename) <= Owner.PACKAGE)
    return all(map(bytecode.read_more, codes))


def site_of(stack: Stack, stacks: Stacks) -> Site:
    if not stack:
        return Site()
    inside = stacks.inside_fit(stack)
    paths = [_path(call) for call in inside]
    site = Site(
        line=stacks.of_training(stack)[0],
        has_framework=any(package_of(path) in _COMPUTING_PACKAGES for path in paths),
        is_compiled="/torchinductor_" in _path(stack[0]),
        is_in_runtime=any(runtime in _path(stack[0]) for runtime in _RUNTIMES),
        setting=_setting(inside, paths),
    )
    if debugging := [index for index, path in enumerate(paths) if path.endswith(_DEBUGGING_HOOKS)]:
        return site._replace(line=location(inside, debugging[-1]), is_own=True, is_foreign=True)
    owners = [owner_of(path) for path in paths]
    author = Owner.USER if Owner.USER in owners else Owner.PACKAGE
    if author not in owners or site.is_compiled or site.setting == ANOMALY_DETECTION:
        return site
    depth = owners.index(author)
    code, _, offset = inside[depth]
    called = [path for path in paths[:depth] if not path.endswith(_WRAPPERS) and owner_of(path) != Owner.US]
    name = () if called else bytecode.callee(code, offset)
    if called:
        is_foreign = owner_of(called[-1]) == Owner.PYTHON or package_of(called[-1]) in _HOST_PACKAGES
        is_foreign |= any(map(_HOST_FILES.search, called))
        # A pool of threads or a generated function may have led back into the framework.
        is_foreign &= not any(path.endswith(_MODULE_CALL) for path in called)
        is_foreign |= any(map(_builds_or_copies_a_layer, inside[:depth]))
    else:
        is_foreign = depth == 0 and bool(name) and name[0] in HOST_NAMES
        is_foreign |= depth == 0 and bytecode.works_on_numpy(code, offset, HOST_NAMES)
        if depth == 0 and name[-1:] in (("to",), ("cuda",)):
            site = site._replace(setting=HOST_COPIES)
    is_own = (
        is_foreign
        or any(chore in path for path in called for chore in _CHORES)
        or not any(owner_of(path) == Owner.FRAMEWORK for path in called)
    ) and Owner.US not in owners[:depth]
    is_python = depth == 0 and bytecode.is_between_calls(code, offset)
    is_plain = is_own and (is_python or bool(called) or (len(name) == 1 and hasattr(builtins, name[0])))
    site = site._replace(is_own=is_own, is_foreign=is_foreign, is_python=is_python, is_plain=is_plain)
    return _with_loop(site, inside, owners, depth, stacks)


def _with_loop(site: Site, inside: Stack, owners: list[Owner], depth: int, stacks: Stacks) -> Site:
    """Mark a site that lies in a loop over data, and move its line to that loop if need be.

    A layer that is called once for each sample is slow through its caller's loop, not its own lines.
    """
    has_passed_a_module = False
    for index in range(depth, len(inside)):
        code, _, offset = inside[index]
        caller = (inside[index + 1][0], inside[index + 1][2]) if index + 1 < len(inside) else None
        step_lines = stacks.outer_lines_of(code)
        if owners[index] == owners[depth] and bytecode.in_loop_over_data(code, offset, caller, step_lines):
            if has_passed_a_module and not site.is_foreign:
                return site._replace(in_loop=True, line=location(inside, index))
            return site._replace(in_loop=True, line=location(inside, depth))
        has_passed_a_module |= _path(inside[index]).endswith(_MODULE_CALL)
    return site._replace(line=location(inside, depth))


def _builds_or_copies_a_layer(call: StackEntry) -> bool:
    return call[0].co_name in _BUILDING_AND_COPYING and _LAYERS in _path(call)


def _setting(inside: Stack, paths: list[str]) -> str:
    for (code, _, _), path in zip(inside, paths, strict=True):
        if code.co_name == "format_stack" and path.endswith("/torch/fx/traceback.py"):
            return ANOMALY_DETECTION
        if code.co_name.startswith("_single_tensor_") and "/torch/optim/" in path:
            return OPTIMIZER_LOOP
    return ""


def _path(call: StackEntry) -> str:
    return _with_slashes(call[0].co_filename)


@functools.lru_cache(maxsize=4096)
def _with_slashes(path: str) -> str:
    return path.replace("\\", "/")
