"""Errors that a user can act on."""


class InputError(ValueError):
    """Raised when a file or folder cannot be read as asked. The message is one line and names the cause."""


def is_device_error(error: BaseException) -> bool:
    """Whether torch is passing on a GPU's error, which it does from whichever call comes next."""
    return isinstance(error, RuntimeError) and str(error).startswith(("CUDA error", "HIP error"))
