"""Each check that passes on the simulated device fails there once its fault is put into the library."""

from contextlib import nullcontext

import pytest
import torch

from telemetry_callbacks._cli.doctor import child
from telemetry_callbacks._cli.doctor.bench import Bench
from telemetry_callbacks._cli.doctor.checks import cuda, training
from telemetry_callbacks._cli.doctor.frameworks import torch as framework
from telemetry_callbacks._platform.probes import cuda as access
from telemetry_callbacks._platform.probes.cuda import Gpu
from tests.support.simulated_cuda import simulate

mark = Gpu.mark


def syncing(gpu):
    gpu.synchronize()
    return mark(gpu)


def drawing_a_number(gpu):
    torch.rand(1)
    return mark(gpu)


@pytest.mark.parametrize(
    ("check", "owner", "name", "fault", "reason"),
    [
        (cuda.no_other_context, Gpu, "entered", lambda gpu: nullcontext(), "context on GPU 0"),
        (cuda.graph_capture, access, "_capture_mode_exchanger", lambda: abs, "during capture"),
        (cuda.no_sync, Gpu, "mark", syncing, "waits for the GPU with the library"),
        (cuda.values, Gpu, "mark", lambda gpu: None, "mean loss"),
        (training.time, Gpu, "mark", lambda gpu: None, "compute in a step"),
        (training.weights, Gpu, "mark", drawing_a_number, "weights differ"),
    ],
)
def test_a_fault_is_found(monkeypatch, check, owner, name, fault, reason):
    monkeypatch.delenv("TELEMETRY_CALLBACKS_STRICT")
    with simulate(), monkeypatch.context() as patch:
        patch.setattr(owner, name, fault)
        verdict = child._try(check, Bench(framework.train, framework.find_device()))
    assert verdict.status == "failed" and reason in verdict.reason
