import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from telemetry_callbacks import load_report
from telemetry_callbacks._cli import main

RUN = "telemetry/run"


@pytest.fixture(scope="session")
def job_server():
    command = [sys.executable, "-m", "tests.session.traces.jobs"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Freed memory goes back to the system, so that a write to it is a crash.
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "16384"}
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], env=env, **options) as server:
        yield server


class LiveJob:
    """A real process that trains in the test's folder."""

    def __init__(self, server, capsys):
        self._server, self._capsys, self.pid = server, capsys, None

    def start(self, name):
        print(json.dumps([name, os.getcwd()]), file=self._server.stdin, flush=True)
        self.pid = int(self._server.stdout.readline())
        self.wait_for("ready")

    def wait_for(self, pattern, pid=None):
        deadline = time.monotonic() + 60
        while not list(Path().glob(pattern)):
            assert time.monotonic() < deadline and psutil.pid_exists(pid or self.pid), Path("log").read_text()
            time.sleep(0.02)

    def profile(self, *flags, refused=False, timeout=("--timeout", "30")):
        """The command's JSON, or its refusal."""
        code = main(["profile", RUN, "--json", *timeout, *flags])
        out, err = self._capsys.readouterr()
        assert code == (2 if refused else 0), (err, Path("log").read_text())
        assert not Path(RUN, "trace-request.json").exists()
        return err if refused else json.loads(out)

    def finish(self, expect=0):
        """End the job, and give its report."""
        Path("stop").touch()
        code, self.pid = int(self._server.stdout.readline()), None
        assert code == expect, Path("log").read_text()
        assert not list(Path("tmp").glob("telemetry-*"))
        return load_report(RUN).to_dict()

    def kill(self):
        if self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._server.stdout.readline()
            self.pid = None


@pytest.fixture
def job(job_server, capsys):
    live = LiveJob(job_server, capsys)
    yield live
    live.kill()
