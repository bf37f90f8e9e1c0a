"""Real shards: FSDP2 and tensor parallelism on two ranks, and JAX on four devices."""

import pytest

from tests.support.processes import finish, run_python, start_ranks

TORCH = """
import copy, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.probes.flops import TorchFlopCount
from telemetry_callbacks._platform.probes.scalars import to_floats
from telemetry_callbacks._platform.probes.torch_norms import gradient_norm, parameter_count, parameter_norm

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
whole, batch = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3)), torch.randn(4, 5)
sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
split = parallelize_module(copy.deepcopy(whole), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

def step(model):
    notes = []
    counter = TorchFlopCount(Guard(notes.append))
    counter.start()
    model(batch).square().sum().backward()
    return counter.stop(), notes

assert step(whole) == step(sharded) == (2 * 4 * (2 * 40 + 3 * 24), [])
flops, notes = step(split)
assert flops is None and "DTensor" in notes[0], (flops, notes)

for model in sharded, split:
    optimizer = torch.optim.SGD(model.parameters())
    assert parameter_count(model.parameters()) == parameter_count(whole.parameters())
    if dist.get_rank() == 0:  # a collective here would hang
        assert gradient_norm(optimizer) is None and parameter_norm(model.parameters()) is None
        copies, parts = (DTensor.from_local(torch.tensor(2.0), mesh, [p]) for p in (Replicate(), Partial()))
        assert to_floats([copies, parts]) == [2.0, None]
    norm = gradient_norm(optimizer, may_wait=True)
    assert type(norm) is torch.Tensor
    torch.testing.assert_close(norm, gradient_norm(torch.optim.SGD(whole.parameters())))
    norm = parameter_norm(model.parameters(), may_wait=True)
    torch.testing.assert_close(norm, parameter_norm(whole.parameters()))
dist.barrier()
dist.destroy_process_group()
"""

JAX = """
import jax, jax.numpy as jnp, numpy as np
from jax._src import xla_bridge
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.probes.flops import xla_flops
from telemetry_callbacks._platform.probes.hardware import HardwareProbe
from telemetry_callbacks._platform.probes.identity import device_identity

HardwareProbe(Guard()).sample()
assert device_identity() == ("", "", None)
assert not xla_bridge.backends_are_initialized()

mesh = Mesh(np.array(jax.devices()), ("data",))
assert device_identity() == ("", "", 4)
x, w = jax.device_put(jnp.ones((8, 5)), NamedSharding(mesh, P("data"))), jnp.ones((5, 3))
manual = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
for function in jnp.matmul, manual:
    assert xla_flops(jax.jit(function), x, w, guard=Guard(print)) == 2 * 8 * 5 * 3
with jax.set_mesh(jax.make_mesh((4,), ("data",))):
    x = jax.device_put(np.ones((8, 5)), P("data"))
    assert xla_flops(jax.jit(jnp.matmul), x, np.ones((5, 3)), guard=Guard(print)) == 2 * 8 * 5 * 3
"""


@pytest.mark.warm("torch")
def test_dtensors_give_global_figures_or_none():
    ranks = start_ranks(2, "-c", TORCH)
    try:
        for rank in ranks:
            finish(rank, timeout=120)
    finally:
        for rank in ranks:
            rank.kill()


def test_jax_is_never_started_and_its_flops_cover_all_devices():
    run_python("-c", JAX, env={"JAX_NUM_CPU_DEVICES": 4, "JAX_PLATFORMS": "cpu"})
