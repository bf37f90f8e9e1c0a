"""How often a job gets the background work that can wait."""

_LONGEST_PAUSE_SECONDS = 5.0
_SHARE_OF_AGE = 1 / 4


def unhurried_pause(age_seconds: float) -> float:
    """Give the seconds that such work may wait in an attempt of this age.

    Each time a thread wakes, it takes the GIL from training and runs on cold caches, whatever it has to do.
    A young job waits little, as somebody is likely to be watching it.
    """
    return min(_LONGEST_PAUSE_SECONDS, age_seconds * _SHARE_OF_AGE)
