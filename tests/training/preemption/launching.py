"""Runs the real launchers, without paying for each rank's imports where that can be avoided."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.forking import fork
from tests.support.processes import free_port

SCRIPT = str(Path(__file__).with_name("soak_job.py"))


def launch(launcher, is_cold):
    """Becomes the launcher. Unless `is_cold`, its ranks are forks of this process."""
    if not is_cold:
        subprocess.Popen._execute_child = _forking(subprocess.Popen._execute_child)
    port = str(free_port())
    if launcher == "torchrun":
        from torch.distributed import run

        address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
        run.main(["--nproc-per-node=2", *address, SCRIPT])
    elif launcher.startswith("accelerate"):
        from accelerate.commands import launch as command

        ranks = (
            ["--num_processes=1"] if launcher == "accelerate-alone" else ["--num_processes=2", "--multi_gpu"]
        )
        address = ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
        command.launch_command(command.launch_command_parser().parse_args([*ranks, *address, SCRIPT]))
    else:
        _run_script()


def _run_script():
    sys.argv = [SCRIPT]
    runpy.run_path(SCRIPT, run_name="__main__")


def _forking(execute):
    """Makes `Popen` fork, and not also `exec`, for the job's script. The launcher's own code is unchanged."""

    def execute_child(popen, args, *rest):
        if SCRIPT not in args:
            return execute(popen, args, *rest)
        names = execute.__code__.co_varnames[2 : execute.__code__.co_argcount]
        given = dict(zip(names, rest, strict=True))
        popen.pid, popen._child_created = fork(_become_script, given), True
        pipes = [
            given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        ]
        return popen._close_pipe_fds(*pipes)

    return execute_child


def _become_script(given):
    if given["start_new_session"]:
        os.setsid()
    for source, target in ((given["c2pwrite"], 1), (given["errwrite"], 2)):
        if source != -1:
            os.dup2(source, target)
    if given["env"] is not None:
        os.environ.clear()
        os.environ.update(given["env"])
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    _run_script()
