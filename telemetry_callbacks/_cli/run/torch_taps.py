"""The patches and hooks through which `TorchLoop` follows a script that calls nothing of ours.

They do next to nothing until the main thread has made an optimizer and then fetches, goes backward or
steps. So a launcher, a worker or a script that only predicts starts no run, and loads no more than this.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..._core import clock
from ..._core.categories import CHECKPOINT_RESTORE, CHECKPOINT_SAVE
from ..._core.guard import Guard
from ..._core.patches import Patches, Wrapper
from ..._session.exit_watch import ExitWatch
from .torch_states import holds_weights, writes_a_checkpoint

if TYPE_CHECKING:
    from ..._training.torch_loop import TorchLoop

_Call = Callable[..., Any]


class TorchTaps:
    """Patches torch and its relatives, and passes their calls on to a `TorchLoop`.

    There is one for the process. Each `tap_` method takes the module that has just been imported.
    """

    def __init__(self, patches: Patches, guard: Guard) -> None:
        self._patches, self._guard = patches, guard
        self._loop: TorchLoop | None = None
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._thread = threading.main_thread().ident  # None while nothing is to be followed
        self._has_loaded = False  # any weights, perhaps
        self._restored_ns = 0  # spent on checkpoints while there was no loop
        self._pauses = 0
        self._is_stopped = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stand aside for a framework's own fit. A plain loop that came before it ends here."""
        self._pauses += 1
        self._end_loop()
        try:
            yield
        finally:
            self._pauses -= 1
            self._optimizers.clear()
            self._follow(threading.main_thread().ident)

    def stop(self) -> None:
        """Stand aside for good, as for a script that has a `Telemetry` of its own."""
        self._is_stopped = True
        self._end_loop()

    def tap_torch(self, torch: Any) -> None:
        # Not only once the attempt starts: `sys.exit(main())` has looked the function up by then.
        self._exits = ExitWatch(self._guard)
        self._patches.on_undo(self._exits.remove)
        optimizers = sys.modules["torch.optim.optimizer"]
        loaders = sys.modules["torch.utils.data.dataloader"]
        self._patches.on_undo(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        self._patches.on_undo(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        self._wrap(torch.optim.Optimizer, "__init__", self._noting_optimizer)
        self._wrap(torch.amp.GradScaler, "step", self._stepping)
        self._wrap(torch.amp.GradScaler, "scale", self._scaling)
        self._wrap(torch.autograd, "backward", self._going_backward)
        self._wrap(loaders.DataLoader, "__iter__", self._starting_pass)
        self._wrap(loaders._BaseDataLoaderIter, "__next__", self._fetching)
        self._wrap(torch, "save", self._timed(CHECKPOINT_SAVE, self._writes_a_checkpoint))
        self._wrap(torch, "load", self._loading)
        self._wrap(torch.nn.Module, "load_state_dict", self._noting_load)

    def tap_distributed_checkpoints(self, module: Any) -> None:
        self._wrap(module, "save", self._timed(CHECKPOINT_SAVE))
        self._wrap(module, "async_save", self._timed(CHECKPOINT_SAVE))
        self._wrap(module, "load", self._timed(CHECKPOINT_RESTORE))

    def tap_safetensors(self, module: Any) -> None:
        self._wrap(module, "save_file", self._timed(CHECKPOINT_SAVE))

    def tap_pretrained_models(self, module: Any) -> None:
        self._wrap(module.PreTrainedModel, "save_pretrained", self._timed(CHECKPOINT_SAVE))
        self._note_load()  # `from_pretrained` calls nothing that is tapped

    def tap_accelerator(self, module: Any) -> None:
        self._wrap(module.Accelerator, "backward", self._announcing_loss)
        self._wrap(module.Accelerator, "save_state", self._timed(CHECKPOINT_SAVE))
        self._wrap(module.Accelerator, "save_model", self._timed(CHECKPOINT_SAVE))
        self._wrap(module.Accelerator, "load_state", self._timed(CHECKPOINT_RESTORE))

    def tap_accelerate_loaders(self, module: Any) -> None:
        """Follow Accelerate's wrappers of a loader.

        They fetch one batch ahead, so the loader inside them ends before the last batch is used.
        """
        for name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"):
            self._wrap(getattr(module, name, None), "__iter__", self._passing_through)

    def tap_fabric(self, module: Any) -> None:
        self._wrap(module.Fabric, "save", self._timed(CHECKPOINT_SAVE))
        self._wrap(module.Fabric, "load", self._timed(CHECKPOINT_RESTORE))
        self._wrap(module._FabricDataLoader, "__iter__", self._passing_through)  # it moves the batch

    def _wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        original: Any = getattr(owner, name, None)
        if not self._patches.wrap(owner, name, lambda call: functools.wraps(call)(wrapper(call)), ""):
            self._guard.warn(
                name, f"This version of a library has no `{name}` to follow, so it is not timed."
            )
        elif not isinstance(owner, type):
            # A function is pickled by the name that it has in its own module.
            self._patches.shadow(sys.modules[original.__module__], name, getattr(owner, name))

    def _present_loop(self, may_open: bool = True) -> TorchLoop | None:
        """The adapter to tell of a call, if there is one or the call is reason to open one."""
        if threading.get_ident() != self._thread:
            return None
        if (loop := self._loop) is not None:
            return None if loop.is_fetching else loop
        if may_open and self._optimizers:
            self._thread = None  # for what opening calls, and for good if it gives nothing
            with self._guard("Starting"):
                from .for_torch import open_loop

                self._loop = open_loop(self._optimizers, self._exits, self._restored_ns)
                self._restored_ns = 0
                if self._loop is not None:
                    self._loop.has_loaded = self._has_loaded
            self._is_stopped = self._loop is None
            self._follow(threading.get_ident())
        return self._loop

    def _follow(self, thread: int | None) -> None:
        self._thread = None if self._pauses or self._is_stopped else thread

    def _end_loop(self) -> None:
        loop, self._loop, self._thread = self._loop, None, None
        if loop is not None:
            loop.close(None)

    def _start_afresh(self) -> None:
        """Forget the parent's loop and optimizers in a forked child, as they say nothing of
        what it is for.
        """
        self._loop = None
        self._optimizers = weakref.WeakSet()
        self._follow(threading.get_ident())

    def _noting_optimizer(self, init: _Call) -> _Call:
        def noting(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            init(optimizer, *args, **kwargs)
            self._note(optimizer)

        return noting

    def _note(self, optimizer: Any) -> None:
        if threading.get_ident() == self._thread:
            with self._guard("Following an optimizer"):
                self._optimizers.add(optimizer)
                # Now, and not inside the first fetch or step, which the script may be timing.
                importlib.import_module(f"{__package__}.for_torch")

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if self._loop is None:
            self._note(optimizer)  # a copy, or one that was made before a fork
        if (loop := self._present_loop()) is not None:
            loop.before_step(optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if (loop := self._present_loop()) is not None:
            loop.after_step(optimizer)

    def _stepping(self, step: _Call) -> _Call:
        """Wrap a gradient scaler's `step`.

        A step that it skips is still one, as it is in every framework's count.
        """

        def scaled_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._before_step(optimizer)
            result = step(scaler, optimizer, *args, **kwargs)
            self._after_step(optimizer)
            return result

        return scaled_step

    def _announcing_loss(self, method: _Call) -> _Call:
        """Wrap a method that scales or divides the loss on its way to the backward pass, to see the loss
        first.
        """

        def announcing(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if args and (loop := self._present_loop()) is not None:
                loop.see_loss(args[0], owner)
            return method(owner, *args, **kwargs)

        return announcing

    def _scaling(self, scale: _Call) -> _Call:
        announcing = self._announcing_loss(scale)

        def noted_scale(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            result = announcing(scaler, *args, **kwargs)
            if self._loop is not None and scaler.is_enabled():
                self._loop.scales_loss = True
            return result

        return noted_scale

    def _going_backward(self, backward: _Call) -> _Call:
        def timed_backward(*args: Any, **kwargs: Any) -> Any:
            if (loop := self._present_loop()) is None or not loop.start_backward(args[0] if args else None):
                return backward(*args, **kwargs)
            try:
                return backward(*args, **kwargs)
            finally:
                loop.end_backward()

        return timed_backward

    def _starting_pass(self, start: _Call) -> _Call:
        def timed_start(loader: Any) -> Any:
            if (loop := self._present_loop()) is None:
                return start(loader)
            return loop.start_pass(loader, lambda: start(loader))

        return timed_start

    def _fetching(self, advance: _Call) -> _Call:
        def timed_fetch(iterator: Any) -> Any:
            if (loop := self._present_loop()) is None:
                return advance(iterator)
            return loop.fetch(iterator, advance)

        return timed_fetch

    def _passing_through(self, start: _Call) -> _Call:
        """Wrap the `__iter__` of a loader's wrapper, which is a generator.

        The loader inside is not followed.
        """
        timed_start, timed_fetch = self._starting_pass(start), self._fetching(next)

        def batches(loader: Any) -> Iterator[Any]:
            iterator = timed_start(loader)
            with contextlib.suppress(StopIteration):
                while True:
                    yield timed_fetch(iterator)

        return batches

    def _timed(self, category: str, when: _Call | None = None) -> Wrapper:
        def wrapper(original: _Call) -> _Call:
            def timed_call(*args: Any, **kwargs: Any) -> Any:
                if category == CHECKPOINT_RESTORE:
                    self._note_load()
                loop = self._present_loop(may_open=category == CHECKPOINT_RESTORE)
                if loop is None or (when is not None and not when(args, kwargs)):
                    return original(*args, **kwargs)
                return loop.checkpoint(category, lambda: original(*args, **kwargs))

            return timed_call

        return wrapper

    def _writes_a_checkpoint(self, args: Any, kwargs: Any) -> bool:
        with self._guard("Following a save"):
            saved = args[0] if args else kwargs.get("obj")
            return writes_a_checkpoint(saved, args[1] if len(args) > 1 else kwargs.get("f"), self._optimizers)
        return False

    def _loading(self, load: _Call) -> _Call:
        """Wrap `torch.load`, which may read anything: only its result shows it to be a restore."""

        def timed_load(*args: Any, **kwargs: Any) -> Any:
            since_ns = clock.current.now_ns()
            result = load(*args, **kwargs)
            if threading.get_ident() == self._thread and not (self._loop and self._loop.is_fetching):
                with self._guard("Following a load"):
                    if holds_weights(result):
                        self._book_restore(since_ns)
            return result

        return timed_load

    def _book_restore(self, since_ns: int) -> None:
        self._note_load()
        if self._loop is None:
            self._restored_ns += clock.current.now_ns() - since_ns
        else:
            self._loop.see_restore(since_ns)

    def _noting_load(self, load_state_dict: _Call) -> _Call:
        def noted_load(*args: Any, **kwargs: Any) -> Any:
            self._note_load()
            return load_state_dict(*args, **kwargs)

        return noted_load

    def _note_load(self) -> None:
        self._has_loaded = True
        if self._loop is not None:
            self._loop.has_loaded = True
