"""Turns one rank's clock readings into its journal records."""
