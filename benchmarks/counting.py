"""What counting a batch's samples and tokens costs the training thread, for the usual forms of batch.

Each figure is the least processor time for a step of an empty tracked loop, over blocks taken by turns.
"Counting" is that less the same loop with both counts given as options. The loader's own time is left out.
"""

import argparse
import tempfile
import time

import torch
from torch.utils.data import DataLoader

from telemetry_callbacks import Telemetry

ROWS, LENGTH = 8, 512
OPTIONS = {"sinks": [], "html_report": False, "print_summary": False, "find_causes": False}


def forms():
    ids = torch.randint(1, 30_000, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(LENGTH) < torch.linspace(200, LENGTH, ROWS)[:, None]).long()
    positions = torch.arange(LENGTH).repeat(ROWS)[None]
    return {
        "arrays": (torch.zeros(ROWS, 32), torch.zeros(ROWS)),
        "mask": {"input_ids": ids * mask, "attention_mask": mask, "labels": ids},
        "no mask": {"input_ids": ids, "labels": ids},
        "packed": {"input_ids": ids.view(1, -1), "labels": ids.view(1, -1), "position_ids": positions},
        "padded, no mask": {"input_ids": ids * mask, "labels": ids.masked_fill(mask == 0, -100)},
    }


def step_seconds(batch, steps, options):
    """Give the time from one batch's collation to the next fetch, which is all ours."""
    spent, collated = [], [0.0]

    def collate(_):
        collated[0] = time.thread_time()
        return batch

    loader = DataLoader(range(ROWS * steps), ROWS, collate_fn=collate)
    with tempfile.TemporaryDirectory() as folder:
        enabled = options is not None
        with Telemetry(log_dir=folder, enabled=enabled, **OPTIONS, **(options or {})) as telemetry:
            for step, _ in enumerate(telemetry.track(loader)):
                with telemetry.step(step):
                    pass
                spent.append(time.thread_time() - collated[0])
    spent = spent[steps // 10 :]
    return sum(spent) / len(spent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    steps, turns = (300, 1) if parser.parse_args().quick else (1_500, 5)
    torch.set_num_threads(1)
    given = {"samples_per_batch": ROWS, "tokens_per_batch": ROWS * LENGTH}
    print(f"{'us a step':<18}{'in all':>8}{'counting':>10}")
    for name, batch in forms().items():
        times = [[step_seconds(batch, steps, each) for each in (None, given, {})] for _ in range(turns)]
        bare, told, counted = (min(column) * 1e6 for column in zip(*times, strict=True))
        print(f"{name:<18}{counted - bare:8.1f}{counted - told:10.1f}")


if __name__ == "__main__":
    main()
