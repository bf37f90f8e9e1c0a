"""Patches a framework's objects, and undoes the patches. Nothing else in the package does so."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

from .guard import Guard

Wrapper = Callable[[Any], Callable[..., Any]]  # takes the original, and gives what is called in its place
_ABSENT = object()


class Patches:
    """A set of patches, undone by `undo` or at the end of a `with` block.

    Several sets may change the same attribute, from any threads, and may be undone in any order.
    """

    def __init__(self, guard: Guard | None = None) -> None:
        self._guard = guard or Guard()
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def wrap(self, target: Any, name: str, wrapper: Wrapper, otherwise: str, *, direct: bool = False) -> bool:
        """Wrap a method of one instance, or of a class. If there is none, `otherwise` goes into the notes.

        `target` may be None, for an owner that could not be found. Once the patch is undone, whoever
        still holds the wrapped method gets the original's behaviour from it. A `direct` wrapper, for what
        runs in every step, saves the call that this takes, and so must be harmless after its fit.
        """
        is_special = name.startswith("__")
        with _Layer.lock:
            original = getattr(target, name, None)
            if target is None or not callable(original) or not (is_special or hasattr(target, "__dict__")):
                self._guard.note(otherwise)
                return False
            replacement, bypass = (_direct if direct else _switchable)(wrapper(original), original)
            if isinstance(target, type):
                self._add(_Layer(target, name, replacement, original, bypass))
            elif is_special:
                # Python looks these up on the class, so the instance gets a class of its own.
                kind = type(target)
                own_kind = type(kind.__name__, (kind,), {name: staticmethod(replacement)})
                self._add(_Layer(target, "__class__", own_kind))
                self.on_undo(lambda: bypass(original))
                # Only the collector frees a class, which would until then keep the instance alive.
                self.on_undo(lambda: delattr(own_kind, name))
            else:
                self._hide_from_copies(target, name)
                self._add(_Layer(target, name, replacement, original, bypass))
        return True

    def shadow(self, target: object, name: str, replacement: object) -> None:
        """Hide an attribute on one instance, past any `__setattr__` that would track or save it.

        A pickle or deep copy of the instance is made without the replacement.
        """
        with _Layer.lock:
            self._hide_from_copies(target, name)
            self._add(_Layer(target, name, replacement))

    def on_undo(self, action: Callable[[], object]) -> None:
        """Run `action` at `undo`: for a hook or listener that the framework has its own way to remove."""
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            with self._guard("Undoing a patch"):
                self._undo.pop()()

    def _add(self, layer: _Layer) -> None:
        self._undo.append(layer.remove)

    def _hide_from_copies(self, target: object, name: str) -> None:
        if isinstance(target, ModuleType):
            return
        state = vars(target).get("__getstate__")
        if not isinstance(state, _CleanState):
            state = vars(target)["__getstate__"] = _CleanState(target)
        self._undo.append(state.hide(name))


class _Layer:
    """One replacement of one attribute, which knows what lies under it. Making one puts it in place."""

    lock = threading.RLock()  # a signal handler may close a fit on a thread that holds it
    _in_place: ClassVar[weakref.WeakSet[_Layer]] = weakref.WeakSet()

    def __init__(
        self,
        owner: Any,
        name: str,
        replacement: object,
        original: Any = None,
        bypass: Callable[[Any], None] = lambda original: None,
    ) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._under, self._original, self._bypass = self._get(), original, bypass
        self._set(replacement)
        self._in_place.add(self)

    def remove(self) -> None:
        with self.lock:
            self._in_place.discard(self)
            self._bypass(self._original)
            # If other code has replaced the attribute since, its version stays.
            if self._get() is self._replacement:
                self._set(self._under)
            for layer in self._in_place:
                if layer._under is self._replacement and layer._owner is self._owner:
                    layer._under = self._under
                if layer._original is self._replacement:
                    layer._original = self._original

    def _get(self) -> object:
        if self._name == "__class__":
            return type(self._owner)
        return vars(self._owner).get(self._name, _ABSENT)

    def _set(self, value: object) -> None:
        if not (isinstance(self._owner, type) or self._name == "__class__"):
            _put(vars(self._owner), self._name, value)
        elif value is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, value)


def _switchable(
    replacement: Callable[..., Any], original: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[[Any], None]]:
    """Give a function that calls `replacement`, and one that makes it call something else from then on."""

    @functools.wraps(replacement, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    def bypass(function: Callable[..., Any]) -> None:
        nonlocal replacement
        replacement = patched.__wrapped__ = function

    patched.__wrapped__ = original
    return patched, bypass


def _direct(
    replacement: Callable[..., Any], original: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[[Any], None]]:
    """Give `replacement` itself, with the original's signature, and a switch that does nothing."""
    vars(replacement)["__wrapped__"] = original
    return replacement, lambda original: None


