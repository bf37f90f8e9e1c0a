"""Works out how a script ended, for an attempt that is still open at exit. Exit handlers are not told."""

from __future__ import annotations

import builtins
import dis
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from .._core.guard import Guard
from .._core.patches import Patches

_RETURNS = frozenset(code for name, code in dis.opmap.items() if name in ("RETURN_VALUE", "RETURN_CONST"))


class ExitWatch:
    """Notes the code given to `sys.exit`, `exit` or `quit`, and whether the script ran to its last line.

    It sees no code for `raise SystemExit`, or for `sys.exit(main())`, which looks the function up too early.
    Those codes reach the journal after the process, through `_journal/exit_code.py`: too late for an alert.
    """

    def __init__(self, guard: Guard) -> None:
        self._last_exit: SystemExit | None = None
        self._script = None
        if threading.current_thread() is threading.main_thread():
            *_, (self._script, _) = traceback.walk_stack(sys._getframe())
        self._patches = Patches(guard)
        for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if hasattr(module, name):
                self._patches.wrap(module, name, self._noting, f"Calls of `{name}` are not seen.")

    def ending(self) -> SystemExit | None:
        """Give the exit that the script has made, or None if its code is unknown."""
        script = self._script
        if script is not None and script.f_code.co_code[script.f_lasti] in _RETURNS:
            return SystemExit(0)  # so any exit that was noted has been caught
        return self._last_exit

    def remove(self) -> None:
        self._patches.undo()
        self._script = None

    def _noting(self, leave: Callable[..., Any]) -> Callable[..., Any]:
        def exit(*args: Any, **kwargs: Any) -> Any:
            try:
                return leave(*args, **kwargs)
            except SystemExit as leaving:
                if threading.current_thread() is threading.main_thread():
                    self._last_exit = SystemExit(leaving.code)  # a copy, which holds no frames
                raise

        return exit


def at_end_of_child(close: Callable[[BaseException | None], object], priority: int) -> Callable[[], object]:
    """Have a child of `multiprocessing` call `close` with its error as it ends. Give what cancels that.

    Before Python 3.12, a forked child runs no exit handlers. Calls of higher priority come first.
    """
    if (
        multiprocessing := sys.modules.get("multiprocessing")
    ) is None or not multiprocessing.parent_process():
        return lambda: None
    from multiprocessing.util import Finalize

    return Finalize(None, lambda: close(_error_of_child()), exitpriority=priority).cancel


def _error_of_child() -> BaseException | None:
    """Give the error in flight, from behind the exit code that `torch.multiprocessing.spawn` makes of it."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit) and error.code and isinstance(error.__context__, Exception):
        return error.__context__
    return error
