import jax
import jax.numpy as jnp
import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._platform.probes.flops import xla_flops

BATCH, LENGTH, WIDTH, HIDDEN, LAYERS = 4, 8, 16, 32, 3


def count(function, *args):
    notes = []
    return xla_flops(function, *args, guard=Guard(notes.append)), " ".join(notes)


def training_step(loss):
    def step(weights, batch):
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, batch))

    return jax.jit(step, donate_argnums=0)


def test_an_mlp_equals_the_closed_form_and_nothing_is_run_or_donated():
    calls = []

    def loss(weights, batch):
        jax.debug.callback(lambda: calls.append(1))
        return (jax.nn.relu(batch @ weights[0]) @ weights[1]).var()

    weights = [jnp.ones((WIDTH, HIDDEN)), jnp.ones((HIDDEN, WIDTH))]
    assert count(training_step(loss), weights, jnp.ones((BATCH, WIDTH))) == (10 * BATCH * WIDTH * HIDDEN, "")
    assert not calls
    assert not weights[0].is_deleted()


@pytest.mark.parametrize("wrap", [lambda layer: layer, jax.checkpoint])
def test_a_scanned_transformer_equals_the_closed_form(wrap):
    def layer(x, weights):
        projections, up, down = weights
        q, k, v = (x @ projections[i] for i in range(3))
        x = x + jax.nn.softmax(q @ k.swapaxes(1, 2)) @ v @ projections[3]
        return x + jax.nn.gelu(x @ up) @ down, None

    shapes = [(4, WIDTH, WIDTH), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    weights = tuple(jax.ShapeDtypeStruct((LAYERS, *shape), "bfloat16") for shape in shapes)
    step = training_step(lambda weights, batch: jax.lax.scan(wrap(layer), batch, weights)[0].var())
    per_token = 6 * (4 * WIDTH**2 + 2 * WIDTH * HIDDEN) + 12 * LENGTH * WIDTH
    batch = jax.ShapeDtypeStruct((BATCH, LENGTH, WIDTH), "bfloat16")
    assert count(step, weights, batch) == (LAYERS * BATCH * LENGTH * per_token, "")


def test_a_strided_convolution():
    step = training_step(lambda w, x: jax.lax.conv(x * w.sum(), w, (2, 2), "VALID").var())
    flops, _ = count(step, jnp.ones((8, 3, 3, 3)), jnp.ones((BATCH, 3, 9, 9)))
    assert flops == 3 * 2 * (8 * 3 * 3 * 3) * BATCH * 4 * 4


def test_loops_and_branches_without_products_do_not_matter():
    def function(x):
        y = jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: y * 2, x @ x)
        return jax.lax.cond(y[0, 0] > 0, jnp.sin, jnp.cos, y)

    assert count(function, jnp.ones((4, 4))) == (2 * 4**3, "")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: y @ y, x), "while loop"),
        (lambda x: jax.lax.cond(x[0, 0] > 0, lambda y: y @ y, lambda y: y, x), "conditional"),
        (lambda x: jax.ffi.ffi_call("kernel", jax.ShapeDtypeStruct((4, 4), "float32"))(x @ x), "ffi_call"),
        (lambda x: x + 1, "no matrix product"),
        (lambda x: x @ jnp.ones(3), "TypeError"),
    ],
)
def test_what_cannot_be_counted_is_named(function, reason):
    flops, notes = count(jax.jit(function), jnp.ones((4, 4)))
    assert flops is None
    assert reason in notes
