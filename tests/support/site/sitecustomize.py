"""Refuses connections beyond loopback, and makes the frameworks quicker to import.

On PYTHONPATH, it reaches every process that a test starts.
"""

import gc
import ipaddress
import sys
from importlib.machinery import PathFinder

# Two fifths of these imports go to the garbage collector, which walks the same objects again and again.
LARGE_MODULES = frozenset(
    [
        "accelerate",
        "datasets",
        "jax",
        "keras",
        "lightning",
        "mlflow",
        "peft",
        "pytorch_lightning",
        "ray",
        "ray.data",
        "ray.train",
        "tensorflow",
        "torch",
        "torch._dynamo",
        "transformers",
        "transformers.modeling_utils",
        "transformers.trainer",
        "trl",
        "wandb",
    ]
)


class UncollectedImports:
    """Pauses the collector while a large module loads, and then takes what it made out of its sight."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in LARGE_MODULES or not gc.isenabled():
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin is None:
            return None
        load = spec.loader.exec_module

        def load_uncollected(module):
            gc.disable()
            try:
                load(module)
            finally:
                gc.freeze()
                gc.enable()

        spec.loader.exec_module = load_uncollected
        return spec


def is_loopback(host):
    if isinstance(host, bytes):
        host = host.decode()
    if host in (None, "", "localhost"):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback or address.is_unspecified


def refuse_remote(event, args):
    if event in ("socket.connect", "socket.sendto"):
        host = args[1][0] if isinstance(args[1], tuple) else None
    elif event == "socket.getaddrinfo":
        host = args[0]
    else:
        return
    if not is_loopback(host):
        raise PermissionError(f"The tests stay on loopback, but something tried to reach {host!r}")


sys.addaudithook(refuse_remote)
sys.meta_path.insert(sys.meta_path.index(PathFinder), UncollectedImports)
