"""Times the Trainer's saves and restores, and all else that it does with checkpoints."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .._core.categories import CHECKPOINT_RESTORE, CHECKPOINT_SAVE
from .._training import Instrumentation, Job, Training, around, find_frame


class SIGTERMException(Exception):
    """Stands for a preemption that Transformers has handled itself.

    It is never raised: by this name, an attempt's ending is known to be a preemption.
    """


class TrainerSaves:
    """Times saves, restores, uploads by callbacks, the last deletion and the wait for the hub.

    It calls `store_state` before each save.
    """

    def __init__(
        self,
        training: Training,
        tools: Instrumentation,
        trainer: Any,
        wrap: Callable[..., None],
        store_state: Callable[[], None],
    ) -> None:
        self.resumed_from: str | None = None
        self.after_save: Callable[[], None] = lambda: None
        self._training, self._tools, self._trainer, self._wrap = training, tools, trainer, wrap
        self._saved_step: int | None = None
        self._finishing_ns: int | None = None
        self._preemption: SIGTERMException | None = None
        self._tap_saves(store_state)
        self._tap_restores()

    def book_last_deletion(self) -> None:
        """Book the Trainer's last deletion of checkpoints as a save. Call it before `on_train_end`.

        All checkpoints but the best go between the last log, or the loading of the best, and that hook.
        """
        trainer = self._trainer
        has_best = trainer.state.best_model_checkpoint is not None
        if trainer.args.save_total_limit == 1 and has_best and self._has_just_saved():
            self._training.enter(CHECKPOINT_SAVE, self._finishing_ns or self._tools.now_ns())

    def after_last_push(self, end: Callable[[BaseException | None], None]) -> None:
        """Call `end` once the Trainer has waited for the hub, which it does after its last hook."""
        trainer = self._trainer
        if getattr(trainer, "push_in_progress", None) is None or not hasattr(trainer, "_finish_current_push"):
            end(self._preemption)
            return
        waiting = self._tools.timed(CHECKPOINT_SAVE, self._has_just_saved)
        ending = around(after=lambda: end(self._preemption))
        self._wrap(trainer, "_finish_current_push", lambda wait: ending(waiting(wait)), "")

    def _tap_saves(self, store_state: Callable[[], None]) -> None:
        trainer, handler, wrap = self._trainer, self._trainer.callback_handler, self._wrap
        saving, noting = self._tools.timed(CHECKPOINT_SAVE), around(store_state, self._note_save)
        unsaved = "saves count as `other`, and a resume needs run_name to join its run"
        wrap(trainer, "_save_checkpoint", lambda save: saving(noting(save)), unsaved)
        exporting = around(self._note_export)
        unseen = "a callback's own save counts as `other`"
        wrap(trainer, "save_model", lambda save: saving(exporting(save)), unseen)
        wrap(handler, "on_save", saving, "what callbacks do with a checkpoint counts as `other`")
        if trainer.args.save_total_limit == 1:
            deleting = "deleting the last checkpoint counts as `other`"
            wrap(handler, "on_log", around(after=self._note_time), deleting)
        for callback in handler.callbacks:
            if (manager := getattr(callback, "jit_manager", None)) is not None:
                noticing = around(self._note_preemption)
                wrap(manager, "execute_jit_checkpoint", noticing, "a preemption counts as completed")

    def _tap_restores(self) -> None:
        trainer, wrap = self._trainer, self._wrap
        resuming = self._tools.timed(CHECKPOINT_RESTORE, self._note_resume)
        for name in ("_load_optimizer_and_scheduler", "_load_rng_state"):
            wrap(trainer, name, resuming, "a restore is timed only in part")
        restoring, noting = self._tools.timed(CHECKPOINT_RESTORE), around(after=self._note_time)
        untimed = "loading the best model counts as `other`"
        wrap(trainer, "_load_best_model", lambda load: noting(restoring(load)), untimed)
        module = sys.modules.get("transformers.trainer")
        wrap(module, "deepspeed_load_checkpoint", restoring, "DeepSpeed's restore counts as preparation")

    def _has_just_saved(self) -> bool:
        """Whether the Trainer has saved at the present step.

        Otherwise, time booked as a save would pass for a checkpoint of this step.
        """
        return bool(self._saved_step == self._trainer.state.global_step)

    def _note_resume(self, checkpoint: str | None = None, *_: Any, **__: Any) -> bool:
        """Keep the checkpoint's path, and give whether there is one: some versions call with None."""
        self.resumed_from = checkpoint
        return bool(checkpoint)

    def _note_export(self) -> None:
        """Tell the report of a save from which the Trainer cannot resume."""
        is_in_checkpoint = find_frame("_save_checkpoint", lambda owner: owner is self._trainer) is not None
        if self._training.progress.begun and not is_in_checkpoint:
            self._training.begin(Job(0, {"weights_only_saves": True}))

    def _note_save(self) -> None:
        self._saved_step = self._trainer.state.global_step
        self.after_save()

    def _note_preemption(self) -> None:
        self._preemption = SIGTERMException()

    def _note_time(self) -> None:
        self._finishing_ns = self._tools.now_ns()
