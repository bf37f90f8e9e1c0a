"""Both real stores under real processes. These also pin the private handles that lead to them."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from telemetry_callbacks._platform.ranks.store_socket import wait_for_server
from telemetry_callbacks._platform.ranks.stores import StoreGone, TorchStore, find_store, store_available
from tests.support.processes import finish, start_ranks
from tests.support.stores import LoopbackStore, eventually

distributed = pytest.importorskip("torch.distributed")

SCRIPT = Path(__file__).parent / "scripts" / "store_faults.py"
OWN_EXIT_CODE = 7


@pytest.fixture
def start():
    processes = []

    def start_job(engine, scenario):
        pytest.importorskip(engine)
        path = os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")])
        processes.extend(start_ranks(2, SCRIPT, engine, scenario, env={"PYTHONPATH": path}))
        return processes

    yield start_job
    for process in processes:
        process.kill()
        process.wait()


def ended(process, expect=OWN_EXIT_CODE):
    result = finish(process, expect, timeout=100)
    for noise in ("frame #", "[c10d]", "Traceback", "terminate called"):
        assert noise not in result.stderr, result.stderr
    return result


def warnings(result):
    return [line for line in result.stderr.splitlines() if line.startswith("telemetry: ")]


@pytest.mark.parametrize("engine", ["torch", "jax"])
def test_ranks_match_by_name_and_leave_quietly(start, engine):
    zero, one = map(ended, start(engine, "healthy"))
    assert warnings(zero) + warnings(one) == []
    assert "times across ranks" not in zero.stdout
    assert one.stdout.endswith(
        "times across ranks (ms):\n"
        "  b:\n     rank  0: 10000.00\n     rank  1: 20000.00\n"
        "  a:\n     rank  0: 1000.00\n     rank  1: 2000.00\n"
        "  only one:\n     rank  1: 200000.00\n"
    )


def test_a_process_group_made_again_and_then_rank_zero_gone(start):
    zero, one = start("torch", "made_again+zero_gone")
    assert warnings(ended(zero)) == []
    Path("gone").touch()
    one = ended(one)
    assert "again:\n     rank  0: 1000.00\n     rank  1: 2000.00\n" in one.stdout
    assert "its host has left" in warnings(one)[0]


@pytest.mark.parametrize("engine", ["torch", "jax"])
def test_a_late_rank_comes_back_and_a_killed_one_is_left_behind(start, engine):
    """JAX itself aborts a job in which a process was killed, so there the rank is only late."""
    zero, one = start(engine, "late_then_killed")
    zero = ended(zero)
    ended(one, -signal.SIGKILL if engine == "torch" else OWN_EXIT_CODE)
    assert "waited 0.5 s for rank 1" in warnings(zero)[0]
    assert "back:\n     rank  0: 1000.00\n     rank  1: 2000.00\n" in zero.stdout


@pytest.mark.parametrize("engine", ["torch", "jax"])
def test_rank_zero_frozen(start, engine):
    zero, one = start(engine, "zero_frozen")
    eventually(lambda: Path("freezing").exists() or zero.poll() is not None, 120)
    eventually(lambda: psutil.Process(zero.pid).status() == psutil.STATUS_STOPPED)
    Path("frozen").touch()
    eventually(Path("survived").exists, 50)
    if engine == "torch":
        assert any(line == "finalising\n" for line in iter(one.stdout.readline, ""))
    zero.send_signal(signal.SIGCONT)
    Path("thawed").touch()
    assert "does not answer" in warnings(ended(one))[0]
    ended(zero)


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_no_read_waits_for_a_missing_key(kind):
    shared = LoopbackStore().server if kind == "tcp" else distributed.FileStore("store", 1)
    store = TorchStore.cloned_from(distributed.PrefixStore("prefix", shared))
    assert (store.get("absent"), store.posts("board")) == (None, {})
    store.post("board", 70_000, b"")
    store.post("board", 2, b"\0\xff")
    assert store.posts("board") == {70_000: b"", 2: b"\0\xff"}
    assert (store.add("count", 5), store.get("count")) == (5, b"5")
    store.open_rack("rack", 100)
    assert [store.offer("rack", 99, payload) for payload in (b"a", b"b")] == [True, False]
    assert (list(store.take("rack")), list(store.take("rack"))) == ([[(99, b"a")]], [])
    with pytest.raises(StoreGone):
        store.offer("closed rack", 1, b"a")
    store.close()


def test_looking_at_sockets_leaves_them_as_they_were():
    shared = LoopbackStore()
    left, right = socket.socketpair()
    socket.setdefaulttimeout(5)
    try:
        store = shared.connect()
    finally:
        socket.setdefaulttimeout(None)
    with left, right:
        assert os.get_blocking(left.fileno())
    assert store.add("n", 1) == 1
    store.close()


def test_a_probe_that_a_fork_of_the_server_holds_open_is_made_again():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        server.settimeout(30)
        answer = pool.submit(wait_for_server, *server.getsockname())
        with server.accept()[0]:
            server.accept()[0].close()
            assert answer.result(30)


def test_without_the_private_handle_there_is_no_store(monkeypatch):
    assert not store_available()
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        source = find_store()
        assert source.connect().add("n", 2) == 2
        with monkeypatch.context() as patch:
            patch.delattr(distributed.distributed_c10d, "_get_default_store")
            assert not store_available()
    finally:
        distributed.destroy_process_group()
    assert not source.is_current()
    with pytest.raises(StoreGone):
        source.connect()
