"""What each Python loads as it starts under `run`, which puts this folder on PYTHONPATH.

These files use the standard library alone, since the command's Python may lack the package. The wheel moves
`telemetry_autostart.pth` and `_telemetry_switch.py` to its top, where they work with no PYTHONPATH.
"""
