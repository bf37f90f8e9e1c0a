"""Stands in for `doctor`'s child process, with two simulated GPUs unless they are hidden."""

import os
import sys
from contextlib import nullcontext

from telemetry_callbacks._cli.doctor import child
from telemetry_callbacks._cli.doctor.checks import compiling, survey
from telemetry_callbacks._cli.doctor.results import Verdict
from tests.support.simulated_cuda import simulate

visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
if visible:
    compiling.compilation = lambda bench: Verdict("skipped", "Dynamo cannot trace the simulation.")
    survey.idle_share = lambda bench: Verdict("skipped", "It takes seconds, and has a test of its own.")
with simulate(gpus=len(visible.split(","))) if visible else nullcontext():
    child.main(*sys.argv[1:])
