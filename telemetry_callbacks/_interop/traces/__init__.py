"""Reads the Chrome traces that torch's and JAX's profilers write, with neither of them and without NumPy.

`decoding` turns a file into events, `trace` sorts them by device and thread, and `summary` adds them up.
Times are microseconds until `summary` gives seconds.
"""
