"""Every reach into Keras's private parts. Tests pin each."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from .._core.categories import CHECKPOINT_RESTORE, CHECKPOINT_SAVE
from .._core.guard import Guard
from .._training import Instrumentation, Patches, around, is_a

# With `evaluate`, the step and the loader, these are the calls that an error nearly always leaves `fit` by.
HOOKS = ("on_train_begin", "on_epoch_begin", "on_train_batch_begin", "on_train_batch_end", "on_epoch_end")
_MAX_DEPTH = 12
_OLDEST_TESTED = (3, 8)


@dataclass
class KerasCall:
    """What Keras tells no callback about the call of `fit` that it is in."""

    frame: FrameType | None = None
    callback_list: Any = None
    epoch_iterator: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def callbacks(self) -> list[Any]:
        return list(_flattened(self.callback_list))


def changed(consequence: str) -> str:
    return f"Keras has changed, so {consequence}."


def why_unsupported(model: Any) -> str | None:
    """Give a warning if `model` is not one of Keras 3, or else None.

    A model of Keras 2, which lives on as `tf_keras`, has other internals.
    """
    keras = sys.modules["keras"]
    if hasattr(keras, "ops") and (model is None or isinstance(model, keras.Model)):
        return None
    return (
        "TelemetryCallback needs Keras 3, and does nothing for this model. Build it with Keras 3's "
        "`import keras`, not with `tf_keras` or TF_USE_LEGACY_KERAS."
    )


def warn_if_old(guard: Guard) -> None:
    """Warn of a Keras that is older than we support.

    Keras may be installed without our extra, and so without its lower bound.
    """
    version = sys.modules["keras"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TESTED:
        guard.warn(
            "old keras",
            f"Keras {version} is older than this callback supports. Measurements may be wrong or missing: "
            "upgrade to 3.8 or newer.",
        )


def find_call(method: str = "fit") -> KerasCall:
    """Find the call of `method` that the present hook is in.

    There is no frame in another of the model's methods, or in a hand-written loop.
    """
    call = KerasCall()
    list_type = sys.modules["keras"].callbacks.CallbackList
    frame = inspect.currentframe()
    for _ in range(_MAX_DEPTH):
        if frame is None or (frame := frame.f_back) is None:
            break
        if not frame.f_globals.get("__name__", "").startswith("keras."):
            continue
        name, variables = frame.f_code.co_name, frame.f_locals
        if isinstance(variables.get("self"), list_type):
            call.callback_list = variables["self"]
        elif name in ("fit", "evaluate", "predict") and name != method:
            break
        elif name == method:
            call.frame, call.epoch_iterator = frame, variables.get("epoch_iterator")
            validating = ("validation_data", "validation_freq", "validation_batch_size", "validation_steps")
            names = ("x", "batch_size", *validating)
            call.arguments = {name: variables.get(name) for name in names}
            break
    return call


def _flattened(callback_list: Any) -> Iterator[Any]:
    for callback in getattr(callback_list, "callbacks", ()):
        if isinstance(callback, type(callback_list)):
            yield from _flattened(callback)
        else:
            yield callback


def unwrapped(model: Any) -> Any:
    return model.module if type(model).__name__ == "DistributedDataParallel" else model


def is_end_of_data(error: BaseException) -> bool:
    tensorflow_errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    return isinstance(error, StopIteration) or (
        isinstance(error, getattr(tensorflow_errors, "OutOfRangeError", ()))
        and sys.modules["keras"].config.backend() == "tensorflow"
    )


def validation_iterator(model: Any) -> Any:
    return getattr(model, "_eval_epoch_iterator", None)


def data_adapter(call: KerasCall) -> Any:
    return getattr(call.epoch_iterator, "data_adapter", None)


def time_checkpoints(
    tools: Instrumentation, model: Any, callbacks: list[Any], note_save: Callable[[], None]
) -> None:
    """Time saves and restores, and call `note_save` after each save of the model."""
    saving, noting = (
        tools.timed(CHECKPOINT_SAVE),
        around(after=note_save),
    )
    unseen = changed("saves count as `other`, and a resume needs a run_name")
    for name in ("save", "save_weights"):
        tools.patches.wrap(model, name, lambda save: noting(saving(save)), unseen)
    saves: list[tuple[Any, str]] = []
    for callback in callbacks:
        if is_a(callback, "BackupAndRestore"):
            saves.append((callback, "_save_model"))  # with its copy of the last backup
        elif is_a(callback, "OrbaxCheckpoint"):
            saves += [(callback, "wait_until_finished"), (callback, "_save_checkpoint")]
    for owner, name in saves:
        otherwise = changed(f"some of {type(owner).__name__}'s saving counts as `other`")
        tools.patches.wrap(owner, name, saving, otherwise)
    restoring = tools.timed(CHECKPOINT_RESTORE)
    tools.patches.wrap(model, "load_weights", restoring, changed("restores are not timed"))


def time_callbacks(
    tools: Instrumentation,
    callbacks: list[Any],
    hooks: Sequence[str] = (*HOOKS, "on_batch_begin", "on_batch_end"),
) -> None:
    """Time the other callbacks' hooks.

    That leaves out those that only pass a call on to their alias, and those of Keras's own history.
    """
    for callback in callbacks:
        if not is_a(callback, "History"):
            tools.hooks.wrap(callback, hooks, "Callback")


def updating_optimizer(model: Any) -> Any:
    """The optimizer inside a `LossScaleOptimizer`, which has the rate and the count."""
    optimizer = getattr(model, "optimizer", None)
    return getattr(optimizer, "inner_optimizer", optimizer)


def scales_loss(model: Any) -> bool:
    """Whether the model scales its loss.

    An update may then be skipped, which the optimizer does not count.
    """
    return getattr(model, "optimizer", None) is not updating_optimizer(model)


def batch_counter(optimizer: Any) -> Any:
    """The variable that schedules follow. Unlike `iterations`, it counts accumulated batches too."""
    return getattr(optimizer, "_iterations", None)


def rate_source(optimizer: Any) -> Any:
    """Give what holds an optimizer's learning rate: a variable, a schedule or a function."""
    return getattr(optimizer, "_learning_rate", None)


