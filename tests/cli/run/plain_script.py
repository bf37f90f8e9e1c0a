"""A training script that knows nothing of us, with planted costs and a stopwatch of its own.

Under a launcher it trains with DDP, and rank 1's loader is the slow one.
"""

import argparse
import collections
import contextlib
import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

RANK = int(os.environ.get("RANK", 0))
stopwatch = collections.Counter()


@contextlib.contextmanager
def timed(category):
    began = time.perf_counter()
    yield
    stopwatch[category] += time.perf_counter() - began


class Rows:
    def __init__(self, count, seconds=0.0):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)  # the slow line
        return torch.rand(4) + index % 3


def timed_batches(loader):
    with timed("data_loading"):
        iterator = iter(loader)
    while True:
        with timed("data_loading"):
            batch = next(iterator, None)
        if batch is None:
            return
        yield batch


def main(options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    if options.resume and not RANK:  # DDP hands the weights on, so only rank 0 can tell the step
        model.load_state_dict(torch.load("model-0.pt", weights_only=False)[0])
    if is_distributed := "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = (torch.optim.SGD if options.sgd else torch.optim.Adam)(model.parameters())
    seconds = options.fetch / 4 if RANK or not is_distributed else 0
    training = DataLoader(Rows(160, seconds), 4, shuffle=True, num_workers=options.workers)
    time.sleep(0 if RANK else options.late)  # as for starting a logger
    for epoch in range(options.epochs):
        for index, batch in enumerate(timed_batches(training), 1):
            with timed("productive"):
                time.sleep(options.work)
                (model(batch).square().mean() / 2).backward()
                if index % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        with timed("evaluation"):
            for batch in DataLoader(Rows(40), 4):
                with torch.no_grad():
                    time.sleep(options.work)
                    model(batch)
        with timed("checkpoint_save"):
            torch.save([model.state_dict(), bytes(options.megabytes << 20)], f"model-{RANK}.pt")
        if epoch == 0:
            exec(options.then)
    if not RANK:
        Path("stopwatch.json").write_text(json.dumps(stopwatch))
        print(hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest())
    if is_distributed:
        dist.destroy_process_group()
    return options.code


def main_of_child(rank, options):
    main(options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, default in {
        "fetch": 0.0,
        "work": 0.0,
        "late": 0.0,
        "epochs": 2,
        "workers": 0,
        "megabytes": 0,
        "code": 0,
    }.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--then", default="", help="code to run after the first epoch")
    for flag in ("--in-child", "--sgd", "--resume"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args(sys.argv[1:])
    if options.in_child:
        torch.multiprocessing.start_processes(main_of_child, (options,), start_method="fork")
    else:
        sys.exit(main(options))
