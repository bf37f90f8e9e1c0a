"""Writes the report as lines for a terminal."""
