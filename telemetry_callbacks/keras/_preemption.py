"""`save_on_preemption` in Keras: where a fit can stop, its last checkpoint, and the resume from it."""

from __future__ import annotations

import json
import math
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from typing import Any

from .._core.guard import guarded
from .._journal import storage
from .._training import Instrumentation, LastSave, Place, Training, around, is_a
from . import _internals

_NAME = "step-{step:09d}.keras"
_OWED_MEMBER = "telemetry_callbacks_owed.json"  # in the archive: the epoch whose end was still to come
_UNHEARD = _internals.changed("a notice may wait for a step's end, or save nothing")


class KerasStops:
    """Tells `Training` where the fit is, writes the checkpoint, and does what a resumed epoch still owes.

    `begin_fit` takes the fit's first epoch and its parameters, where work precedes that epoch's hooks.
    """

    def __init__(
        self,
        training: Training,
        tools: Instrumentation,
        model: Any,
        call: _internals.KerasCall,
        begin_fit: Callable[[int, Any], None],
    ) -> None:
        self._training, self._tools, self._guard, self._model = training, tools, tools.guard, model
        self._callback_list, self._callbacks, self._begin_fit = call.callback_list, call.callbacks, begin_fit
        self._arguments: dict[str, Any] | None = call.arguments  # until the first epoch
        self._keras = sys.modules["keras"]
        self._epoch = self._step = 0
        self._logs: Any = None  # of the last batch
        self._is_accumulating = self._epoch_is_over = self._in_validation = self._is_swapped = False
        self._has_caught_up = False
        self._weight: Any = None  # as it was before the present validation
        self.last_save = LastSave(
            _NAME, self._write, is_possible=self._can_save, has_caught_up=lambda: self._has_caught_up
        )
        for owner, name, wrapper in (
            (call.callback_list, "on_epoch_begin", self._starting_an_epoch),
            (call.callback_list, "on_train_batch_end", self._ending_a_batch),
            (call.callback_list, "on_test_begin", around(after=self._start_test)),
            (call.callback_list, "on_test_batch_begin", around(self._start_test_batch)),
            (call.callback_list, "on_test_batch_end", around(after=self._pause)),
            (call.callback_list, "on_test_end", around(self._end_validation)),
            (model, "evaluate", self._validating),
        ):
            tools.patches.wrap(owner, name, wrapper, _UNHEARD)

    def fetching(self, advance: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap the call that gives the next training batch."""

        def fetch() -> Any:
            if not self._epoch_is_over:
                self._training.stop_if_preempted(Place.STEP_END)
                place = Place.ACCUMULATING_INPUT if self._is_accumulating else Place.INPUT
                self._training.stop_if_preempted(place)
            try:
                return advance()
            finally:
                self._get_busy()

        return fetch

    def _get_busy(self) -> None:
        self._training.stop_if_preempted(Place.BUSY)

    def _starting_an_epoch(self, tell_all: Callable[..., Any]) -> Callable[..., Any]:
        def on_epoch_begin(epoch: int, *args: Any, **kwargs: Any) -> Any:
            self._catch_up(epoch)
            self._epoch, self._epoch_is_over = epoch, False
            return tell_all(epoch, *args, **kwargs)

        return on_epoch_begin

    def _ending_a_batch(self, tell_all: Callable[..., Any]) -> Callable[..., Any]:
        def on_train_batch_end(batch: int, logs: Any = None) -> None:
            tell_all(batch, logs)
            step, steps = self._training.progress.step, self._callback_list.params.get("steps")
            self._is_accumulating, self._step, self._logs = step == self._step, step, logs
            # Hooks at an epoch's end may need what its batches left in memory, so they run before the stop.
            self._epoch_is_over = steps is not None and batch + 1 >= steps
            if not self._epoch_is_over:
                self._training.stop_if_preempted(Place.STEP_END)

        return on_train_batch_end

    def _validating(self, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        def validate(*args: Any, **kwargs: Any) -> Any:
            # Not a callback's own `evaluate`, which no resume would repeat.
            if kwargs.get("callbacks") is self._callback_list and self._training.progress.begun:
                self._in_validation, self._weight = True, self._smallest_weight()
                self._training.stop_if_preempted(Place.STEP_END)
            return evaluate(*args, **kwargs)

        return validate

    def _start_test(self) -> None:
        if self._in_validation and self._weight is not None:
            self._is_swapped = self._smallest_weight() != self._weight
        self._pause()

    def _start_test_batch(self) -> None:
        # During a batch, JAX has given the variables' memory away.
        self._pause(Place.BUSY if hasattr(self._model, "jax_state_sync") else Place.EVALUATING)

    def _pause(self, place: Place = Place.PAUSE) -> None:
        if self._in_validation:
            self._training.stop_if_preempted(place)

    def _end_validation(self) -> None:
        self._get_busy()
        self._in_validation = self._is_swapped = False

    def _smallest_weight(self) -> bytes | None:
        """Read a weight, to tell whether a callback swaps them. One that spans hosts cannot be read."""
        weight = min(self._model.trainable_weights, key=lambda each: math.prod(each.shape), default=None)
        if weight is None or not getattr(weight.value, "is_fully_addressable", True):
            return None
        with self._guard("Sampling the weights"):
            return bytes(self._keras.ops.convert_to_numpy(weight).tobytes()[:256])
        return None

    def _can_save(self) -> bool:
        """Whether a checkpoint would hold the weights that are being trained.

        A callback may have swapped the weights for the validation. Only Keras's own is undone.
        """
        return not self._is_swapped or bool(self._averaging_callbacks())

    def _averaging_callbacks(self) -> list[Any]:
        return [callback for callback in self._callbacks if is_a(callback, "SwapEMAWeights")]

    def _write(self, path: str) -> None:
        """Save on every rank, as reading the weights may be a collective. Rank zero's file is kept."""
        if hasattr(self._model, "jax_state_sync"):
            self._model.jax_state_sync()
        for callback in self._averaging_callbacks() if self._is_swapped else ():
            callback.on_test_end()
        is_kept = self._training.progress.rank == 0
        with tempfile.TemporaryDirectory() as scratch:
            # An archive is not written in order, which a mounted bucket may demand.
            draft = path if is_kept and not storage.is_bucket(path) else os.path.join(scratch, "model.keras")
            self._model.save(draft)
            if self._in_validation:
                self._note_owed_epoch(draft)
            if is_kept and draft != path:
                shutil.copyfile(draft, path)

    @guarded
    def _note_owed_epoch(self, archive_path: str) -> None:
        values = {name: self._keras.ops.convert_to_numpy(value) for name, value in (self._logs or {}).items()}
        logs = {name: value.item() for name, value in values.items() if value.size == 1}
        with zipfile.ZipFile(archive_path, "a") as archive:
            archive.writestr(_OWED_MEMBER, json.dumps({"epoch": self._epoch, "logs": logs}))

    @guarded
    def _read_owed_epoch(self) -> Any:
        folder = storage.absolute(self._tools.options.save_on_preemption or "")
        path = os.path.join(folder, _NAME.format(step=self._training.progress.step))
        if not zipfile.is_zipfile(path):
            return None
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read(_OWED_MEMBER)) if _OWED_MEMBER in archive.namelist() else None

    def catch_up_at_the_end(self) -> None:
        """Catch up in a fit that ran no epoch.

        A fit that has all of its epochs may still owe its last validation.
        """
        if self._arguments is not None:
            self._catch_up(self._callback_list.params.get("epochs") or 0)

    def _catch_up(self, first_epoch: int) -> None:
        """Validate and end the epoch before `first_epoch`, if a preemption came before it could."""
        arguments, self._arguments = self._arguments, None
        if arguments is None:
            return
        self._begin_fit(first_epoch, self._callback_list.params)
        self._step, owed = self._training.progress.step, self._read_owed_epoch()
        if not owed or owed["epoch"] != first_epoch - 1 or arguments.get("validation_data") is None:
            return
        self._epoch, self._logs = owed["epoch"], owed["logs"]
        inputs, targets, weights = self._keras.utils.unpack_x_y_sample_weight(arguments["validation_data"])
        results = self._model.evaluate(
            inputs,
            targets,
            sample_weight=weights,
            batch_size=arguments["validation_batch_size"] or arguments["batch_size"],
            steps=arguments["validation_steps"],
            callbacks=self._callback_list,
            return_dict=True,
        )
        logs = owed["logs"] | {f"val_{name}": value for name, value in results.items()}
        self._model.reset_metrics()
        self._has_caught_up = True
        for callback in self._callbacks:
            # This process ran none of the epoch's batches. A hook that needs one must not end the job.
            with self._guard.outside("Ending the epoch that the preemption had cut short"):
                callback.on_epoch_end(owed["epoch"], logs)
