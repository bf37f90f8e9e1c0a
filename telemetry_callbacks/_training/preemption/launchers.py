"""What a job's launcher does to a notice of preemption, and what the ranks do about that."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

from ..._core.patches import Patches

_SHELLS = frozenset({"sh", "bash", "dash", "ash", "zsh"})
_SET_PARENT_DEATH_SIGNAL, _GET_PARENT_DEATH_SIGNAL = 1, 2  # options of Linux's prctl


def find_obstacle(framework: str) -> str | None:
    """Give the key in `NOTICE_OBSTACLES` that applies to the fit on this thread, if any does."""
    variables = os.environ
    if sys.platform == "win32":
        return "windows"
    if threading.current_thread() is not threading.main_thread():
        return "side_thread"
    if "SM_TRAINING_ENV" in variables:
        return "sagemaker"
    if "SLURM_JOB_ID" in variables and not {"SLURM_STEP_ID", "SLURM_STEPID"} & variables.keys():
        return "slurm_without_srun"
    if "ACCELERATE_MIXED_PRECISION" in variables and _is_child_of_simple_launcher():
        return "accelerate_alone"
    if "KUBERNETES_SERVICE_HOST" in variables and _is_under_a_shell():
        return "shell_entry_point"
    # torchrun passes the signal on, and Lightning's adapter teaches its own spawning parent to.
    is_relayed = framework == "lightning" or "TORCHELASTIC_RUN_ID" in variables
    if not is_relayed and _parent_death_signal() == signal.SIGINT:
        return "spawning_parent"
    return None


def outlive_spawning_parent(patches: Patches) -> None:
    """Make the death of a parent that used `torch.multiprocessing.spawn` a notice, in place of a Ctrl-C."""
    if _parent_death_signal() == signal.SIGINT:
        prctl = ctypes.CDLL(None).prctl
        prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGTERM), 0, 0, 0)
        patches.on_undo(lambda: prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGINT), 0, 0, 0))


def exit_after_parent(seconds: float) -> None:
    """At exit, wait for the parent to go first.

    Under Lightning's `ddp` it is rank zero, which kills itself once it sees a child's exit code.
    """
    parent = os.getppid()

    def wait() -> None:
        deadline = time.monotonic() + seconds
        while os.getppid() == parent and time.monotonic() < deadline:
            time.sleep(0.02)

    atexit.register(wait)


def _parent_death_signal() -> int:
    number = ctypes.c_int(0)
    if sys.platform == "linux" and "torch.multiprocessing" in sys.modules:
        ctypes.CDLL(None).prctl(_GET_PARENT_DEATH_SIGNAL, ctypes.byref(number), 0, 0, 0)
    return number.value


def _is_child_of_simple_launcher() -> bool:
    """Whether `accelerate launch` runs this process alone.

    With several processes, `accelerate launch` leaves the work to torchrun's code, which waits 30 s.
    """
    import psutil

    with contextlib.suppress(psutil.Error):
        words = " ".join(os.path.basename(word) for word in psutil.Process(os.getppid()).cmdline()[:4])
        return "accelerate" in words and "launch" in words and "TORCHELASTIC_RUN_ID" not in os.environ
    return False


def _is_under_a_shell() -> bool:
    """Whether the process descends from a shell that is process 1. A login's shell is not that."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return any(parent.pid == 1 and parent.name() in _SHELLS for parent in psutil.Process().parents())
    return False
