"""Starts the watch for frameworks where this folder is not on PYTHONPATH. The `.pth` file imports it.

The wheel has both at its top. Importing the watch through the package would slow every Python's start.
"""

import os
import sys
from importlib.machinery import PathFinder

_package = PathFinder.find_spec("telemetry_callbacks")
if _package is not None and _package.origin is not None:
    sys.path.append(os.path.join(os.path.dirname(_package.origin), "_cli", "run", "startup"))
    try:
        __import__("_telemetry_autostart").watch_imports()
    finally:
        sys.path.pop()
