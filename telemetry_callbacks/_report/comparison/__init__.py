"""Compares a run with its baselines."""
