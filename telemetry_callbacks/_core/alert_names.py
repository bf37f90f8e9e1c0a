"""The names of the events that are alerts: problems that someone should hear of while the job runs.

An event reaches sinks as `Record(kind="event", values={"name": ..., "message": ...})`. Events with
other names, such as `loss_spike` or `failed_save`, are recorded and shown, but alert nobody.
"""

from __future__ import annotations

from typing import Final

HANG: Final = "hang"
HANG_RANKS: Final = "hang_ranks"
NON_FINITE_LOSS: Final = "non_finite_loss"
STRAGGLER: Final = "straggler"
SLOWDOWN: Final = "slowdown"
STARVED_INPUT: Final = "starved_input"
MEMORY_RUNNING_OUT: Final = "memory_running_out"
FAILURE: Final = "failure"
RESTART: Final = "restart"
CRASH_LOOP: Final = "crash_loop"
PREEMPTION: Final = "preemption"

FINITE_LOSS: Final = "finite_loss"
LOSS_SPIKE: Final = "loss_spike"
SLOW_PHASE: Final = "slow_phase"
SUSPENSION: Final = "suspension"
FAILED_SAVE: Final = "failed_save"
TRACE: Final = "trace"  # its detail is the file, inside the run's folder

ALERTS: Final = frozenset(
    {
        HANG,
        HANG_RANKS,
        NON_FINITE_LOSS,
        STRAGGLER,
        SLOWDOWN,
        STARVED_INPUT,
        MEMORY_RUNNING_OUT,
        FAILURE,
        RESTART,
        CRASH_LOOP,
        PREEMPTION,
    }
)
