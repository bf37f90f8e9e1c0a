"""Starts the watch for frameworks, and then runs the `sitecustomize` that this one hides, if there is one.

Any Python that a job happens to call reads this file, so it keeps to the syntax that all of them know.
"""

import os
import sys

if sys.version_info[:2] >= (3, 7) and os.environ.get("TELEMETRY_AUTO") == "1":
    import _telemetry_autostart  # type: ignore[import-not-found]

    _telemetry_autostart.watch_imports()
    _telemetry_autostart.warn_if_package_is_missing()

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError:
    # Python's start-up treats this error as it would have without us: no such module is no fault.
    sys.modules["sitecustomize"] = _ours
    raise
