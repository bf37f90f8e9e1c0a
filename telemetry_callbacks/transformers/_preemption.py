"""`save_on_preemption` in the Trainer: where a fit can stop, its last checkpoint, and the resume from it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .._core.guard import Guard
from .._training import (
    CheckpointFolder,
    Instrumentation,
    LastSave,
    Patches,
    Place,
    Training,
    WeightSample,
    Wrapper,
    around,
    is_unfinished,
)
from ._saves import TrainerSaves

_NAME = "checkpoint-{step}"
_OWED_KEY = "telemetry_callbacks_owed"  # in the Trainer's state: what the saved step had still to do
_UNHEARD = "Transformers has changed, so a notice may save late, or a resume skip an evaluation."


def pass_over_unfinished(trainer: Any, folder: str | os.PathLike[str]) -> None:
    """If a kill has left a checkpoint in `folder` unfinished, keep `trainer.train` from resuming from it.

    The patch holds the trainer, since nothing else does in `Trainer(...).train()`. That leaves its memory
    to the garbage collector, so no trainer gets the patch without need.
    """
    if not any(map(is_unfinished, _checkpoints(os.path.expanduser(folder)))):
        return
    train = trainer.train

    def train_from_a_whole_one(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_whole_checkpoint(trainer, args, kwargs)
        return train(*args, **kwargs)

    Patches().shadow(trainer, "train", train_from_a_whole_one)


def with_whole_checkpoint(trainer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Give the arguments of `train`, with the latest whole checkpoint in place of an unfinished one."""
    given = args[0] if args else kwargs.get("resume_from_checkpoint")
    if not given:
        return args, kwargs
    found = _checkpoints(trainer.args.output_dir if given is True else Path(given).parent)
    chosen = found[-1] if given is True and found else given
    if chosen is True or not is_unfinished(chosen):
        return args, kwargs
    whole = next((str(path) for path in reversed(found) if not is_unfinished(path)), None)
    instead = f"resumes from {os.path.basename(whole)}" if whole else "starts afresh"
    Guard().warn("unfinished", f"{Path(chosen).name} is unfinished, so the fit {instead}.")
    return ((whole, *args[1:]), kwargs) if args else (args, {**kwargs, "resume_from_checkpoint": whole})


