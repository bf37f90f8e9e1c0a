"""A process has one Keras for life, so the checks in `check_*.py` run in a process for each backend.

There, this module is a pytest plugin, which runs the checks that it is asked for, one at a time.
"""

import ast
import contextlib
import os
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import DEVNULL, STDOUT, Popen

import pytest
from _pytest.runner import runtestprotocol

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("check_*.py"))
BACKENDS = ("jax", "torch", "tensorflow")


def list_checks():
    """Each backend with the name of each check that it has, found without importing Keras."""
    found = []
    for node in (node for path in FILES for node in ast.parse(path.read_text()).body):
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
            limits = [call.args for call in node.decorator_list if ast.unparse(call).startswith("only_on(")]
            backends = [argument.value for argument in limits[0]] if limits else BACKENDS
            found += [(backend, node.name.removeprefix("test_")) for backend in backends]
    return sorted(found, key=lambda check: BACKENDS.index(check[0]))


class Checker:
    """Keeps the process of the backend that was last asked for. `first_on_path` may hold another Keras."""

    def __init__(self, folder, first_on_path=None):
        self._folder, self._backend, self._process = folder, None, None
        self._path = os.pathsep.join(map(str, filter(None, [first_on_path, os.environ["PYTHONPATH"]])))

    def run(self, backend, name):
        if backend != self._backend:
            self._start(backend)
        try:
            self._pipe.send(f"test_{name}")
            reports = self._pipe.recv()
        except BaseException as error:  # it died, or a timeout has left it in the midst of a check
            self.stop()
            if isinstance(error, EOFError | OSError):
                pytest.fail((self._folder / "output").read_text()[-8000:], pytrace=False)
            raise
        assert reports, "no such check"
        if failures := [f"{case}\n{text}" for case, outcome, text in reports if outcome == "failed"]:
            pytest.fail("\n\n".join(failures), pytrace=False)
        if all(outcome == "skipped" for _, outcome, _ in reports):
            pytest.skip(reports[0][2])

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._pipe.close()
        self._backend = self._process = None

    def _start(self, backend):
        self.stop()
        self._pipe, theirs = Pipe()
        settings = {"KERAS_BACKEND": backend, "KERAS_HOME": str(self._folder), "PYTHONPATH": self._path}
        options = ["-p", __name__, "-p", "no:cacheprovider", "--tb=short", f"--basetemp={self._folder}/cases"]
        with theirs, (self._folder / "output").open("w") as output:
            self._process = Popen(
                [sys.executable, "-m", "pytest", *options, *FILES],
                env={**os.environ, **settings, "CHECKER_PIPE": str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                cwd=HERE.parents[1],
                stdin=DEVNULL,
                stdout=output,
                stderr=STDOUT,
            )
        self._backend = backend


def pytest_runtestloop(session):
    pipe = Connection(int(os.environ["CHECKER_PIPE"]))
    if session.testsfailed:
        return None  # pytest's own loop reports the error in collection
    with contextlib.suppress(EOFError):
        while name := pipe.recv():
            items = [item for item in session.items if item.originalname == name]
            pipe.send([outcome for item in items for outcome in _outcomes(item)])
    return True


def _outcomes(item):
    # With the session as the next item, its fixtures stay for the next check.
    for report in runtestprotocol(item, log=False, nextitem=item.session):
        if report.when == "call" or not report.passed:
            yield item.name, report.outcome, report.longreprtext
