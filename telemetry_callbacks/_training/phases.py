"""Turns the name that a user gives a phase into its category."""

from __future__ import annotations

from msgspec import Struct

from .._core import categories
from .._core.guard import Guard
from .._core.parts import whole_of
from .._core.text import well_formed

BUILTIN_PHASES = frozenset(
    {
        categories.DEVICE_INIT,
        categories.TRAINING_PREPARATION,
        categories.COMPILATION,
        categories.DATA_LOADING,
        categories.CHECKPOINT_SAVE,
        categories.CHECKPOINT_RESTORE,
        categories.EVALUATION,
    }
)
MAX_CUSTOM_PHASES = 100
_MAX_NAME = 200
_UNNAMED = f"{categories.CUSTOM_PREFIX}unnamed"


class UserPhase(Struct, frozen=True):
    """An activity for `Training.enter` that the user has named. The name is not checked yet."""

    name: str
    productive: bool = False  # it is a part of the step, and no category
    includes_waits: bool = False  # as all ranks wait for one thing in it, such as a server


class PhaseNames:
    """Checks the names of the user's phases, gives their categories, and limits their number."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._is_full = False
        self._categories = {name: name for name in BUILTIN_PHASES}

    def part(self, name: str) -> str | None:
        """Give the name under which a productive phase is recorded."""
        if (category := self.category(name)) is None:
            return None
        part = category.removeprefix(categories.CUSTOM_PREFIX).strip("/") or "unnamed"
        # Its timer would be taken for `train/step` or `train/data`.
        return f"your_{part}" if whole_of(part) in ("step", "data") else part

    def category(self, name: str) -> str | None:
        if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME:
            self._guard.warn("phase name", f"A phase's name must be text of 1 to {_MAX_NAME} characters.")
            return None
        if name not in self._categories:
            if self._is_full:
                return _UNNAMED
            if len(self._categories) >= len(BUILTIN_PHASES) + MAX_CUSTOM_PHASES:
                self._is_full = True
                message = f"Over {MAX_CUSTOM_PHASES} phase names were used; the later ones share {_UNNAMED}."
                self._guard.warn("phase names", message)
                return _UNNAMED
            self._categories[name] = categories.CUSTOM_PREFIX + well_formed(name)
        return self._categories[name]
