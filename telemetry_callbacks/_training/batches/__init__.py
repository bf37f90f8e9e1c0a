"""Counts the samples and tokens in a batch, and keeps where each count came from."""
