"""Writes and reads a run's record on disk."""
