import multiprocessing
import time
from types import SimpleNamespace

import psutil
import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._core.metrics import describe
from telemetry_callbacks._platform.probes import host
from telemetry_callbacks._platform.probes.cgroup import Cgroup
from telemetry_callbacks._platform.probes.hardware import HardwareProbe
from telemetry_callbacks._platform.probes.host import HostProbe
from tests.support.processes import run_python

GB = 10**9
UNLIMITED = 9223372036854771712


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def version_two(folder, path="/job/task"):
    write(
        folder, {"cgroup": f"0::{path}", "mountinfo": f"1 2 0:3 / {folder}/fs rw shared:4 - cgroup2 none rw"}
    )
    return Cgroup(folder)


def version_one(folder):
    """As in Docker without a cgroup namespace: each mount starts at the container's own group."""
    trees = ["memory", "cpu,cpuacct", "cpuset"]
    mounts = [f"1 2 0:3 /docker/abc {folder}/fs/{tree} ro - cgroup cgroup rw,{tree}" for tree in trees]
    groups = [f"{number}:{tree}:/docker/abc" for number, tree in enumerate(trees, 1)]
    write(folder, {"cgroup": "\n".join([*groups, "0::/"]), "mountinfo": "\n".join(mounts)})
    return Cgroup(folder)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * GB, available=12 * GB))
    monkeypatch.setattr(host.os, "cpu_count", lambda: 8)


def test_v2_limits_on_an_ancestor(tmp_path, clock, machine):
    job = tmp_path / "fs/job"
    write(job, {"task/memory.max": "max", "task/memory.current": 5, "task/cpu.max": "max 100000"})
    write(job, {"memory.max": 2 * GB, "memory.current": 1_500_000_000, "cpu.max": "400000 100000"})
    write(job, {"memory.stat": "active_file 7\ninactive_file 500000000", "cpu.stat": "usage_usec 1000000"})
    probe = HostProbe(Guard(), version_two(tmp_path))
    first = probe.sample()
    assert (first["system/memory_percent"], first["system/memory_bytes"]) == (50, GB)
    assert "system/cpu_percent" not in first
    clock.sleep(10)
    write(job, {"cpu.stat": "usage_usec 31000000"})
    assert probe.sample()["system/cpu_percent"] == 75


def test_v1_limits(tmp_path, clock, machine):
    memory, cpu = tmp_path / "fs/memory", tmp_path / "fs/cpu,cpuacct"
    write(memory, {"memory.limit_in_bytes": 2 * GB, "memory.usage_in_bytes": GB + 9})
    write(memory, {"memory.stat": "inactive_file 1\ntotal_inactive_file 9"})
    write(cpu, {"cpu.cfs_quota_us": 50000, "cpu.cfs_period_us": 100000, "cpuacct.usage": 0})
    probe = HostProbe(Guard(), version_one(tmp_path))
    assert probe.sample()["system/memory_percent"] == 50
    clock.sleep(10)
    write(cpu, {"cpuacct.usage": 10**9})
    assert probe.sample()["system/cpu_percent"] == 20


def test_without_limits_it_reads_the_host_and_the_allowed_cores(tmp_path, clock, machine, monkeypatch):
    write(tmp_path / "fs", {"memory/memory.limit_in_bytes": UNLIMITED, "cpu,cpuacct/cpu.cfs_quota_us": -1})
    write(tmp_path / "fs", {"cpuset/cpuset.effective_cpus": "0-1,3"})
    times = [SimpleNamespace(user=0, idle=0) for _ in range(4)]
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: times)
    probe = HostProbe(Guard(), version_one(tmp_path))
    assert probe.sample()["system/memory_percent"] == 25
    clock.sleep(10)
    times[:] = [SimpleNamespace(user=busy, idle=10 - busy) for busy in (1, 2, 10, 3)]
    assert probe.sample()["system/cpu_percent"] == 20


