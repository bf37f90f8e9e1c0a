"""Folds journal records into an account of every second."""
