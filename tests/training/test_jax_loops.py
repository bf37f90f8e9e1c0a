"""A hand-written JAX loop, whose work is seen only through what it records."""

from tests.support.processes import run_python

LOOPS = """
import logging
import jax.numpy as jnp
import torch  # as in a job that takes its batches from a DataLoader
from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet

class Showing(logging.Handler):
    def emit(self, record):
        print(records, step, "dispatch times" in record.getMessage())

logging.getLogger("telemetry_callbacks").addHandler(Showing())
for records in ("array", "nothing"):
    with Telemetry(**quiet(run_name=records, log_every_n_steps=5)) as telemetry:
        for step in range(20):
            with telemetry.step(step):
                loss = jnp.ones(4).sum()
                telemetry.record({"loss": loss} if records == "array" else {})
with Telemetry(**quiet(run_name="not JAX", log_every_n_steps=5)) as telemetry:
    for step in range(20):
        with telemetry.step(step):
            torch.ones(4).sum()
"""


def test_only_a_jax_loop_that_records_no_array_is_warned_once_as_its_first_window_ends():
    assert run_python("-c", LOOPS).stdout.splitlines() == ["nothing 5 True"]
