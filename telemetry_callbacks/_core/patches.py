"""The one way in which a framework's objects are changed, and changed back."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from .guard import Guard

Wrapper = Callable[[Any], Callable[..., Any]]  # takes the original, and gives what is called in its place
_ABSENT = object()


class Patches:
    """Undone in reverse order by `undo`, or at the end of a `with` block."""

    def __init__(self, guard: Guard | None = None) -> None:
        self._guard = guard or Guard()
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def wrap(self, target: Any, name: str, wrapper: Wrapper, otherwise: str) -> bool:
        """Wrap a method of one instance, or of a class. If there is none, `otherwise` goes into the notes.

        `target` may be None, for an owner that could not be found.
        """
        original = getattr(target, name, None)
        is_special = name.startswith("__")
        if target is None or not callable(original) or not (is_special or hasattr(target, "__dict__")):
            self._guard.note(otherwise)
            return False
        replacement = wrapper(original)
        with contextlib.suppress(AttributeError):
            replacement.__wrapped__ = original  # type: ignore[attr-defined]
        if isinstance(target, type):
            self._replace_on_class(target, name, replacement)
        elif is_special:
            # Python looks these up on the class, so the instance gets a class of its own.
            kind = type(target)
            target.__class__ = type(kind.__name__, (kind,), {name: staticmethod(replacement)})
            self.on_undo(lambda: setattr(target, "__class__", kind))
        else:
            self.shadow(target, name, replacement)
        return True

    def shadow(self, target: object, name: str, replacement: object) -> None:
        """Hide an attribute on one instance, past any `__setattr__` that would track or save it.

        A pickle or deep copy of the instance is made without the replacement.
        """
        attributes: dict[str, Any] = vars(target)
        if not isinstance(attributes.get("__getstate__"), _CleanState):
            self._replace(attributes, "__getstate__", _CleanState(target))
        attributes["__getstate__"].originals.setdefault(name, attributes.get(name, _ABSENT))
        self._replace(attributes, name, replacement)

    def on_undo(self, action: Callable[[], object]) -> None:
        """For a hook or listener that the framework has its own way to add and remove."""
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            with self._guard("Undoing a patch"):
                self._undo.pop()()

    def _replace(self, attributes: dict[str, Any], name: str, replacement: object) -> None:
        previous = attributes.get(name, _ABSENT)
        attributes[name] = replacement

        def restore() -> None:
            # Somebody who replaced it after us keeps their version.
            if attributes.get(name) is replacement:
                _put(attributes, name, previous)

        self._undo.append(restore)

    def _replace_on_class(self, kind: type, name: str, replacement: object) -> None:
        previous = vars(kind).get(name, _ABSENT)
        setattr(kind, name, replacement)

        def restore() -> None:
            if vars(kind).get(name) is replacement:
                delattr(kind, name) if previous is _ABSENT else setattr(kind, name, previous)

        self._undo.append(restore)


def around(before: Callable[[], object] | None = None, after: Callable[[], object] | None = None) -> Wrapper:
    """A wrapper for `Patches.wrap`. `after` is left out if the call raises."""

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


def wrap_for_good(target: Any, name: str, choose: Callable[[Any, Any], Callable[..., Any]]) -> None:
    """For a method that runs before any hook, so that its patch cannot wait for a fit or end with one.

    At each call, `choose(target, original)` gives what to run. A second patch with the same one does nothing.
    """
    if hasattr(target, name) and getattr(vars(target).get(name), "choose", None) != choose:
        Patches().shadow(target, name, _Lasting(target, name, choose))


class _Lasting:
    def __init__(self, target: Any, name: str, choose: Callable[[Any, Any], Callable[..., Any]]) -> None:
        self.choose, self._name, self._hidden = choose, name, vars(target).get(name)
        self._target = weakref.ref(target)  # so that `del` still frees the target's memory at once

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target = self._target()
        original = self._hidden or getattr(type(target), self._name).__get__(target)
        return self.choose(target, original)(*args, **kwargs)


class _CleanState:
    """Stands in for an instance's `__getstate__`."""

    def __init__(self, target: object) -> None:
        self._target = weakref.ref(target)  # a cycle would keep a dropped model's memory in use
        self.originals = {"__getstate__": vars(target).get("__getstate__", _ABSENT)}

    def __call__(self) -> Any:
        target = self._target()
        state = getattr(type(target), "__getstate__", vars)(target)
        if isinstance(state, dict):
            state = dict(state)
            for name in self.originals.keys() & state.keys():
                _put(state, name, self.originals[name])
        return state


def _put(attributes: dict[str, Any], name: str, value: object) -> None:
    if value is _ABSENT:
        del attributes[name]
    else:
        attributes[name] = value
