"""When CUPTI is detached after a trace. The profiler is real, and CUDA only says that it is there."""

import os

import pytest
import torch

from telemetry_callbacks._platform.probes.profilers import TorchProfiler


@pytest.mark.parametrize(
    ("cuda", "users_choice", "job_goes_on", "seen_by_torch"),
    [
        ("12.8", None, True, "1"),
        ("13.0", None, True, "1"),
        ("12.4", None, True, None),  # it crashes a job with CUDA graphs
        (None, None, True, None),  # ROCm
        ("12.8", "0", True, "0"),
        ("12.8", None, False, None),  # the job's own profiler, or its exit, may come next
    ],
)
def test_cupti_is_detached_only_where_that_is_safe(
    monkeypatch, cuda, users_choice, job_goes_on, seen_by_torch
):
    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    if users_choice:
        monkeypatch.setenv("TEARDOWN_CUPTI", users_choice)
    profiler, seen, syncs, stop = TorchProfiler(None), [], [], torch.profiler.profile.stop
    profiler.start(stacks=False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: syncs.append(1))
    monkeypatch.setattr(
        torch.profiler.profile,
        "stop",
        lambda self: (seen.append(os.environ.get("TEARDOWN_CUPTI")), stop(self)),
    )
    profiler.stop(".", job_goes_on=job_goes_on)
    assert seen == [seen_by_torch] and bool(syncs) == (seen_by_torch == "1")
    assert os.environ.get("TEARDOWN_CUPTI") == users_choice and os.path.exists("trace.json")
