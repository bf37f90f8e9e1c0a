"""Rank zero's cost of one 50-step window from thousands of simulated ranks, through a real TCPStore.

The store's server and the senders are in another process, so the CPU time is that of our threads alone.
"""

import argparse
import statistics
import subprocess
import sys
import threading
import time
from datetime import timedelta

from torch.distributed import TCPStore

from benchmarks._fits import BATCH, Model, operations_for
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._core.records import Reduced
from telemetry_callbacks._journal import codec
from telemetry_callbacks._platform.ranks.mailbox import Mailbox, deliver
from telemetry_callbacks._platform.ranks.stores import TorchStore
from telemetry_callbacks._platform.ranks.world import World
from telemetry_callbacks._session.leader import Leader
from telemetry_callbacks._session.peers import Hello, encode_message
from tests.support.simulated_ranks import shares_of
from tests.support.stores import LoopbackStore, eventually

WINDOWS, STEPS = 6, 50


def costs(rank, step):
    return 300 + (rank * 7 + step) % 90, 70_000 + (rank * 131 + step * 17) % 900, 400 + rank % 50


def serve(ranks):
    """Sends a window for each line on standard input, and answers with the store's size before it."""
    store = LoopbackStore()
    sender = store.connect()
    print(store.server.port, flush=True)
    for window, shares in enumerate(shares_of(ranks, WINDOWS * STEPS, costs, STEPS)):
        messages = {rank: encode_message(share) for rank, share in shares.items() if rank}
        eventually(lambda: store.server.num_keys() > ranks + 64)
        print(*store.size(), flush=True)
        sys.stdin.readline()
        assert all(deliver(sender, "fit", rank, window, [message]) for rank, message in messages.items())
    sys.stdin.read()


def steps_beside(work, model):
    """The seconds that 20 ms steps lose while another thread does `work`, and the most that one loses."""

    def step():
        began = time.perf_counter()
        model.training_step(BATCH, 0)
        return time.perf_counter() - began

    thread, alone, beside = threading.Thread(target=work), [step() for _ in range(40)], []
    thread.start()
    while thread.is_alive():
        beside.append(step())
    usual = statistics.mean(alone + [step() for _ in range(40)])
    return sum(beside) - usual * len(beside), max(beside) - usual


def measure(ranks):
    command = [sys.executable, "-m", "benchmarks.many_ranks", "--serve", str(ranks)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        client = TCPStore("127.0.0.1", int(server.stdout.readline()), timeout=timedelta(seconds=60))
        world, guard = World(0, ranks, 0), Guard()
        mailbox = Mailbox(world, "fit", guard, lambda: TorchStore.cloned_from(client))
        leader = Leader(mailbox, world, Hello("host", ""), None, guard)
        seconds, waits, sizes, records = [], [], [], []

        model = Model(operations_for(0.02))

        def reduce_window():
            while leader.is_waiting:
                time.sleep(0.5)
                records.extend(collected := leader.poll(0, 0))
                codec.encode(collected)

        for own in [shares[0] for shares in shares_of(ranks, WINDOWS * STEPS, costs, STEPS)]:
            sizes.append(tuple(map(int, server.stdout.readline().split())))
            began = time.process_time() - time.thread_time()
            leader.share([*own.blocks, own.window])
            print(file=server.stdin, flush=True)
            waits.append(steps_beside(reduce_window, model))
            seconds.append(time.process_time() - time.thread_time() - began)
        mailbox.close(10)
        server.stdin.close()
    assert [record.ranks for record in records if isinstance(record, Reduced)] == [ranks] * WINDOWS
    print(
        f"{ranks:,} ranks: {statistics.median(seconds):.2f} s of CPU a window; 20 ms steps lose "
        f"{statistics.mean(lost for lost, _ in waits) / 50:.2%} at a window every 50 s, and one at most "
        f"{max(most for _, most in waits) * 1e3:.0f} ms; the store's keys and bytes after each window: "
        f"{sizes[1:]}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.serve)
    else:
        for size in (256,) if args.quick else (4096, 16384):
            measure(size)
