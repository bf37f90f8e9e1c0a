"""Waits for a framework to be imported, and only then loads the package. Until then it costs a millisecond.

`run` leaves an empty *token* file, whose name ends in the command's process id. Whoever trains removes it.
So whoever can still remove it later knows that nothing has trained, and is the only one to say so.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SWITCH_VARIABLE = "TELEMETRY_AUTO"
TOKEN_VARIABLE = "TELEMETRY_AUTO_TOKEN"
OPTION_PREFIX = "TELEMETRY_SET_"

# `attach.py` has an action for each.
WATCHED = frozenset(
    {
        "torch",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "safetensors.torch",
        "accelerate.accelerator",
        "accelerate.data_loader",
        "lightning.fabric.fabric",
        "lightning_fabric.fabric",
        "lightning.pytorch.trainer.trainer",
        "pytorch_lightning.trainer.trainer",
        "keras",
        "transformers.modeling_utils",
        "transformers.trainer",
        "telemetry_callbacks._training.telemetry",
    }
)

_NOTHING_TRAINED = (
    "no training was seen, so there is no report. `run` looks for the fit of Lightning, Keras 3 or Hugging "
    "Face's Trainer, or for the steps of a torch optimizer on the main thread, in a Python that inherits its "
    "variables."
)


class _ImportWatch:
    """An entry of `sys.meta_path` that lets the others find each module, and acts once one has been run."""

    def __init__(self) -> None:
        self.is_working = True
        self._searching: set[str] = set()  # another entry of this kind may ask all entries in turn

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in WATCHED or name in self._searching or not self.is_working:
            return None
        self._searching.add(name)
        try:
            spec = _find_spec(name, path, target)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _ThenAttaching(spec.loader, self)  # type: ignore[assignment]
        return spec

    def attach(self, name: str, module: ModuleType) -> None:
        try:
            from telemetry_callbacks._cli.run.attach import attachments
        except ImportError as error:
            self.is_working = False
            if TOKEN_VARIABLE not in os.environ or take_token():
                _say(f"warning: {sys.executable} cannot load this package ({error}), so nothing is measured.")
        else:
            attachments().attach_to(name, module)


class _ThenAttaching:
    """Stands in for a module's loader until the module is run."""

    def __init__(self, loader: Any, watch: _ImportWatch) -> None:
        self._loader, self._watch = loader, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        spec = module.__spec__
        module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        self._watch.attach(spec.name, module)


_watch = _ImportWatch()


def watch_imports() -> None:
    """Start the watch, unless this process has done so already."""
    if _watch not in sys.meta_path:
        sys.meta_path.insert(0, _watch)
        if _is_the_command():
            import atexit

            atexit.register(lambda: say_if_nothing_trained() if _is_the_command() else None)  # not in a fork


def warn_if_package_is_missing() -> None:
    if sys.version_info[:2] < (3, 10) or _find_spec("telemetry_callbacks", None, None) is None:
        _watch.is_working = False
        if take_token():
            _say(
                f"warning: {sys.executable} lacks this package, so what it trains is not measured. "
                "Install it there: pip install telemetry-callbacks"
            )


def take_token() -> bool:
    """Remove the token, and say whether it was still there."""
    try:
        os.remove(os.environ[TOKEN_VARIABLE])
    except (KeyError, OSError):
        return False
    return True


def say_if_nothing_trained() -> None:
    """Tell the user if nothing has trained. Call it as the command ends."""
    try:
        began = os.stat(os.environ[TOKEN_VARIABLE]).st_mtime
    except (KeyError, OSError):
        return
    if take_token() and not _has_journal_since(began):
        _say(_NOTHING_TRAINED)


def _has_journal_since(began: float) -> bool:
    """Look for training on other hosts, as under `srun`. They cannot reach the token, but share the logs."""
    import glob

    log_dir = glob.escape(os.environ.get(f"{OPTION_PREFIX}LOG_DIR", "telemetry"))
    name = glob.escape(os.environ.get(f"{OPTION_PREFIX}RUN_NAME", "")) or "*"
    try:
        return any(os.stat(path).st_mtime >= began for path in glob.iglob(f"{log_dir}/{name}/journal/rank-*"))
    except OSError:
        return False


def _is_the_command() -> bool:
    return os.environ.get(TOKEN_VARIABLE, "").endswith(f"-{os.getpid()}")


def _find_spec(name: str, path: Any, target: Any) -> ModuleSpec | None:
    finders = [finder for finder in sys.meta_path if finder is not _watch and hasattr(finder, "find_spec")]
    return next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)


def _say(message: str) -> None:
    try:  # noqa: SIM105  # `contextlib` would add to the start of every process
        os.write(2, os.fsencode(f"telemetry-callbacks: {message}\n"))
    except OSError:
        pass
