"""Starts Python processes as forks of a server that has imported the frameworks, which saves seconds each.

In a test that is marked `warm`, a `subprocess.Popen` of this Python gives such a fork. It has the arguments,
environment, folder and pipes that were asked for, is a child of the caller, and ends as a script does. It
imports this library afresh. Under `make soak`, and on any system but Linux, processes start in the usual way.
"""

import contextlib
import ctypes
import functools
import importlib
import json
import os
import runpy
import socket
import subprocess
import sys
import threading

from tests.support.repeats import IS_SOAK

# Lightning and Keras read variables as they load, so only what they import is here.
_TORCH = ("torch", "torch._dynamo", "torch.distributed.run")
MODULES = {
    "torch": _TORCH,
    "trainers": (*_TORCH, "torchmetrics", "transformers.trainer", "s3fs"),
    "keras": (*_TORCH, "jax", "scipy.signal", "tensorflow"),
}
_IS_ON = sys.platform == "linux" and not IS_SOAK
_ENVIRONMENT = dict(os.environ)  # before any test changes it
_SET_CHILD_SUBREAPER = 36
_execute_child = subprocess.Popen._execute_child


@contextlib.contextmanager
def warm_starts(kind, launches=False):
    """`kind` is a key of `MODULES`. With `launches`, the ranks that a process launches start warm too."""
    if _IS_ON:
        subprocess.Popen._execute_child = _starting_through(functools.partial(_server, kind), launches)
    try:
        yield
    finally:
        subprocess.Popen._execute_child = _execute_child


@functools.cache
def _server(kind):
    """Start a server, and give the connection to it. It ends when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-m", __name__, str(theirs.fileno()), *MODULES[kind]]
    with theirs:
        theirs.set_inheritable(True)
        no_output = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1)]
        os.posix_spawn(sys.executable, command, _ENVIRONMENT, file_actions=no_output)
    return ours


def _starting_through(connection, launches):
    names = _execute_child.__code__.co_varnames[1 : _execute_child.__code__.co_argcount]

    def execute_child(popen, *values):
        given = dict(zip(names, values, strict=True))
        # The library starts its own children from other threads, and they stay as they are.
        is_plain = threading.current_thread() is threading.main_thread() and not given["pass_fds"]
        if given["args"][0] != sys.executable or not is_plain:
            return _execute_child(popen, *values)
        request = {
            "arguments": [os.fspath(each) for each in given["args"][1:] if each != "-u"],
            "environment": dict(given["env"] or os.environ),
            "folder": os.path.abspath(given["cwd"] or "."),
            "new_session": given["start_new_session"],
            "launches": launches,
        }
        pipes = [
            given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        ]
        streams = [own if end == -1 else end for own, end in enumerate((pipes[0], pipes[3], pipes[5]))]
        popen.pid, popen._child_created = _ask(connection(), request, streams), True
        return popen._close_pipe_fds(*pipes)

    return execute_child


def _ask(connection, request, streams):
    """Have the server fork a process, and give its pid. The server orphans it, and we adopt it."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        socket.send_fds(connection, [json.dumps(request).encode()], streams)
        pid = int(connection.recv(32))
        connection.recv(32)  # once the process between has gone
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    return pid


def _serve(connection):
    """Fork for each request. It returns only in a fork, with the request that this one is to run."""
    while True:
        message, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
        if not message:
            os._exit(0)
        if (between := os.fork()) == 0:
            parent = os.getpid()
            if pid := os.fork():
                connection.send(b"%d" % pid)
                os._exit(0)
            while os.getppid() == parent:
                os.sched_yield()
            connection.close()
            return json.loads(message), streams
        os.waitpid(between, 0)
        connection.send(b"orphaned")
        for stream in streams:
            os.close(stream)


def _become(request, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if request["new_session"]:
        os.setsid()
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])


def _run(first, *rest):
    """Do what Python does with these arguments."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.path[:1] = [os.getcwd() if first in ("-c", "-m") else os.path.dirname(os.path.abspath(first)), *paths]
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        main = sys.modules["__main__"] = type(sys)("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


def main(descriptor, *modules):
    sys.path[0] = os.devnull  # not the folder of the test that happened to come first
    sys.modules["keras"] = None  # TensorFlow would import it, which fixes its backend
    for name in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    del sys.modules["keras"]
    request, streams = _serve(socket.socket(fileno=int(descriptor)))
    if request["launches"]:
        # Only an ancestor of a server can adopt its forks, so a launcher gets a server of its own.
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            theirs.close()
            subprocess.Popen._execute_child = _starting_through(lambda: ours, launches=False)
        else:
            for descriptor in (ours.detach(), *streams):
                os.close(descriptor)
            request, streams = _serve(theirs)
    _become(request, streams)
    _run(*request["arguments"])


if __name__ == "__main__":
    main(*sys.argv[1:])
