"""Runs the command line, as `python -m telemetry_callbacks`."""

import sys

from telemetry_callbacks._cli import main

if __name__ == "__main__":
    sys.exit(main())
