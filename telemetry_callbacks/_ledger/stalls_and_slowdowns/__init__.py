"""Learns a step's usual time, and detects the stalls and slowdowns that depart from it."""
