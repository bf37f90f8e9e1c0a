"""Named timers, reduced across ranks."""

from .tap import TimerCut, TimerTap
from .timer import Timer
from .timers import Timers, callback_timers

__all__ = ["Timer", "TimerCut", "TimerTap", "Timers", "callback_timers"]
