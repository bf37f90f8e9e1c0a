"""Starts the child processes that take bulk work off a job."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterable
from typing import IO

# A child lets go of the job's folder and descriptors by itself. Asked to do that, `Popen` would wait for a
# pipe to close, which a loader worker that is forked just then keeps open. Its own process group is out of
# reach of a signal to the job's, whereas a session of its own would undo its low priority.
_PROGRAM = """\
import os
os.chdir(os.sep)
os.closerange(3, 1 << 16)
if hasattr(os, "setpgid"):
    os.setpgid(0, 0)
from {module} import main
main()
"""


def start_child(
    module: str, arguments: Iterable[str], niceness: int, output: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Start a child process that runs a module's `main`."""
    if getattr(sys, "frozen", False):
        raise OSError("This program is not run by a Python that could be started again.")
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    process = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM.format(module=module), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=output or subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        close_fds=False,
        env={**os.environ, "PYTHONPATH": path},
    )
    with contextlib.suppress(OSError, AttributeError):
        os.setpriority(os.PRIO_PROCESS, process.pid, niceness)
    return process
