import os

import pytest

from telemetry_callbacks._session import stages
from tests.support.offline import go_offline

go_offline()
os.environ.update(TELEMETRY_CALLBACKS_STRICT="1", OMP_NUM_THREADS="1", TF_CPP_MIN_LOG_LEVEL="2")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Each test stands for a process, so no stage of an earlier one counts against its start-up.
    monkeypatch.setattr(stages, "_so_far", stages._SoFar())


@pytest.fixture
def clock(monkeypatch):
    from tests.support.clocks import ScriptedClock

    scripted = ScriptedClock()
    monkeypatch.setattr("telemetry_callbacks._core.clock.current", scripted)
    return scripted


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Apply the `warm` mark, also to the fixtures that the test is the first to use."""
    from tests.support.warm_starts import warm_starts

    if (mark := item.get_closest_marker("warm")) is None:
        return (yield)
    with warm_starts(*mark.args, **mark.kwargs):
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")
