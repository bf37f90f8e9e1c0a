"""The limits that this process's control groups set, v1 or v2, and the use counted against them."""

from __future__ import annotations

from pathlib import Path, PurePosixPath


class Cgroup:
    """Reads the memory and CPU limits of this process's control groups, and their use.

    A limit may sit on any ancestor, as under Slurm. Use is read from the group that has the limit.
    """

    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._memberships = [line.split(":", 2) for line in _read(proc / "cgroup").splitlines()]
        self._mounts = [line for line in _read(proc / "mountinfo").splitlines() if " - cgroup" in line]
        self._memory, self._cpu, self._cpuset = map(self._lineage, ("memory", "cpu", "cpuset"))
        self._accounts = self._lineage("cpuacct")

    def memory(self, host_bytes: int) -> tuple[int | None, int] | None:
        """Bytes used and allowed, or None where only the host sets the limit."""
        limits = [(_number(group, "memory.max", "memory.limit_in_bytes"), group) for group in self._memory]
        binding = [(limit, group) for limit, group in limits if limit and limit < host_bytes]
        if not binding:
            return None
        limit, group = min(binding)
        used = _number(group, "memory.current", "memory.usage_in_bytes")
        stat = _table(group / "memory.stat")
        reclaimable = stat.get("total_inactive_file", stat.get("inactive_file", 0))
        return None if used is None else max(0, used - reclaimable), limit

    def oom_kills(self) -> tuple[int, int]:
        """The innermost group that counts the kernel's kills for lack of memory, by inode, and its count."""
        for group in self._memory:
            for name in ("memory.events", "memory.oom_control"):
                if (count := _table(group / name).get("oom_kill")) is not None:
                    return group.stat().st_ino, count
        return 0, 0

    def cpu(self) -> tuple[float | None, float] | None:
        """CPU seconds used so far and cores allowed, or None where there is no quota."""
        quotas = [(cores, level) for level, group in enumerate(self._cpu) if (cores := _quota(group))]
        if not quotas:
            return None
        cores, level = min(quotas)
        microseconds = _table(self._cpu[level] / "cpu.stat").get("usage_usec")
        if microseconds is not None:
            return microseconds / 1e6, cores
        same_tree = len(self._accounts) == len(self._cpu)
        nanoseconds = _number(self._accounts[level], "cpuacct.usage") if same_tree else None
        return None if nanoseconds is None else nanoseconds / 1e9, cores

    def cores(self) -> set[int] | None:
        """The cores that the group may run on. One rank's affinity can be narrower than that."""
        for group in self._cpuset:
            if text := _read(group / "cpuset.cpus.effective") or _read(group / "cpuset.effective_cpus"):
                spans = [span.split("-") for span in text.split(",")]
                return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
        return None

    def _lineage(self, controller: str) -> list[Path]:
        """This process's group and its visible ancestors, innermost first."""
        paths = {name: path for _, names, path in self._memberships for name in names.split(",")}
        version_one = controller in paths
        own = PurePosixPath(paths.get(controller if version_one else "", "/"))
        for mount in self._mounts:
            place, _, source = mount.partition(" - ")
            root, point = place.split()[3:5]
            kind, *_, options = source.split()
            if controller in options.split(",") if version_one else kind == "cgroup2":
                # A container's mount often starts at its own group, whatever that group's full name.
                inside = own.is_relative_to(root) and ".." not in own.parts
                parts = own.relative_to(root).parts if inside else ()
                return [Path(point, *parts[:depth]) for depth in range(len(parts), -1, -1)]
        return []


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(group: Path, *names: str) -> int | None:
    for name in names:
        if (text := _read(group / name)).isdigit():
            return int(text)
    return None


def _table(path: Path) -> dict[str, int]:
    rows = (line.partition(" ") for line in _read(path).splitlines())
    return {name: int(value) for name, _, value in rows if value.isdigit()}


def _quota(group: Path) -> float | None:
    quota, _, period = _read(group / "cpu.max").partition(" ")
    if not quota:
        quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
    return int(quota) / int(period) if quota.isdigit() and period.isdigit() else None
