"""Numbers for `step()` that count something other than optimizer steps."""

import pytest

from telemetry_callbacks import Telemetry
from tests.support.accounting import quiet, report


def run(clock, numbers, state=None, *, loads_early=False, **options):
    """Gives the state after the last step."""
    telemetry = Telemetry(**quiet(**options))
    if loads_early:
        telemetry.load_state_dict(state)
    with telemetry:
        if state and not loads_early:
            telemetry.load_state_dict(state)
        for number in numbers:
            with telemetry.step(number):
                clock.sleep(1)
        return telemetry.state_dict()


def warnings(caplog):
    return [
        message for message in caplog.messages if "step(n) takes the number of optimizer steps" in message
    ]


@pytest.mark.parametrize(
    "numbers", [range(160), range(1, 61), range(0, 640, 32), range(100, 120)], ids=str
)  # micro-batches; counting from 1; samples; a resume past the end
def test_numbers_that_pass_the_plan(clock, caplog, numbers):
    run(clock, numbers, total_steps=60)
    [warning] = warnings(caplog)
    assert "total_steps=60" in warning
    assert any("total_steps=60" in note for note in report()["notes"])


@pytest.mark.parametrize("loads_early", [False, True])
@pytest.mark.parametrize("first", [0, 20, 320])
def test_a_resume_that_contradicts_the_loaded_state(clock, caplog, first, loads_early):
    state = run(clock, range(80))
    run(clock, range(first, first + 5), state, loads_early=loads_early)
    [warning] = warnings(caplog)
    assert f"first step is {first}, but the loaded state was saved at step 80" in warning


@pytest.mark.parametrize("accumulated", [1, 4])
def test_right_numbers_get_no_warning(clock, caplog, accumulated):
    state = run(clock, sorted([*range(30)] * accumulated), total_steps=60)
    run(clock, sorted([*range(30, 60)] * accumulated), state, total_steps=60)
    assert (warnings(caplog), report()["steps"], report()["runs_in_folder"]) == ([], 60, 1)
