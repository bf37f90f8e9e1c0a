import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.probes.flops import TorchFlopCount

BATCH, LENGTH, WIDTH, HIDDEN = 4, 8, 16, 32
# The first layer's input needs no gradient, which saves one of its three products.
MLP_FLOPS = 2 * BATCH * WIDTH * HIDDEN * (2 + 3)


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Dropout(0.2), nn.Linear(HIDDEN, WIDTH))


def transformer(dropout=0.0):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, HIDDEN, dropout, batch_first=True)
    return nn.Sequential(nn.Embedding(10, WIDTH), layer, copy.deepcopy(layer))


def count(work):
    notes = []
    counter = TorchFlopCount(Guard(notes.append))
    counter.start()
    try:
        work()
    finally:
        flops = counter.stop()
    assert counter.stop() == flops
    assert not _get_current_dispatch_mode_stack()
    return flops, " ".join(notes)


def count_step(model, batch):
    return count(lambda: model(batch).square().sum().backward())


def test_an_mlp_equals_the_closed_form():
    assert count_step(mlp(), torch.randn(BATCH, WIDTH)) == (MLP_FLOPS, "")


@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
def test_a_transformer_equals_the_closed_form_whatever_its_kernel(kernel):
    per_token = 6 * (4 * WIDTH**2 + 2 * WIDTH * HIDDEN) + 12 * LENGTH * WIDTH
    with sdpa_kernel(kernel):
        counted = count_step(transformer(), torch.randint(10, (BATCH, LENGTH)))
    assert counted == (2 * BATCH * LENGTH * per_token, "")


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_grouped_convolutions(layer):
    model = layer(8, 8, 3, padding=1, groups=4)
    flops, _ = count_step(model, torch.randn(2, 8, 5, 5, requires_grad=True))
    assert flops == 3 * 2 * model.weight.numel() * 2 * 25


def test_a_fused_lstm():
    model = nn.LSTM(WIDTH, HIDDEN)
    batch = torch.randn(LENGTH, BATCH, WIDTH, requires_grad=True)
    flops, _ = count(lambda: model(batch)[0].sum().backward())
    assert flops == pytest.approx(6 * LENGTH * BATCH * 4 * HIDDEN * (WIDTH + HIDDEN), rel=0.05)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputed_activations_are_not_model_work(reentrant):
    model, batch = mlp(), torch.randn(BATCH, WIDTH, requires_grad=True)
    flops, _ = count(lambda: checkpoint(model, batch, use_reentrant=reentrant).sum().backward())
    assert flops == count_step(model, batch)[0]


def test_an_optimizers_products_are_left_out_but_its_closure_is_not():
    model = nn.Sequential(nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False))
    optimizer = torch.optim.Muon(model.parameters())
    flops, _ = count(lambda: optimizer.step(lambda: model(torch.randn(BATCH, WIDTH)).sum().backward()))
    assert flops == MLP_FLOPS


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Upsample(7, mode="bilinear"))


class Multiplying(nn.Linear):
    def forward(self, batch):
        return super().forward(batch).cumprod(0).prod(1)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("build", "make_batch"),
    [
        (mlp, lambda: torch.randn(LENGTH, BATCH, WIDTH).transpose(0, 1)),
        (transformer, lambda: torch.randint(10, (BATCH, LENGTH))),
        (lambda: transformer(0.1), lambda: torch.randint(10, (BATCH, LENGTH))),
        (lambda: Multiplying(WIDTH, 8), lambda: torch.randn(BATCH, WIDTH)),
        (convolutional, lambda: torch.randn(2, 3, 6, 6)),
    ],
)
def test_weights_and_random_state_stay_bit_identical(build, make_batch, autocast):
    def train(counted):
        torch.manual_seed(0)
        model = build()
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            with torch.autocast("cpu", enabled=autocast):
                loss = model(make_batch()).float().square().mean()
            loss.backward()
            optimizer.step()

        assert count(step)[0] if counted else step() is None
        step()
        return [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]

    assert all(map(torch.equal, train(True), train(False)))


def test_counting_goes_on_after_a_node_that_must_not_see_it():
    assert (
        count_step(nn.Sequential(mlp()[0], Multiplying(HIDDEN, WIDTH)), torch.randn(BATCH, WIDTH))[0]
        == MLP_FLOPS
    )


def test_a_compiled_model_stays_compiled_and_gets_no_count():
    from torch._dynamo.backends.debugging import aot_eager

    compiles, runs = [], []

    def backend(graph, inputs):
        compiles.append(graph)
        compiled = aot_eager(graph, inputs)
        return lambda *args: (runs.append(1), compiled(*args))[1]

    model, batch = torch.compile(mlp(), backend=backend), torch.randn(BATCH, WIDTH)
    for _ in range(2):
        flops, notes = count_step(model, batch)
        assert flops is None
        assert "torch.compile" in notes
        assert "flops_per_batch" in notes
        model(batch).sum().backward()
    assert (len(compiles), len(runs)) == (1, 4)


def test_a_kernel_that_bypasses_the_dispatcher_gives_no_count():
    class FlashAttn(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x)
        backward = staticmethod(lambda context, gradient: gradient)

    model = mlp()
    flops, notes = count_step(lambda x: FlashAttn.apply(model(x)), torch.randn(BATCH, WIDTH))
    assert flops is None
    assert "FlashAttn" in notes


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: nn.Bilinear(WIDTH, WIDTH, 2)(x, x), "trilinear"),
        (lambda x: torch.eye(BATCH).to_sparse() @ mlp()(x), "sparse"),
        (nn.LayerNorm(WIDTH), "no matrix product"),
    ],
)
def test_what_cannot_be_counted_is_named(model, reason):
    flops, notes = count_step(model, torch.randn(BATCH, WIDTH))
    assert flops is None
    assert reason in notes


def test_a_custom_operator_is_noted():
    @torch.library.custom_op("probe_tests::shift", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    model = mlp()
    flops, notes = count_step(lambda x: model(shift(x)), torch.randn(BATCH, WIDTH))
    assert flops == MLP_FLOPS
    assert "probe_tests.shift" in notes


def test_a_step_that_raises_keeps_its_exception_and_gives_no_count():
    counter = TorchFlopCount(Guard())
    assert counter.stop() is None
    counter.start()
    counter.start()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        mlp()(torch.randn(BATCH, WIDTH)) @ torch.ones(3, 3)
    assert counter.stop() is None
    assert not _get_current_dispatch_mode_stack()


def test_stopping_under_the_users_own_mode_leaves_that_in_place():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    counter, model = TorchFlopCount(Guard()), mlp()
    counter.start()
    with Passing() as theirs:
        model(torch.randn(BATCH, WIDTH)).sum().backward()
        assert counter.stop() == MLP_FLOPS
        assert _get_current_dispatch_mode_stack() == [theirs]
    assert not _get_current_dispatch_mode_stack()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
