"""Under torchrun: GRPO with a reward that is slow on rank 1, and then DPO."""

import json
import os
import time
from pathlib import Path

import torch

from telemetry_callbacks.transformers import TelemetryCallback
from tests.support import trl_jobs as jobs
from tests.support.accounting import QUIET

RANK = int(os.environ["RANK"])
SETTINGS = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
tally, slept = jobs.Tally(), []


def slow_on_rank_one(completions, **_):
    start = time.perf_counter()
    time.sleep(1.2 * RANK)
    slept.append(time.perf_counter() - start)
    return [0.0] * len(completions)


telemetry = TelemetryCallback(**QUIET, run_name="grpo", log_every_n_steps=5)
cycles = {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "num_iterations": 2, "max_steps": 16}
jobs.online("GRPO", [tally, slow_on_rank_one], telemetry, **cycles, **SETTINGS).train()
pairs = jobs.rows(32, "prompt", "chosen", "rejected")
jobs.offline("DPO", pairs, TelemetryCallback(**QUIET, run_name="dpo"), **SETTINGS).train()
Path(f"results-{RANK}.json").write_text(json.dumps({**vars(tally), "slept": sum(slept)}))
torch.distributed.destroy_process_group()
