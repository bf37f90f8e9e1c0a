"""How often a test repeats itself: a few times in the suite, and many under `make soak`."""

import os

IS_SOAK = bool(os.environ.get("SOAK"))


def repeats(usually, in_soak):
    return in_soak if IS_SOAK else usually
