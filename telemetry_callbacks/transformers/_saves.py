"""Times what the Trainer does with checkpoints outside `_save_checkpoint` and `_load_from_checkpoint`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .._core.categories import CHECKPOINT_RESTORE, CHECKPOINT_SAVE
from .._training import Instrumentation, Training, around


class SaveChores:
    """Times the uploads by callbacks, the last deletion, the wait for the hub, and DeepSpeed's restore."""

    def __init__(
        self,
        training: Training,
        tools: Instrumentation,
        trainer: Any,
        wrap: Callable[..., None],
    ) -> None:
        self._training, self._tools, self._trainer, self._wrap = training, tools, trainer, wrap
        self._saved_step: int | None = None
        self._finishing_ns: int | None = None
        handler = trainer.callback_handler
        uploads = "what callbacks do with a checkpoint counts as `other`"
        wrap(handler, "on_save", tools.timed(CHECKPOINT_SAVE), uploads)
        wrap(handler, "on_save", around(self._note_save), uploads)
        if trainer.args.save_total_limit == 1:
            deleting = "deleting the last checkpoint counts as `other`"
            wrap(handler, "on_log", around(after=self._note_time), deleting)
            wrap(trainer, "_load_best_model", around(after=self._note_time), deleting)
            wrap(handler, "on_train_end", around(self._book_deletion), deleting)
        module, restoring = sys.modules.get("transformers.trainer"), tools.timed(CHECKPOINT_RESTORE)
        wrap(module, "deepspeed_load_checkpoint", restoring, "DeepSpeed's restore counts as preparation")

    def after_last_push(self, end: Callable[[], None]) -> None:
        """Call `end` once the Trainer has waited for the hub, which it does after its last hook."""
        trainer = self._trainer
        if getattr(trainer, "push_in_progress", None) is None or not hasattr(trainer, "_finish_current_push"):
            end()
            return
        waiting = self._tools.timed(CHECKPOINT_SAVE, lambda: self._has_just_saved)
        self._wrap(trainer, "_finish_current_push", lambda wait: around(after=end)(waiting(wait)), "")

    @property
    def _has_just_saved(self) -> bool:
        """Whether the Trainer has saved at the present step.

        Otherwise, time booked as a save would pass for a checkpoint of this step.
        """
        return bool(self._saved_step == self._trainer.state.global_step)

    def _note_save(self) -> None:
        self._saved_step = self._trainer.state.global_step

    def _note_time(self) -> None:
        self._finishing_ns = self._tools.now_ns()

    def _book_deletion(self) -> None:
        """Book the Trainer's last deletion of checkpoints as a save.

        All checkpoints but the best go between the last log, or its loading, and `on_train_end`.
        """
        if self._trainer.state.best_model_checkpoint is not None and self._has_just_saved:
            self._training.enter(CHECKPOINT_SAVE, self._finishing_ns or self._tools.now_ns())
