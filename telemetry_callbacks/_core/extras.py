"""Optional packages, checked without importing them."""

from __future__ import annotations

import importlib.util
import sys


def installed(module: str) -> bool:
    """Whether `module` can be imported. For a dotted name, this imports the packages above it."""
    if module in sys.modules:
        spec = getattr(sys.modules[module], "__spec__", None)
    else:
        try:
            spec = importlib.util.find_spec(module)
        except ModuleNotFoundError:  # a package above it is missing
            return False
    # A bare folder is no package, and W&B leaves one named "wandb" in the working directory.
    return spec is not None and spec.origin is not None


def require(module: str, user: str, extra: str) -> None:
    """Raise an `ImportError` that tells `user`, such as a sink, which extra brings `module`."""
    if not installed(module):
        raise ImportError(f'{user} needs the {module} package: pip install "telemetry-callbacks[{extra}]"')
