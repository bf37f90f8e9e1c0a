"""Runs each case that is named on standard input in a process of its own, forked after the case's imports."""

import importlib
import os
import sys
import traceback
from pathlib import Path

import psutil

from tests.support.forking import exit_code, fork
from tests.training.preemption import running

SECONDS = 240


def run(case, folder):
    os.chdir(folder)
    try:
        case()
    except BaseException:
        Path("failure").write_text(traceback.format_exc() + running.logs())
        raise
    finally:
        for child in psutil.Process().children(recursive=True):
            child.kill()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # imports print too
    for line in sys.stdin:
        module, name, folder = line.rstrip("\n").split(" ", 2)
        case = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        print(exit_code(fork(run, case, folder), SECONDS), file=answers, flush=True)