def _checkpoints(folder: str | Path) -> list[Path]:
    """List a folder's checkpoints, the earliest first."""
    found = [path for path in Path(folder).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def _users_handler(handler: Any) -> Any:
    """Skip the handler of `enable_jit_checkpoint`, which would save once more, on its own rank alone."""
    return getattr(getattr(handler, "__self__", None), "_original_sigterm_handler", handler)


class TrainerStops:
    """Tells `Training` where the fit is, writes the checkpoint, and does what a resumed step still owes."""

    def __init__(self, training: Training, tools: Instrumentation, trainer: Any, saves: TrainerSaves) -> None:
        self._training, self._tools, self._guard, self._trainer = training, tools, tools.guard, trainer
        self._saves, saves.after_save = saves, self._note_own_save
        self._resumed: dict[str, Any] | None = None  # what the restored checkpoint still owes
        self._due: dict[str, Any] = {}  # in the present call of `_maybe_log_save_evaluate`
        self._log_step: Callable[[], object] = lambda: None
        self._epoch_ended_at: int | None = None  # the step at which the last epoch ended, or the fit began
        self._in_evaluation = self._is_writing = self._has_caught_up = False
        self._saved_step: int | None = None  # by the Trainer itself, in our folder
        self._random_state: Any = None  # before the present fetch or evaluation drew from it
        self._weights: WeightSample | None = None
        self.last_save = LastSave(
            _NAME,
            self._write,
            _users_handler,
            is_possible=lambda: self._weights is None or self._weights.is_unchanged(),
            has_caught_up=lambda: self._has_caught_up,
            is_needed=lambda: not self._has_saved_this_step() or any(self._owed().values()),
            replaces_own=self._has_saved_this_step,
        )

    def begin(self) -> None:
        """Follow the loops, once the fit has begun."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        self._resumed = trainer.state.stateful_callbacks.pop(_OWED_KEY, None)
        self.end_epoch()
        self._wrap(trainer, "get_batch_samples", around(self._start_fetch, self._get_busy))
        self._wrap(trainer.accelerator, "gather", around(self._start_counting_labels))
        self._wrap(trainer, "_maybe_log_save_evaluate", self._ending_the_step)
        self._wrap(trainer, "_evaluate", around(self._start_evaluation, self._end_evaluation))
        self._wrap(trainer, "evaluation_loop", around(self._pause, self._get_busy))
        self._wrap(trainer, "prediction_step", around(lambda: self._pause(Place.EVALUATING)))
        self._wrap(handler, "on_prediction_step", around(after=self._pause))

    def end_epoch(self) -> None:
        self._epoch_ended_at = self._trainer.state.global_step

    def _wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        self._tools.patches.wrap(owner, name, wrapper, _UNHEARD)

    # Places

    def _start_fetch(self) -> None:
        self._random_state = torch.get_rng_state()
        self._training.stop_if_preempted(Place.INPUT)

    def _get_busy(self) -> None:
        self._training.stop_if_preempted(Place.BUSY)

    def _start_counting_labels(self) -> None:
        """End the wait for a training batch, since adding up its labels is a collective."""
        if not self._in_evaluation:
            self._get_busy()

    def _ending_the_step(self, log_save_evaluate: Callable[..., Any]) -> Callable[..., Any]:
        def stop_or_go_on(*args: Any, **kwargs: Any) -> Any:
            control = self._trainer.control

            def log_only() -> None:
                control.should_evaluate = control.should_save = False
                log_save_evaluate(*args, **kwargs)

            self._due = {"evaluate": control.should_evaluate, "save": control.should_save}
            if control.should_evaluate:
                self._due["ignore_keys"] = args[5] if len(args) > 5 else kwargs.get("ignore_keys_for_eval")
            self._log_step, self._random_state = log_only, None
            # Hooks at an epoch's end may need what its steps left in memory, so they run before the stop.
            if control.should_evaluate or not self._owes_epoch_end():
                self._training.stop_if_preempted(Place.STEP_END)
            self._log_step = lambda: None
            result = log_save_evaluate(*args, **kwargs)
            self._due = {}
            return result

        return stop_or_go_on

    def _start_evaluation(self) -> None:
        self._in_evaluation, self._random_state = True, torch.get_rng_state()
        with self._guard("Sampling the weights"):
            self._weights = WeightSample(self._trainer.model)

    def _pause(self, place: Place = Place.PAUSE) -> None:
        if self._in_evaluation:  # not a callback's own, which no resume would repeat
            self._training.stop_if_preempted(place)

    def _end_evaluation(self) -> None:
        self._in_evaluation, self._weights, self._random_state = False, None, None
        self._due = {}

    # The checkpoint

    def _owes_epoch_end(self) -> bool:
        control, epoch = self._trainer.control, float(self._trainer.state.epoch or 0)
        is_over = epoch.is_integer() or control.should_epoch_stop or control.should_training_stop
        return bool(is_over and self._trainer.state.global_step != self._epoch_ended_at)

    def _owed(self) -> dict[str, Any]:
        stops = self._trainer.control.should_training_stop
        return {**self._due, "epoch_end": self._owes_epoch_end(), "stop": stops}

    def _shares_folder(self) -> bool:
        ours = os.path.expanduser(self._tools.options.save_on_preemption or "")
        return bool(os.path.realpath(ours) == os.path.realpath(self._trainer.args.output_dir))

    def _note_own_save(self) -> None:
        if not self._is_writing and self._shares_folder():
            self._saved_step = self._trainer.state.global_step

    def _has_saved_this_step(self) -> bool:
        return bool(self._saved_step == self._trainer.state.global_step)

    def _write(self, path: str) -> None:
        owed = self._owed()
        self._log_step()
        if self._random_state is not None:
            torch.set_rng_state(self._random_state)
        self._save_checkpoint(path, owed, self._trainer._save_checkpoint)

    def _save_checkpoint(self, path: str, owed: dict[str, Any], save: Callable[[Any, None], None]) -> None:
        """Have the Trainer save to `path`, and do nothing else."""
        trainer, state = self._trainer, self._trainer.state
        best = state.best_model_checkpoint

        def keep_best() -> None:  # the Trainer would look for it in the folder that it writes to
            state.best_model_checkpoint = best

        self._is_writing, state.stateful_callbacks[_OWED_KEY] = True, owed
        with Patches(self._guard) as patches:
            patches.shadow(trainer, "_get_output_dir", lambda *_, **__: os.path.dirname(path))
            patches.shadow(trainer, "_push_from_checkpoint", lambda *_: None)  # there is no time for it
            limit, trainer.args.save_total_limit = trainer.args.save_total_limit, None
            patches.on_undo(lambda: setattr(trainer.args, "save_total_limit", limit))
            patches.wrap(state, "save_to_json", around(keep_best), _UNHEARD)
            save(trainer.model_wrapped, None)
        keep_best()
        self._is_writing = False
        del state.stateful_callbacks[_OWED_KEY]

    # The resume

    def catch_up(self) -> None:
        """Evaluate, save and end the epoch, where the saved step was still to do so."""
        owed, self._resumed = self._resumed, None
        if owed is None or not any(owed.values()):
            return
        trainer, control = self._trainer, self._trainer.control
        trainer._load_rng_state(self._saves.resumed_from)
        control.should_evaluate, control.should_save = owed.get("evaluate", False), owed.get("save", False)
        control.should_training_stop, self._epoch_ended_at = owed["stop"], None
        if self._owes_epoch_end() and not owed["epoch_end"]:
            self.end_epoch()  # it had ended before the save
        self._log_save_evaluate(owed.get("ignore_keys"))
        self._has_caught_up = True
        if owed["epoch_end"] or self._owes_epoch_end():
            self.end_epoch()
            # This process ran none of the epoch's steps. A hook that needs one must not end the job.
            with self._guard.outside("Ending the epoch that the preemption had cut short"):
                trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, control)
            self._log_save_evaluate(owed.get("ignore_keys"))
        self.end_epoch()
        random_state = torch.get_rng_state()
        self._wrap(trainer, "_load_rng_state", around(after=lambda: torch.set_rng_state(random_state)))
        if control.should_training_stop:  # the Trainer looks at that only after another step
            self._wrap(trainer, "_run_epoch", lambda _: lambda *args, **kwargs: None)

    def _log_save_evaluate(self, ignore_keys: list[str] | None) -> None:
        trainer = self._trainer
        epoch, trial = int(trainer.state.epoch or 0), getattr(trainer, "_trial", None)
        with Patches(self._guard) as patches:
            if self._shares_folder():
                patches.wrap(trainer, "_save_checkpoint", self._replacing_resumed, _UNHEARD)
            trainer._maybe_log_save_evaluate(
                None, None, trainer.model_wrapped, trial, epoch, ignore_keys, time.time()
            )

    def _replacing_resumed(self, save: Callable[[Any, None], None]) -> Callable[..., None]:
        """Make a `_save_checkpoint` that replaces the resumed checkpoint in one move.

        The Trainer would write over the checkpoint that it resumed from, and a kill would ruin that.
        """

        def save_whole(*_: Any, **__: Any) -> None:
            state, progress = self._trainer.state, self._training.progress
            folder = CheckpointFolder(
                self._trainer.args.output_dir, progress.rank, progress.ranks, self._guard
            )
            name = _NAME.format(step=state.global_step)
            if getattr(state, "best_global_step", None) == state.global_step:
                state.best_model_checkpoint = os.path.join(self._trainer.args.output_dir, name)
            owed = {"epoch_end": self._owes_epoch_end(), "stop": self._trainer.control.should_training_stop}
            folder.save(name, lambda path: self._save_checkpoint(path, owed, save), replaces=True)
            self._saved_step = None if any(owed.values()) else state.global_step

        return save_whole
