"""Puts the measuring in place as each framework is imported.

Launchers and workers import frameworks too, so this only wraps methods. What measures is imported when one
of them is called. These patches stay for the life of the process.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from ..._core.guard import Guard
from ..._core.patches import Patches, hide_from_dynamo
from .options import Automatic, texts_in_environment, unknown_option, value_of, variable_for
from .startup._telemetry_autostart import take_token
from .torch_taps import TorchTaps


class Attachments:
    """Attaches the measuring to each framework as it is imported.

    There is one for the process, with an action for each module that the start-up module watches for.
    """

    def __init__(self) -> None:
        self._guard = Guard()
        self.patches = Patches(self._guard)
        self.taps = taps = TorchTaps(self.patches, self._guard)
        self.actions: dict[str, Callable[[Any], None]] = {
            "lightning.pytorch.trainer.trainer": self._attach_to_lightning,
            "pytorch_lightning.trainer.trainer": self._attach_to_lightning,
            "keras": self._attach_to_keras,
            "transformers.trainer": self._attach_to_transformers,
            "telemetry_callbacks._training.telemetry": self._attach_to_telemetry,
        }
        if value_of("patch_torch", texts_in_environment().get("patch_torch", "true")):
            self.actions |= {
                "torch": taps.tap_torch,
                "torch._dynamo": hide_from_dynamo,  # a step may be compiled before the attempt starts
                "torch.distributed.checkpoint": taps.tap_distributed_checkpoints,
                "safetensors.torch": taps.tap_safetensors,
                "accelerate.accelerator": taps.tap_accelerator,
                "accelerate.data_loader": taps.tap_accelerate_loaders,
                "lightning.fabric.fabric": taps.tap_fabric,
                "lightning_fabric.fabric": taps.tap_fabric,
                "transformers.modeling_utils": taps.tap_pretrained_models,
            }

    def attach_to(self, name: str, module: Any) -> None:
        """Run the action for a module that has just been imported."""
        if (action := self.actions.get(name)) is not None:
            with self._guard(f"Preparing to measure {name}"):
                action(module)

    def _attach_to_lightning(self, module: Any) -> None:
        for method in ("fit", "validate", "test", "predict"):
            self._add_callback_in(module.Trainer, method, "for_lightning")

    def _attach_to_keras(self, module: Any) -> None:
        if hasattr(module, "ops"):  # Keras 2 has none
            self._add_callback_in(module.Model, "fit", "for_keras")
            # Not `predict`, which scripts call for each request or frame.
            self._add_callback_in(module.Model, "evaluate", "for_keras", may_start=False)

    def _attach_to_transformers(self, module: Any) -> None:
        self._add_callback_in(module.Trainer, "train", "for_transformers")
        for method in ("evaluate", "predict"):
            self._add_callback_in(module.Trainer, method, "for_transformers", may_start=False)

    def _add_callback_in(self, owner: type, method: str, adder: str, *, may_start: bool = True) -> None:
        """Wrap a framework's `fit`. The module named `adder` has its callback, and `with_callback`.

        Unless it `may_start` a run, a call is measured only on an object that has trained before.
        """

        def wrapper(fit: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(fit)
            def measured(*args: Any, **kwargs: Any) -> Any:
                with contextlib.ExitStack() as afterwards:
                    with self._guard("Adding the callback"):
                        if may_start:
                            take_token()
                            afterwards.enter_context(self.taps.paused())
                        with_callback = importlib.import_module(f"{__package__}.{adder}").with_callback
                        args, kwargs = afterwards.enter_context(with_callback(fit, args, kwargs, may_start))
                    return fit(*args, **kwargs)

            return measured

        self.patches.wrap(owner, method, wrapper, "")

    def _attach_to_telemetry(self, module: Any) -> None:
        """Give each `Telemetry` the options of `run`, except those that its script passes."""

        def wrapper(init: Callable[..., None]) -> Callable[..., None]:
            defaults = functools.cache(lambda: self._usable_options(module.Telemetry, init))

            @functools.wraps(init)
            def with_defaults(telemetry: Any, **given: Any) -> None:
                init(telemetry, **(defaults() | given))
                telemetry._options.is_automatic = isinstance(telemetry, Automatic)
                if not telemetry._options.is_automatic:
                    take_token()
                    self.taps.stop()

            return with_defaults

        self.patches.wrap(module.Telemetry, "__init__", wrapper, "")

    def _usable_options(self, kind: Any, init: Callable[..., None]) -> dict[str, Any]:
        """Read the variables. `run` has checked them, but a platform that sets them itself has not."""
        usable, known = {}, list(inspect.signature(init).parameters)[1:]
        for name, text in texts_in_environment().items():
            try:
                if name not in known:
                    raise ValueError(unknown_option(name, known))
                init(object.__new__(kind), **{name: value_of(name, text)})
            except (TypeError, ValueError, ImportError) as error:
                self._guard.warn(name, f"{variable_for(name)} is ignored. {error}")
            else:
                usable[name] = value_of(name, text)
        return usable


attachments = functools.cache(Attachments)
