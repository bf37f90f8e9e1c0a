import gc

import pytest


@pytest.fixture
def small_heap():
    """What other tests have left behind would make each full collection a finding of its own."""
    gc.freeze()
    yield
    gc.unfreeze()
