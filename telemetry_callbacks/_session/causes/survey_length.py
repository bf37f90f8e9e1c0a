"""Decides how many looks a survey needs. It stops as soon as more of them would change no answer."""

from __future__ import annotations

import math

from ..._report.step_breakdown import BLAMED_SECONDS, BLAMED_SHARE, SMALL_MODEL_SHARE
from .survey_tally import FEWEST_LOOKS, SurveyTally

# The looks so far are judged at each of these counts. The later ones are for a step with a suspect.
_CHECKS = (16, 24, 32, 48, 64, 88, 120, 160, 200, 280, 400, 1000, 2000)
_IN_A_TINY_STEP, _ON_A_CPU, _ON_A_DEVICE = 32, 48, 64  # the fewest; NVML needs time for its readings
_TO_SETTLE = 200  # by then a share near a threshold is taken as it is
_WITHOUT_A_SUSPECT = 400  # the most
_FEWEST_SUSPECT_LOOKS = 4
_DEVIATIONS = 2.2
# A line may show at only so much of its true share: in the first few looks, and later.
_EARLY_DOUBT, _LATE_DOUBT = 0.35, 0.7
# The standard error of the host's share that will do. A device's idle time is worth more.
_ERROR_ON_A_CPU, _ERROR_ON_A_DEVICE = 0.05, 0.025


def is_too_small_to_mend(step_seconds: float) -> bool:
    """Whether a step is so short that no line in it could be blamed."""
    return step_seconds < BLAMED_SECONDS


class SurveyLength:
    """Judges a survey's looks as they come: whether a finding is likely, and whether they are enough."""

    def __init__(self, tally: SurveyTally, step_seconds: float) -> None:
        self.has_suspect = self.is_enough = False
        self._tally, self._step_seconds = tally, step_seconds
        self._checks = list(_CHECKS)

    def update(self, taken: int) -> None:
        """Judge the looks if that is due. `taken` also counts those that fell outside the steps."""
        count = max(len(self._tally.looks), taken // 2)
        if self._checks and count >= self._checks[0]:
            self.is_enough = self._judge(self._checks.pop(0)) or not self._checks

    def _judge(self, count: int) -> bool:
        tally = self._tally
        on_device = tally.method == "cuda"
        if is_too_small_to_mend(self._step_seconds):
            return len(tally.looks) >= (_ON_A_DEVICE if on_device else _IN_A_TINY_STEP) or count >= _TO_SETTLE
        in_parts = sum(look.in_part for look in tally.looks)
        if in_parts and len(tally.looks) - in_parts < FEWEST_LOOKS and count < _WITHOUT_A_SUSPECT:
            return False  # one rollout can hold all looks so far, and says nothing of the rest of the step
        looks = max(1, len(tally.looks))
        blamed_from = max(BLAMED_SHARE, BLAMED_SECONDS / self._step_seconds)
        suspect = tally.suspect_share(_LATE_DOUBT)
        is_settled = count >= _TO_SETTLE
        self.has_suspect = suspect * looks >= _FEWEST_SUSPECT_LOOKS and suspect > blamed_from / (
            1 + is_settled
        )
        if self.has_suspect:
            return count >= _CHECKS[-1 if on_device else -2]
        host = tally.host_share()
        error = _error(host, looks)
        if count < (_ON_A_DEVICE if on_device else _ON_A_CPU):
            return False
        if error > (_ERROR_ON_A_DEVICE if on_device else _ERROR_ON_A_CPU):
            return count >= _WITHOUT_A_SUSPECT
        is_cleared = (
            tally.suspect_share(_EARLY_DOUBT) + _DEVIATIONS * _error(blamed_from, looks) <= blamed_from
        )
        return is_settled or (is_cleared and abs(host - SMALL_MODEL_SHARE) > _DEVIATIONS * error)


def _error(share: float, looks: int) -> float:
    return math.sqrt(share * (1 - share) / looks)
