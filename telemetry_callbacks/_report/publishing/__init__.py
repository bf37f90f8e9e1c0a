"""Turns the ledger into records for sinks."""