def watch_gradients(patches: Patches, optimizer: Any, see: Callable[[list[Any]], object]) -> None:
    """Show `see` each update's gradients: unscaled, averaged over accumulation and not yet clipped."""

    def wrapper(clip: Callable[..., Any]) -> Callable[..., Any]:
        def see_and_clip(grads: list[Any]) -> Any:
            see(grads)
            return clip(grads)

        return see_and_clip

    otherwise = "The optimizer does not show its gradients, so there is no gradient norm."
    patches.wrap(optimizer, "_clip_gradients", wrapper, otherwise)


def stacks_batches() -> bool:
    """Whether Keras stacks the batches of an execution, as it does on JAX since 3.16.

    Before, an execution fetches its batches one by one, between its steps.
    """
    return hasattr(sys.modules.get("keras.src.trainers.data_adapters.data_adapter_utils"), "PartialBatchList")


def logs_so_far(execution: FrameType) -> Any:
    """Give the logs of the last step that an execution of unstacked batches has dispatched, or None."""
    return execution.f_locals.get("outputs") if execution.f_code.co_name == "iterator_step" else None


def is_remainder(batch: Any) -> bool:
    """Whether an execution's batches come as a list.

    On JAX the batches of one execution come stacked, unless they are too few or differ in shape.
    """
    return type(batch).__name__ == "PartialBatchList"


def graph_function(function: Any, steps_per_execution: int) -> Any:
    """The `tf.function` behind `train_function` or `test_function`, or None."""
    step = _captured(function, "one_step_on_data" if steps_per_execution == 1 else "multi_step_on_iterator")
    found = step and inspect.unwrap(step, stop=_counts_traces)
    return found if _counts_traces(found) else None


def fetching_graph(function: Any) -> Any:
    """Give the one graph that fetches a batch and makes its step before Keras 3.16, or None if they are
    apart.
    """
    found = _captured(function, "multi_step_on_iterator")
    return None if found is None or "get_next_as_optional" in function.__code__.co_names else found


def _captured(function: Any, name: str) -> Any:
    if not inspect.isfunction(function) or name not in (names := function.__code__.co_freevars):
        return None
    return (function.__closure__ or ())[names.index(name)].cell_contents


def _counts_traces(function: Any) -> bool:
    return hasattr(function, "experimental_get_tracing_count")