def around(before: Callable[[], object] | None = None, after: Callable[[], object] | None = None) -> Wrapper:
    """A wrapper for `Patches.wrap` that calls `before`, and `after` unless the call raises."""

    def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if before is not None:
                before()
            result = original(*args, **kwargs)
            if after is not None:
                after()
            return result

        return wrapped

    return wrapper


def bracketed(start: Callable[[], object] | None, stop: Callable[[], object]) -> Wrapper:
    """A wrapper for `Patches.wrap` that calls `start`, and `stop` however the call ends."""

    def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if start is not None:
                start()
            try:
                return original(*args, **kwargs)
            finally:
                stop()

        return wrapped

    return wrapper


def on_error(action: Callable[[BaseException], object]) -> Wrapper:
    """A wrapper for `Patches.wrap` that shows `action` whatever the call raises, and lets that pass."""

    def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                action(error)
                raise

        return wrapped

    return wrapper


def wrap_for_good(target: Any, name: str, choose: Callable[[Any, Any], Callable[..., Any]]) -> None:
    """Wrap a method that runs before any hook, so that its patch cannot wait for a fit or end with one.

    At each call, `choose(target, original)` gives what to run. A second patch with the same one does nothing.
    """
    if hasattr(target, name) and getattr(vars(target).get(name), "choose", None) != choose:
        Patches().shadow(target, name, _Lasting(target, name, choose))


@functools.cache
def hide_from_dynamo(dynamo: Any) -> None:
    """Keep Dynamo from tracing this package, for good.

    It would trace our calls in a compiled step, and raise as the worker drains a queue.
    """
    dynamo.trace_rules.add(__name__.partition(".")[0])


class _Lasting:
    def __init__(self, target: Any, name: str, choose: Callable[[Any, Any], Callable[..., Any]]) -> None:
        self.choose, self._name, self._hidden = choose, name, vars(target).get(name)
        self._target = weakref.ref(target)  # so that `del` still frees the target's memory at once

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target = self._target()
        original = self._hidden or getattr(type(target), self._name).__get__(target)
        return self.choose(target, original)(*args, **kwargs)


class _CleanState:
    """Stands in for an instance's `__getstate__` while any of its attributes is patched."""

    def __init__(self, target: object) -> None:
        self._target = weakref.ref(target)  # a cycle would keep a dropped model's memory in use
        self._originals = {"__getstate__": vars(target).get("__getstate__", _ABSENT)}
        self._patch_count = 0

    def __call__(self) -> Any:
        target = self._target()
        state = getattr(type(target), "__getstate__", vars)(target)
        if isinstance(state, dict):
            state = dict(state)
            for name in self._originals.keys() & state.keys():
                _put(state, name, self._originals[name])
        return state

    def hide(self, name: str) -> Callable[[], None]:
        """Leave the coming patch of `name` out of copies. Call the result when that patch is undone."""
        self._originals.setdefault(name, vars(self._target()).get(name, _ABSENT))
        self._patch_count += 1
        return self._release

    def _release(self) -> None:
        with _Layer.lock:
            self._patch_count -= 1
            attributes = getattr(self._target(), "__dict__", {})
            if not self._patch_count and attributes.get("__getstate__") is self:
                _put(attributes, "__getstate__", self._originals["__getstate__"])


def _put(attributes: dict[str, Any], name: str, value: object) -> None:
    if value is _ABSENT:
        del attributes[name]
    else:
        attributes[name] = value


if hasattr(os, "register_at_fork"):
    # The thread that held the lock does not exist in the child.
    os.register_at_fork(after_in_child=lambda: setattr(_Layer, "lock", threading.RLock()))
