"""The table of frameworks, and the checks that run on each. Nothing here imports one."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field

_TRAINING = ("training.time", "training.weights", "training.cost")
_ON_CUDA = (*_TRAINING, "cuda.no_sync")
_STRAGGLERS = ("ranks.ddp_straggler", "ranks.all_reduce_straggler")


@dataclass(frozen=True)
class Suite:
    """The checks on one framework, which run in one child process, or one for each rank.

    A check is given as "module.function" in `checks`.
    """

    name: str
    framework: str  # a module in `frameworks`
    packages: tuple[str, ...]  # "a|b" means either
    on_cpu: tuple[str, ...]
    on_accelerator: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    ranks: int = 1
    sees_every_gpu: bool = False

    def checks(self, device_kind: str) -> dict[str, str]:
        """Give the checks for a kind of device, by the name that the user sees."""
        checks = self.on_cpu if device_kind == "cpu" else self.on_accelerator
        return {f"{self.name}/{device_kind}/{check.partition('.')[2]}": check for check in checks}


def _keras(backend: str, on_accelerator: tuple[str, ...]) -> Suite:
    packages, environment = (backend, "keras"), {"KERAS_BACKEND": backend}
    return Suite(f"keras-{backend}", "keras", packages, _TRAINING, on_accelerator, environment)


SUITES = {
    suite.name: suite
    for suite in (
        Suite("python", "python", (), ("training.time", "training.cost", "runs.restart", "runs.hang")),
        Suite("log-dir", "python", (), ("runs.round_trip",)),
        Suite(
            "torch",
            "torch",
            ("torch",),
            (*_TRAINING, "compiling.compilation"),
            # The first needs a process in which the library has not run yet.
            (
                "cuda.no_other_context",
                *_ON_CUDA,
                *("cuda.values", "cuda.graph_capture", "cuda.hang", "cuda.nvml", "compiling.compilation"),
                "survey.idle_share",  # last, as the profiler can slow a process for good
            ),
            sees_every_gpu=True,
        ),
        Suite("two-ranks", "torch", ("torch",), _STRAGGLERS, _STRAGGLERS, ranks=2, sees_every_gpu=True),
        Suite("lightning", "lightning", ("torch", "lightning|pytorch_lightning"), _TRAINING, _ON_CUDA),
        Suite("transformers", "transformers", ("torch", "transformers", "accelerate"), _TRAINING, _TRAINING),
        _keras("jax", _TRAINING),
        _keras("torch", _ON_CUDA),
        _keras("tensorflow", _TRAINING),
    )
}


def installed(package: str) -> str | None:
    """The first of the alternatives that is installed."""
    return next((name for name in package.split("|") if importlib.util.find_spec(name)), None)
