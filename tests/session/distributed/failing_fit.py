"""Under torchrun: rank 1 fails after 15 steps. With `apart`, the ranks share no log folder."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet

how, apart = sys.argv[1], "apart" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
options = quiet(log_dir=f"elsewhere-{rank}" if apart and rank else "telemetry")
with Telemetry(
    **options, hang_timeout_seconds=1.5, on_hang=lambda _: rank or os.kill(os.getpid(), 15)
) as telemetry:
    for step in range(100):
        with telemetry.step(step):
            time.sleep(0.05)
            if (rank, step) == (1, 15):
                if how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                if how == "differ":
                    dist.broadcast(torch.ones(3), 0)
                raise torch.OutOfMemoryError("CUDA out of memory.") if how == "memory" else KeyError("secret")
            dist.all_reduce(torch.ones(1))
