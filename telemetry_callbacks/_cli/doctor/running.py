"""Runs each suite in child processes, so that a crash or a hang is one more result."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from ..._core.text import printable
from .child import RESULTS_FILE, ChildMessage
from .results import Check, CheckedDevice, Status
from .suites import Suite, installed

CHILD = [sys.executable, "-m", f"{__package__}.child"]

# Inside an allocation, these would make a small job take itself for one of its ranks.
_LAUNCHER_PREFIXES = ("SLURM_", "OMPI_", "PMI_", "PMIX_", "TORCHELASTIC_", "MASTER_", "LOCAL_", "TELEMETRY_")
_LAUNCHER_NAMES = ("RANK", "WORLD_SIZE", "GROUP_RANK", "NODE_RANK", "TF_CONFIG", "JAX_COORDINATOR_ADDRESS")
_SETTINGS = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}
_LONGEST_REASON = 400


class Examination:
    """Runs suites in child processes, and collects their checks.

    `devices` gains the name of each accelerator that a suite finds.
    """

    def __init__(self, timeout: float, log_dir: str | None = None) -> None:
        self.devices: set[str] = set()
        self._timeout, self._log_dir = timeout, log_dir

    def run(self, suite: Suite) -> Iterator[Check]:
        """Run a suite on the framework's default device, and then on the CPU if that was another."""
        if obstacle := self._obstacle(suite):
            yield from _all(suite, ("cpu", "gpu"), "skipped", obstacle)
            return
        device, checks = self._in_children(suite, {})
        yield from checks
        if device is None:
            yield from _all(suite, ("gpu",), "skipped", "The framework did not start.")
        elif device.kind == "cpu":
            reason = "This needs two GPUs." if suite.ranks > 1 else "The framework finds no GPU."
            yield from _all(suite, ("gpu",), "skipped", reason)
        else:
            self.devices.add(device.name)
            yield from self._in_children(suite, _CPU_ONLY)[1]

    def _obstacle(self, suite: Suite) -> str | None:
        if suite.name == "log-dir" and self._log_dir is None:
            return "Give --log-dir to try a folder or bucket."
        missing = [package.partition("|")[0] for package in suite.packages if not installed(package)]
        return f"{missing[-1]} is not installed." if missing else None

    def _in_children(
        self, suite: Suite, settings: dict[str, str]
    ) -> tuple[CheckedDevice | None, list[Check]]:
        with tempfile.TemporaryDirectory(prefix="telemetry-doctor-", ignore_cleanup_errors=True) as folder:
            ending = self._wait_for_children(suite, _environment(suite) | settings, Path(folder))
            results = Path(folder, RESULTS_FILE)
            written = results.read_bytes().split(b"\n")[:-1] if results.exists() else []
        first, *rest = [msgspec.json.decode(line, type=ChildMessage) for line in written] or [ChildMessage()]
        if first.unusable:
            checks = list(_all(suite, ("cpu",), "skipped", first.unusable))
        else:
            checks = [line.check for line in rest if line.check is not None]
            missing = list(suite.checks((first.device or CheckedDevice()).kind))[len(checks) :]
            checks += [Check(name, "failed", ending) for name in missing[:1]]
            checks += [Check(name, "skipped", "The process had ended before it.") for name in missing[1:]]
        for check in checks:
            check.reason = self._fit_to_share(check.reason, folder)
        return first.device, checks

    def _wait_for_children(self, suite: Suite, environment: dict[str, str], folder: Path) -> str:
        """Start a suite's children and wait for them. Give the reason for a check that has no result."""
        command = [*CHILD, suite.name, *([self._log_dir] if self._log_dir else [])]
        deadline, children = time.monotonic() + self._timeout, []
        with ExitStack() as cleanup:
            for rank in range(suite.ranks):
                own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) if suite.ranks > 1 else {}
                output = cleanup.enter_context(open(folder / f"output-{rank}", "wb"))
                child = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=environment | own,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
                cleanup.callback(_stop, child)
                children.append(child)
            while None in (codes := [child.poll() for child in children]) and not any(codes):
                if time.monotonic() > deadline:
                    return f"It did not finish within {self._timeout:g} s. --timeout allows more."
                time.sleep(0.05)
        rank = next((rank for rank, code in enumerate(codes) if code), 0)
        said = (folder / f"output-{rank}").read_text(errors="replace").strip().rpartition("\n")[2]
        return f"The process ended with code {codes[rank]}{': ' if said else '.'}{said}"

    def _fit_to_share(self, reason: str, folder: str) -> str:
        """Take out of a reason the places that name a user, a host or a bucket."""
        places = {
            (self._log_dir or "").rpartition("://")[2].rstrip("/"): "LOG_DIR",
            folder: ".",
            sys.prefix: "PREFIX",
            os.path.expanduser("~"): "~",
        }
        for place, word in places.items():
            reason = reason.replace(place, word) if len(place) > 1 else reason
        return printable(reason)[:_LONGEST_REASON]


def _all(suite: Suite, device_kinds: tuple[str, ...], status: Status, reason: str) -> Iterator[Check]:
    return (Check(name, status, reason) for kind in device_kinds for name in suite.checks(kind))


def _stop(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    # A process that is stuck in a GPU's driver does not die.
    with suppress(subprocess.TimeoutExpired):
        child.wait(5)


def _environment(suite: Suite) -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCHER_NAMES and not name.startswith(_LAUNCHER_PREFIXES)
    }
    # The child works in another folder, and has to find this very copy of the library.
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    environment["PYTHONPATH"] = os.pathsep.join([*paths, str(Path(__file__).parents[3])])
    if not suite.sees_every_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    if suite.ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(suite.ranks)}
        if sys.platform == "linux":
            environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return environment | _SETTINGS | dict(suite.environment)
