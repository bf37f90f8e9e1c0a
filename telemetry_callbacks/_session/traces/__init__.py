"""Traces of a running job: when to take one, what it costs, and what it shows.

The training thread's part, which starts and stops the profiler, is in `_training/tracing.py`.
"""
