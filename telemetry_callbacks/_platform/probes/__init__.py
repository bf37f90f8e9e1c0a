"""Readings from devices, hosts and input pipelines."""
