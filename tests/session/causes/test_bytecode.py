"""Which loops and calls the survey reads from bytecode, whatever the version of Python."""

import contextlib
import dis
import sys
from types import SimpleNamespace

import pytest

from telemetry_callbacks._session.causes import bytecode
from telemetry_callbacks._session.causes.step_sites import HOST_NAMES


def answers(body):
    """Runs `body`, in which `look()` notes what the survey would make of its caller's instruction."""
    seen = []

    def look(*_):
        frame = sys._getframe(1)
        caller = frame.f_back.f_code, frame.f_back.f_lasti
        in_loop = bytecode.in_loop_over_data(frame.f_code, frame.f_lasti, caller)
        is_numpy = bytecode.works_on_numpy(frame.f_code, frame.f_lasti, HOST_NAMES)
        seen.append((in_loop, bytecode.callee(frame.f_code, frame.f_lasti), is_numpy))
        return True

    class Array:
        __matmul__ = __rmatmul__ = argsort = look

        def astype(self, kind=None):
            return self

        __abs__ = astype

    names = {"look": look, "np": SimpleNamespace(linalg=SimpleNamespace(svd=look)), "contextlib": contextlib}
    names["torch"] = SimpleNamespace(as_tensor=lambda array: array)
    names["tf"] = SimpleNamespace(constant=lambda array: array)
    names["jnp"] = SimpleNamespace(asarray=lambda array: Array())
    names["jax"], names["jitted"] = SimpleNamespace(numpy=names["jnp"]), lambda *values: values
    exec("def f(self, x, layers):\n" + "".join(f"    {line}\n" for line in body.split("\n")), names)
    model = SimpleNamespace(convs=[1], batch_size=1, step=contextlib.nullcontext, mix=list)
    vars(model).update(bs=1, batch_norms=[1], hparams=SimpleNamespace(n_convs=1), numpy=Array)
    names["f"](model, [1], [1])
    return seen[0]


@pytest.mark.parametrize(
    ("body", "is_over_data"),
    [
        ("look()", False),
        ("for row in x:\n    look(row)", True),
        ("for i in range(len(x)):\n    if i >= 0:\n        look()", True),
        ("for i in range(self.batch_size):\n    look()", True),
        ("self.mix([look(row) for row in x])", True),
        ("sum(look(row) for row in x)", True),
        ("while x:\n    look(x.pop())", True),
        ("for conv in self.convs:\n    look()", False),
        ("for i in range(self.bs):\n    look()", True),
        ("for t in x:\n    look()", True),
        ("for t in range(len(x)):\n    look()", False),
        ("for conv, norm in zip(self.convs, self.batch_norms):\n    look()", False),
        ("for i in range(self.hparams.n_convs):\n    look()", False),
        ("views = x\nlist([look(view) for view in views])", False),
        ("for i, each in enumerate(layers):\n    look()", False),
        ("list([look(conv) for conv in self.convs])", False),
        ("for conv in self.convs:\n    for row in x:\n        look()", True),
        ("for row in x:\n    pass\nlook()", False),
        ("for batch in x:\n    with self.step():\n        look()", False),
        ("for batch in x:\n    with self.step():\n        for row in x:\n            look()", True),
        ("with contextlib.nullcontext():\n    pass\nlook()\nlook()\nlook()", False),
        ("try:\n    x.copy()\nexcept ValueError:\n    pass\nlook()\nlook()\nlook()", False),
    ],
)
def test_a_loop_over_samples_is_told_from_one_over_layers_or_steps(body, is_over_data):
    assert answers(body)[0] is is_over_data


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("look(len(x), 2)", ("look",)),
        ("x = [1 + np.linalg.svd(x[0] * 2, len(x))]", ("np", "linalg", "svd")),
        ("look(np.linalg)", ("look",)),
    ],
)
def test_the_running_call_is_named(body, name):
    assert answers(body)[1] == name


@pytest.mark.parametrize(
    ("body", "is_numpy"),
    [
        ("self.numpy() @ x", True),
        ("a = self.numpy().astype('d')\nb = a\nb.argsort()", True),
        ("a = self.numpy()\nx @ a", True),
        ("a = self.numpy()\nlook(x)", False),
        ("a = self.numpy()\na = torch.as_tensor(a)\nx @ a", False),
        ("x @ torch.as_tensor(self.numpy())", False),
        ("a = jax.numpy.asarray(x)\nx @ a", False),
        ("a = jnp.asarray(self.numpy())\nx @ a", False),
        ("a = tf.constant(self.numpy())\nx @ a", False),
        ("a = self.numpy()\nlook(x, a)", False),  # such as a jitted function, which leaves no frame
        ("a = self.numpy()\nb, c = jitted(x, a)\nx @ c", False),
        ("a = [self][0].numpy()\nx @ a", True),
        ("a = self.numpy()\nb = abs(a)\nx @ b", True),
        ("a = self.numpy()\nnp.linalg.svd(a)", True),
    ],
)
def test_work_on_what_numpy_gave_is_known_without_its_name(body, is_numpy):
    assert answers(body)[2] is is_numpy


def test_a_loop_around_the_line_at_which_training_began_is_over_steps():
    def script(batches, update):
        for _ in batches:
            offset = sys._getframe().f_lasti
            update()
        return offset

    code, offset = script.__code__, script([1], list)
    assert bytecode.in_loop_over_data(code, offset, None, [code.co_firstlineno + 4])
    assert not bytecode.in_loop_over_data(code, offset, None, [code.co_firstlineno + 3])


@pytest.mark.parametrize(
    ("imports", "is_numpy"),
    [("import jax.numpy as xp", False), ("from jax import numpy as xp", False), ("import numpy as xp", True)],
)
def test_a_script_works_on_numpy_only_if_that_is_the_numpy_it_imports(imports, is_numpy):
    code = compile(f"{imports}\na = xp.ones(3)\na @ a", "train.py", "exec")
    product = [each for each in dis.get_instructions(code) if each.opname.startswith("BINARY")][-1]
    assert bytecode.works_on_numpy(code, product.offset, HOST_NAMES) == is_numpy


@pytest.mark.parametrize(
    ("line", "is_numpy"),
    [
        ("jitted(state.params, a)", False),
        ("jitted(state, x.numpy())", False),
        ("jitted(a.astype(kind))", False),
        ("jitted(*a)", False),
        ("jitted(a if x else state)", False),
        ("self.update(a)", False),
        ("self.update(state, batch=a)", False),
        ("self.update(**a)", False),
        ("updates[0](a)", False),
        ("b = self.update(a); x @ b", False),
        ("jitted(state, a) @ x", False),
        ("jitted(state, a).block_until_ready()", False),
        ("float(jitted(state, a))", False),
        ("x.cpu().numpy().argsort()", True),
        ("(x * a).sum(axis=kind)", True),
        ("a[0].dot(x)", True),
        ("a.dot(*x)", True),
        ("a @ jitted(x)", True),
        ("b = np.sort(a); b @ b", True),
        ("b = scipy.linalg.inv(a); b @ b", True),
        ("np.abs(a).sum()", True),
        ("sorted(x.numpy())", True),
    ],
)
def test_what_is_called_decides_whether_a_call_works_on_numpy(line, is_numpy):
    names = {}
    exec(f"def f(self, x, state, kind):\n    a = x.numpy()\n    {line}", names)
    code = names["f"].__code__
    instructions = list(dis.get_instructions(code))
    result_dropped = max(index for index, each in enumerate(instructions) if each.opname == "POP_TOP")
    assert bytecode.works_on_numpy(code, instructions[result_dropped - 1].offset, HOST_NAMES) is is_numpy
