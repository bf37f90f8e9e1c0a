"""A group of named timers, with the interface of Megatron's and NeMo's."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import msgspec

from ..._core.text import well_formed
from ..ranks.world import detect_world
from . import spread
from .context import Context
from .timer import IdleTimer, Timer

MAX_NAMES = 256
_TOO_MANY = f"There are {MAX_NAMES} timers already. Timers with further names measure nothing."
_LEVELS = (0, 1, 2)
_OPTIONS = ("max", "minmax", "all")

_log = logging.getLogger("telemetry_callbacks.timers")


class Timers:
    """Named timers, reduced across ranks by name.

    Args:
        log_level: 0, 1 or 2. A timer of a higher level does nothing.
        log_option: What the text shows of each timer: `"max"`, `"minmax"`, or `"all"` for every rank.
        timeout_seconds: How long a barrier or gather waits before it names who is missing and goes on.
    """

    def __init__(
        self, log_level: int = 2, log_option: str = "minmax", *, timeout_seconds: float = 60.0
    ) -> None:
        if isinstance(log_level, bool) or log_level not in _LEVELS:
            raise ValueError(f"The timers' log level must be 0, 1 or 2, not {log_level!r}.")
        if log_option not in _OPTIONS:
            raise ValueError(f"The timers' log option must be 'max', 'minmax' or 'all', not {log_option!r}.")
        if not _is_positive(timeout_seconds):
            raise ValueError(f"The timers' timeout must be a positive number, not {timeout_seconds!r}.")
        self._log_level, self._log_option = log_level, log_option
        self._enabled = True
        self._context = Context(float(timeout_seconds))
        self._timers: dict[str, Timer] = {}
        self._user_names = 0
        self._ignored = IdleTimer(self._context, None)
        self._above_level = IdleTimer(
            self._context, f"A timer above log level {log_level} measures nothing, so it cannot be read."
        )

    def __call__(self, name: str, log_level: int | None = None, barrier: bool = False) -> Timer:
        """Give the timer called `name`, made on first use at `log_level` (2 by default).

        With `barrier`, a `with` block on it starts and ends with a barrier.
        """
        timer = self._timers.get(name)
        if timer is None:
            timer = self._create(name, 2 if log_level is None else log_level)
        elif log_level is not None and log_level != timer._level:
            self._context.misuse(
                ValueError, f"Timer {name!r} has log level {timer._level}, not {log_level!r}."
            )
        timer._barrier = barrier
        return timer

    def get_all_timers_string(
        self,
        names: Iterable[str] | None = None,
        normalizer: float = 1.0,
        reset: bool = True,
        barrier: bool = False,
    ) -> str | None:
        """Milliseconds across ranks, divided by `normalizer`, or None if no timer has run.

        Every rank must call this. Without `names` it covers every timer of every rank.
        """
        spreads = self._gather(names, normalizer, reset, barrier, self._log_option == "all")
        return spread.render(spreads, self._log_option, normalizer) if spreads else None

    def log(
        self,
        names: Iterable[str] | None = None,
        rank: int | None = None,
        normalizer: float = 1.0,
        reset: bool = True,
        barrier: bool = False,
    ) -> None:
        """Show `get_all_timers_string` on one rank, the last by default. Every rank must call this.

        The text is logged at INFO where logging is set up to show that, and printed otherwise.
        """
        text = self.get_all_timers_string(names, normalizer, reset, barrier)
        world = detect_world()
        if text is None or world.rank != (world.size - 1 if rank is None else rank):
            return
        if _log.isEnabledFor(logging.INFO) and _log.hasHandlers():
            _log.info("%s", text)
        else:
            print(text, flush=True)

    def write(
        self,
        names: Iterable[str] | None,
        writer: Any,
        iteration: int,
        normalizer: float = 1.0,
        reset: bool = True,
        barrier: bool = False,
    ) -> None:
        """Write each maximum across ranks, in seconds, as `<name>-time` to a TensorBoard writer.

        Every rank must call this; those with nothing to write to pass None. `wandb` works as a writer too.
        """
        if writer is not None and not hasattr(writer, "add_scalar"):
            self.write_to_wandb(names, writer, iteration, normalizer, reset, barrier)
            return
        maxima = self._maxima(names, normalizer, reset, barrier)
        if writer is not None:
            for key, seconds in maxima.items():
                writer.add_scalar(key, seconds, iteration)

    def write_to_wandb(
        self,
        names: Iterable[str] | None,
        writer: Any,
        iteration: int,
        normalizer: float = 1.0,
        reset: bool = True,
        barrier: bool = False,
    ) -> None:
        """Write each maximum across ranks as `write` does, to the `wandb` module or one of its runs."""
        maxima = self._maxima(names, normalizer, reset, barrier)
        if writer is None:
            return
        if not hasattr(writer, "log"):
            self._context.misuse(TypeError, f"Timers cannot be written to a {type(writer).__name__}.")
            return
        for key, seconds in maxima.items():
            writer.log({key: seconds}, iteration)

    def _create(self, name: str, level: int) -> Timer:
        if not self._enabled:
            return self._ignored
        if level not in _LEVELS:
            self._context.misuse(ValueError, f"A timer's log level must be 0, 1 or 2, not {level!r}.")
            return self._ignored
        if level > self._log_level:
            return self._above_level
        if self._user_names >= MAX_NAMES:
            self._context.guard.warn("timer names", _TOO_MANY)
            return self._ignored
        if not isinstance(name, str) or well_formed(name) != name:
            self._context.misuse(TypeError, f"A timer's name must be text, not {name!r}.")
            return self._ignored
        self._user_names += 1
        return self._timers.setdefault(name, Timer(name, level, self._context))

    def _maxima(
        self, names: Iterable[str] | None, normalizer: float, reset: bool, barrier: bool
    ) -> dict[str, float]:
        spreads = self._gather(names, normalizer, reset, barrier, every_rank=False)
        return {f"{name}-time": each.most / normalizer for name, each in spreads.items()}

    def _gather(
        self, names: Iterable[str] | None, normalizer: float, reset: bool, barrier: bool, every_rank: bool
    ) -> dict[str, spread.RankSpread]:
        context = self._context
        if not self._enabled:
            return {}
        if not _is_positive(normalizer):
            context.misuse(ValueError, f"The normalizer must be a positive number, not {normalizer!r}.")
            return {}
        if barrier:
            context.synchronize()
            context.meet("before gather", "The barrier before gathering timers")
        wanted = (
            [names]
            if isinstance(names, str)
            else list(dict.fromkeys(self._timers if names is None else names))
        )
        own = {name: self._timers[name].elapsed(reset) for name in wanted if name in self._timers}
        share = msgspec.msgpack.encode(spread.RankTimes(own, every_rank))
        spreads = spread.decode(
            context.meet("gather", "Gathering timers", None, share, spread.combine).result
        )
        # For a rank that is alone, or came too late to be counted.
        spread.include(spreads, detect_world().rank, own, every_rank)
        return spreads if names is None else {name: spreads[name] for name in wanted if name in spreads}


def callback_timers(log_level: int, log_option: str, timeout_seconds: float, enabled: bool) -> Timers:
    """Make the timers of a callback. They must never end a job, so misuse only warns once."""
    timers = Timers(log_level, log_option, timeout_seconds=timeout_seconds)
    timers._context.forgiving = True
    timers._enabled = enabled
    return timers


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf
