"""The vocabulary that every other part shares, the guard against our own faults, and the way to patch."""
