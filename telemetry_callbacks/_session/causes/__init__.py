"""Finds the code behind a rank's lost time. `docs/causes.md` describes the methods."""
