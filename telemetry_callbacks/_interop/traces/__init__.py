"""Reads the Chrome traces that torch's and JAX's profilers write, with neither of them and without NumPy.

`decoding` turns a file into events, `trace` sorts them by device and thread, and `summary` adds them up.
Times are microseconds until `summary` gives seconds.
"""

# A job that has to stop its trace between two step ends puts a span of this name into the open step.
UNFINISHED_STEP = "ProfilerStep#unfinished"
# One that makes several steps in a call puts this, with their number, into the span of the first.
SEVERAL_STEPS = "StepsInThisCall#"
