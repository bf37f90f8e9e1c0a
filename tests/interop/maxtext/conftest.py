import json
from types import SimpleNamespace

import pytest

from telemetry_callbacks._cli import main


@pytest.fixture
def analyze(capsys):
    """Run the command, in JSON unless told otherwise."""

    def run(*args, format="json", expect=0):
        code = main(["analyze", *map(str, args), "--format", format])
        out, err = capsys.readouterr()
        assert expect is None or code == expect, err
        if code:
            assert out == "" and err.count("\n") == 1, err
        return SimpleNamespace(
            code=code, out=out, err=err, json=json.loads(out) if out and format == "json" else None
        )

    return run
