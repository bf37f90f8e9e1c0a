"""Turns a run's ledger into figures, findings and pages."""