def test_a_limit_whose_use_cannot_be_read_gives_no_key(tmp_path, machine):
    write(tmp_path / "fs", {"memory.max": 2 * GB})
    assert "system/memory_percent" not in HostProbe(Guard(), version_two(tmp_path, "/")).sample()
    assert HostProbe(Guard(), Cgroup(tmp_path / "absent")).sample()["system/memory_percent"] == 25


def test_rates_skip_stacked_devices_resets_and_instants(clock, monkeypatch):
    disks = dict.fromkeys(["sda", "sda1", "dm-0", "loop0"], 0)
    interfaces = {"eth0": 0, "eth1": 10**6, "lo": 0, "bond0": 0, "eth0.7": 0}
    monkeypatch.setattr(host.os, "listdir", lambda path: ["sda", "dm-0", "loop0"])
    monkeypatch.setattr(host, "_tree_bytes", lambda: 1)
    monkeypatch.setattr(
        psutil,
        "disk_io_counters",
        lambda **_: {name: SimpleNamespace(read_bytes=n, write_bytes=2 * n) for name, n in disks.items()},
    )
    monkeypatch.setattr(
        psutil,
        "net_io_counters",
        lambda **_: {
            name: SimpleNamespace(bytes_recv=3 * n, bytes_sent=4 * n) for name, n in interfaces.items()
        },
    )
    probe = HostProbe(Guard())

    def rates():
        return [value for key, value in probe.sample().items() if key.endswith("_per_sec")]

    assert rates() == []
    disks.update(dict.fromkeys(disks, 1000))
    interfaces.update(dict.fromkeys(interfaces, 1000))
    clock.sleep(0.001)
    assert rates() == []
    clock.sleep(9.999)
    assert rates() == [100, 200, 300, 400]


def test_one_failed_reading_costs_only_its_own_keys(monkeypatch):
    def refuse():
        raise PermissionError

    monkeypatch.setattr(psutil, "virtual_memory", refuse)
    notes = []
    assert list(HostProbe(Guard(notes.append)).sample()) == ["system/process_memory_bytes"]
    assert notes == ["Reading memory use failed with PermissionError."]


def test_a_costly_tree_is_read_less_often(monkeypatch):
    spent = [0.0]
    monkeypatch.setattr(host, "time", SimpleNamespace(thread_time=lambda: spent[0]))
    monkeypatch.setattr(host, "_tree_bytes", lambda: spent.append(spent.pop() + 0.09) or 1)
    probe = HostProbe(Guard())
    assert ["system/process_memory_bytes" in probe.sample() for _ in range(10)] == [True, *[False] * 4] * 2


WORKERS = """
import multiprocessing
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.probes.host import HostProbe

def hold(barrier):
    own = b"x" * 200_000_000
    barrier.wait()
    barrier.wait()

inherited = b"x" * 100_000_000
print(HostProbe(Guard()).sample()["system/process_memory_bytes"], flush=True)
forking = multiprocessing.get_context("fork")
barrier = forking.Barrier(3, timeout=60)
for _ in range(2):
    forking.Process(target=hold, args=(barrier,)).start()
barrier.wait()
print(HostProbe(Guard()).sample()["system/process_memory_bytes"])
barrier.wait()
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_workers_show_in_the_tree_and_inherited_pages_count_once():
    alone, together = map(float, run_python("-c", WORKERS).stdout.split())
    assert together - alone == pytest.approx(400e6, abs=30e6)


def test_this_machine_gives_keys_from_the_vocabulary_and_no_fault():
    guard = Guard()
    probe = HardwareProbe(guard)
    first, _ = probe.sample()
    time.sleep(0.2)
    values = {**first, **probe.sample()[0]}
    probe.close()
    probe.close()
    assert {"system/cpu_percent", "system/memory_percent", "system/process_memory_bytes"} <= set(values)
    assert all(describe(key).unit and value >= 0 for key, value in values.items())
    assert not guard.faults
