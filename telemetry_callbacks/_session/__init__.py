"""Runs an attempt's background work: recording, the journal, other ranks, sampling and the ending."""
