"""Each check in `check_*.py`, on each backend. Select some as usual: `-k "jax and loss"`."""

import pytest

from tests.keras.checker import Checker, list_checks


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    checker = Checker(tmp_path_factory.mktemp("checks"))
    yield checker
    checker.stop()


@pytest.mark.parametrize(("backend", "name"), list_checks())
def test_check(checker, backend, name):
    checker.run(backend, name)
