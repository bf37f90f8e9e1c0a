"""Checks `torch.compile` with a planted compiler, so that neither Triton nor a C++ compiler is needed."""

from __future__ import annotations

import time
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from .... import Telemetry
from ..bench import FEATURES, Bench, quiet_options, read_report
from ..results import Figure, Verdict, exactly, judge

_COMPILE_SECONDS = 0.5
_FIRST_COMPILED_STEP = 15  # after the steps whose excess counts as warm-up anyway


def compilation(bench: Bench) -> Verdict:
    """Check that compiling is booked as compilation.

    On a GPU the backward graph compiles on another thread than the forward one.
    """
    graphs = []

    def compiler(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        time.sleep(_COMPILE_SECONDS)
        return make_boxed_func(graph.forward)

    model = torch.nn.Linear(FEATURES, 1).to(bench.torch_device)
    batch = torch.ones(2, FEATURES, device=bench.torch_device)
    backend = aot_autograd(fw_compiler=compiler, bw_compiler=compiler)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    model(batch).square().sum().backward()
    options, truth = quiet_options(), 0.0
    with Telemetry(**options) as telemetry:
        for step in range(25):
            began = time.perf_counter()
            with telemetry.step(step):
                (compiled if step >= _FIRST_COMPILED_STEP else model)(batch).square().sum().backward()
            if step == _FIRST_COMPILED_STEP:
                truth = time.perf_counter() - began
    measured = read_report(options)["seconds"].get("compilation")
    margin = _COMPILE_SECONDS / 2
    return judge(
        "Compiling the forward and the backward graph is booked as compilation.",
        exactly("graphs", 2, len(graphs)),
        Figure("compilation", "seconds", truth, measured, truth - margin, truth + margin),
    )
