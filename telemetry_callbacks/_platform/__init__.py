"""Reaches what a job runs on: its devices and host (`probes`), and its other ranks (`ranks`, `timers`)."""
