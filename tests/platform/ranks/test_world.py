import json

import pytest

from telemetry_callbacks._platform.ranks.world import World, detect_world
from tests.support.processes import run_python

CLUSTER = {"chief": ["a:1"], "worker": ["b:1", "c:1"], "ps": ["d:1"]}


def tf_config(role, index):
    return {"TF_CONFIG": json.dumps({"cluster": CLUSTER, "task": {"type": role, "index": index}})}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, World()),
        ({"RANK": "3", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}, World(3, 8, 1)),
        ({"RANK": "3", "WORLD_SIZE": "8"}, World(3, 8, None)),
        ({"RANK": "3"}, World()),
        ({"RANK": "8", "WORLD_SIZE": "8"}, World()),
        ({"RANK": "-1", "WORLD_SIZE": "two"}, World()),
        (tf_config("chief", 0), World(0, 3)),
        (tf_config("worker", 1), World(2, 3)),
        (tf_config("ps", 0), World()),
        ({"TF_CONFIG": "{"}, World()),
        ({"TF_CONFIG": "[]"}, World()),
        ({"RANK": "1", "WORLD_SIZE": "2", **tf_config("chief", 0)}, World(1, 2)),
    ],
)
def test_world_from_the_environment(monkeypatch, variables, expected):
    for name in (
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "SLURM_LOCALID",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "TF_CONFIG",
    ):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert detect_world() == expected


def test_a_process_group_wins_over_the_environment(monkeypatch):
    distributed = pytest.importorskip("torch.distributed")
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "8")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert (detect_world().rank, detect_world().size) == (0, 1)
    finally:
        distributed.destroy_process_group()
    assert detect_world().size == 8


def test_looking_loads_no_framework():
    code = """
import sys
from telemetry_callbacks._platform.ranks.stores import store_available
from telemetry_callbacks._platform.timers import Timers
timers = Timers()
with timers("x", barrier=True): pass
assert timers.get_all_timers_string() and not store_available()
assert not {"torch", "jax", "tensorflow", "numpy"} & set(sys.modules)
"""
    run_python("-c", code)
