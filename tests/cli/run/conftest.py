import json
import sys

import pytest

from telemetry_callbacks._cli.run.attach import Attachments
from telemetry_callbacks._cli.run.options import variable_for
from telemetry_callbacks._training import telemetry
from tests.support.accounting import quiet


@pytest.fixture
def under_run(monkeypatch):
    """Attaches to what this process has imported, as `run` does. `taps.stop()` stands for the exit."""
    for name, value in quiet().items():
        monkeypatch.setenv(variable_for(name), value if isinstance(value, str) else json.dumps(value))
    attachments = Attachments()
    assert telemetry.__name__ in attachments.actions
    for name in attachments.actions.keys() & sys.modules.keys():
        attachments.attach_to(name, sys.modules[name])
    yield attachments
    attachments.taps.stop()
    attachments.patches.undo()
