"""A process has one Keras for life, so `make test-keras` runs `check_*.py` once for each backend."""

import os
from pathlib import Path

import pytest

OLD_KERAS = Path(__file__).parents[2] / "requirements" / "old-keras.txt"
# The checks on what differs in an older Keras.
FOR_OLD_KERAS = {
    "test_25_batches_in_executions_of_10_are_25_steps",
    "test_a_step_is_traced_as_often_and_for_the_same_shapes",
    "test_dispatch_stays_asynchronous_and_a_hidden_fetch_is_no_badput",
    "test_every_fetch_of_an_execution_is_input_wait",
    "test_planted_costs_land_in_their_categories",
    "test_the_private_parts_that_we_use_are_there",
    "test_uneven_batches_of_unknown_number",
    "test_weights_and_history_are_bit_identical",
}


@pytest.hookimpl(tryfirst=True)  # before `-k` leaves any out
def pytest_collection_modifyitems(items):
    """With OLD_KERAS set, run only the checks for an older Keras, and fail if that is not the one found."""
    if not os.environ.get("OLD_KERAS"):
        return
    import keras

    if f"keras=={keras.__version__}" not in OLD_KERAS.read_text().split():
        raise pytest.UsageError(f"Keras {keras.__version__} was imported, and not that of {OLD_KERAS.name}")
    items[:] = [item for item in items if item.originalname in FOR_OLD_KERAS]
    if missing := FOR_OLD_KERAS - {item.originalname for item in items}:
        raise pytest.UsageError(f"These checks are gone: {sorted(missing)}")
