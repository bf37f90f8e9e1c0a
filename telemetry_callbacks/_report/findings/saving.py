"""The one plan for how often to save, which every finding about checkpoints quotes."""

from __future__ import annotations

from ..._core.text import duration
from ..checkpoints import best_saving, longest_interval
from .finding_inputs import FindingInputs

RARER = 10
_CLOSE_ENOUGH = 1.25  # the cost is flat around the best interval
_MOST_SECONDS_UNSAVED = 3600


class SavingPlan:
    """Chooses how often to save, and puts that into advice.

    There must have been a save. `steps` is the interval to use; it equals `present` if that is fine.
    """

    def __init__(self, inputs: FindingInputs) -> None:
        self._case, figures = inputs, inputs.report.checkpoints
        self.present = max(1, figures.interval_steps or 0)
        self._best = figures.advice or best_saving(inputs.account, min_failures=1)
        if self._best:
            wanted = self._best.interval_steps
        else:
            in_time = _MOST_SECONDS_UNSAVED * inputs.spent.steps / max(inputs.spent.stepping, 1e-9)
            wanted = max(
                self.present, min(RARER * self.present, longest_interval(inputs.account), int(in_time))
            )
        differs = max(wanted, self.present) >= _CLOSE_ENOUGH * min(wanted, self.present)
        self.steps: int = wanted if differs else self.present

    def for_costly_saves(self) -> str:
        if self.steps > self.present:
            return self._change()
        return "Do not save less often: failures would cost more than that wins." if self._best else ""

    def for_lost_work(self) -> str:
        if self.steps < self.present:
            return self._change()
        return "Saving more often would cost more than it wins. Make saves cheaper, or failures rarer."

    def _change(self) -> str:
        change = f"{self._spelt(self._case.words.save_every, self.steps)}, in place of {self._in_use()}"
        if not self._best:
            won = 1 - self.present / self.steps
            return f"Saving less often wins {won:.0%} of it, though a crash then loses more: {change}."
        figures = self._case.report.checkpoints
        between = duration(self._best.seconds_between_failures)
        rate = f"a failure every {between}" if figures.advice else f"one failure in {between}"
        text = f"With {rate} and {duration(figures.save_seconds or 0)} a save, the best interval is {change}."
        return text if figures.advice else f"{text} One failure gives only a rough guide."

    def _in_use(self) -> str:
        inputs, words = self._case, self._case.words
        if steps := inputs.setting("checkpoint_every_n_train_steps"):
            return self._spelt(words.saves_every, round(steps))
        if seconds := inputs.setting("checkpoint_interval_seconds"):
            return words.saves_by_time.format(time=duration(seconds))
        seen = self._spelt("every {steps:,} step{s}", self.present)
        if epochs := round(inputs.setting("checkpoint_every_n_epochs") or 0):
            return f"{words.saves_by_epoch.format(epochs=epochs, s='s' * (epochs != 1))} ({seen})"
        return seen

    def _spelt(self, template: str, steps: int) -> str:
        batches = steps * round(self._case.setting("accumulate_grad_batches") or 1)
        return template.format(steps=steps, batches=batches, s="s" * (steps != 1))
