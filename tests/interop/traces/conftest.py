import json

import pytest

from telemetry_callbacks._cli import main


@pytest.fixture
def profile(capsys):
    """Run the command, and give its JSON, its text, or the one line of its refusal."""

    def run(*args, text=False, refused=False):
        code = main(["profile", *map(str, args), *([] if text else ["--json"])])
        out, err = capsys.readouterr()
        assert code == (2 if refused else 0), err
        if refused:
            assert out == "" and err.count("\n") == 1, err
            return err
        return out if text else json.loads(out)

    return run
