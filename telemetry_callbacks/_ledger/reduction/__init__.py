"""Reduces every rank's records to the job's: means, waits and stragglers."""
