"""Two ranks under Accelerate, for both of which rank zero reads a slow iterable dataset."""

import time

import torch
from accelerate import Accelerator

from telemetry_callbacks import Telemetry


class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        for _ in range(200):
            time.sleep(0.015)  # cause
            yield torch.ones(4)


if __name__ == "__main__":
    loader = Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(Slow(), batch_size=1))
    with Telemetry(run_name="run", sinks=[], html_report=False, print_summary=False) as telemetry:
        for step, batch in enumerate(telemetry.track(loader)):
            with telemetry.step(step):
                batch.sum()
    torch.distributed.destroy_process_group()
