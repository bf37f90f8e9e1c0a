import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from telemetry_callbacks._platform.probes.scalars import to_floats
from telemetry_callbacks._platform.probes.torch_norms import gradient_norm, parameter_count, parameter_norm


def optimizer_with(*gradients):
    parameters = [nn.Parameter(torch.zeros(g.shape, dtype=g.dtype, device=g.device)) for g in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return torch.optim.SGD([*parameters, nn.Parameter(torch.ones(1))])


def test_the_gradient_norm_is_what_clipping_sees_and_reads_no_value():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func is not torch.ops.aten._local_scalar_dense.default
            return func(*args, **(kwargs or {}))

    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
    model(torch.randn(3, 4)).sum().backward()
    optimizer = torch.optim.SGD(model.parameters())
    with Watching():
        norm, unscaled = gradient_norm(optimizer), gradient_norm(optimizer, torch.tensor([1024.0]))
        weights = parameter_norm(model.parameters())
    assert (norm.shape, unscaled.shape, weights.requires_grad) == ((), (), False)
    assert norm.item() == pytest.approx(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
    assert unscaled.item() == pytest.approx(norm.item() / 1024)
    assert weights.item() == pytest.approx(nn.utils.parameters_to_vector(model.parameters()).norm().item())


@pytest.mark.parametrize(
    ("gradients", "expected"),
    [
        ([torch.full((100,), 60000, dtype=torch.float16)], 600000),
        ([torch.ones(10000, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.float64)], 100),
        ([torch.tensor([3 + 4j]), torch.tensor([12.0])], 13),
        ([torch.sparse_coo_tensor([[1, 1, 2]], [1.0, 2.0, 4.0], (5,), check_invariants=True)], 5),
        ([torch.empty(0), torch.tensor([2.0])], 2),
        ([torch.tensor([math.inf])], math.inf),
    ],
)
def test_awkward_gradients(gradients, expected):
    assert gradient_norm(optimizer_with(*gradients)).item() == pytest.approx(expected)


def test_no_gradients_give_no_norm():
    assert gradient_norm(optimizer_with()) is None
    assert parameter_norm([]) is None


def test_tied_weights_count_once_and_frozen_ones_not_at_all():
    tied, frozen = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(9), requires_grad=False)
    assert parameter_count([tied, frozen, tied]) == 4
    assert parameter_norm([tied, frozen, tied]).item() == 2
    assert parameter_count(nn.LazyLinear(3).parameters()) is None


@pytest.mark.parametrize(
    ("marks", "count"), [({"_is_flat_param": True}, None), ({"ds_id": 0, "ds_numel": 8}, 8)]
)
def test_one_ranks_part_is_never_taken_for_the_whole(marks, count):
    optimizer = optimizer_with(torch.ones(2))
    shard = optimizer.param_groups[0]["params"][0]
    vars(shard).update(marks)
    assert gradient_norm(optimizer, may_wait=True) is None
    assert parameter_norm([shard], may_wait=True) is None
    assert parameter_count([shard]) == count


def test_numbers_and_one_element_tensors_become_floats():
    import jax.numpy as jnp
    import tensorflow as tf

    values = [2.0, 2, Fraction(2), np.float16(2), np.array([[2]]), torch.tensor(2), torch.tensor([[2.0]])]
    values += [nn.Parameter(torch.tensor(2.0)), torch.ones(1, requires_grad=True).bfloat16() * 2]
    values += [jnp.array(2), jnp.array([2], "bfloat16"), tf.constant(2.0, "bfloat16"), tf.Variable([2.0])]
    floats = to_floats(values)
    assert floats == [2.0] * len(values)
    assert {type(number) for number in floats} == {float}
    assert to_floats([True, np.True_, math.inf]) == [1.0, 1.0, math.inf]
    assert math.isnan(to_floats([torch.tensor(math.nan)])[0])


def test_anything_else_is_none_and_spoils_nothing():
    import jax.numpy as jnp
    import tensorflow as tf

    deleted = jnp.array(1.0)
    deleted.delete()
    values = ["1.5", b"1", None, [1.0], {}, 1j, 10**400, np.array("1"), np.complex64(1), np.ones(2), deleted]
    values += [torch.ones(2), torch.ones(0), torch.tensor(1j), torch.ones((), device="meta"), jnp.ones(2)]
    values += [tf.constant("1"), tf.ones(2), np.ndarray]
    assert to_floats([*values, 3]) == [None] * len(values) + [3.0]


def test_a_sparse_gradient_on_a_device_is_coalesced_only_on_request(monkeypatch):
    embedding = torch.nn.Embedding(5, 1, sparse=True)
    embedding(torch.tensor([1, 1, 2, 2, 2, 2])).sum().backward()
    optimizer = torch.optim.SGD(embedding.parameters())
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert gradient_norm(optimizer) is None
    assert float(gradient_norm(optimizer, may_wait=True)) == pytest.approx(20**0.5)
