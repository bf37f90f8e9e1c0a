"""The checks on what differs in an older Keras. `make test` installs it into a folder of its own."""

import sys
from pathlib import Path

import pytest

from tests.keras.checker import Checker, list_checks

FOLDER = Path(sys.prefix, "old-keras")
NAMES = {
    "25_batches_in_executions_of_10_are_25_steps",
    "a_step_is_traced_as_often_and_for_the_same_shapes",
    "dispatch_stays_asynchronous_and_a_hidden_fetch_is_no_badput",
    "every_fetch_of_an_execution_is_input_wait",
    "planted_costs_land_in_their_categories",
    "the_private_parts_that_we_use_are_there",
    "uneven_batches_of_unknown_number",
    "weights_and_history_are_bit_identical",
}
CHECKS = [(backend, name) for backend, name in list_checks() if name in NAMES]


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    assert {name for _, name in CHECKS} == NAMES
    if not (FOLDER / "keras").is_dir():
        pytest.skip(f"there is no Keras in {FOLDER}")
    checker = Checker(tmp_path_factory.mktemp("checks"), first_on_path=FOLDER)
    yield checker
    checker.stop()


@pytest.mark.parametrize(("backend", "name"), CHECKS)
def test_check(checker, backend, name):
    checker.run(backend, name)
