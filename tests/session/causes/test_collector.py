import gc

import pytest

from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet


def full_collections():
    return gc.get_stats()[-1]["collections"]


@pytest.mark.skipif(gc.get_threshold() != (700, 10, 10), reason="this Python collects in another way")
def test_a_full_collection_that_is_nearly_due_comes_before_the_first_step(monkeypatch):
    kept = []

    def make_sinks_that_leave_one_nearly_due(*_):
        gc.collect()
        gc.disable()
        kept.append([set() for _ in range(len(gc.get_objects()) // 2)])
        for generation in [1] * 10 + [0] * 11:
            gc.collect(generation)
        gc.enable()
        kept.append(full_collections())

    monkeypatch.setattr(
        "telemetry_callbacks._session.session.make_sinks", make_sinks_that_leave_one_nearly_due
    )
    with Telemetry(**quiet()) as telemetry, telemetry.step(0):
        at_the_start = full_collections()
        kept.append([set() for _ in range(2000)])
        assert full_collections() == at_the_start == kept[1] + 1
