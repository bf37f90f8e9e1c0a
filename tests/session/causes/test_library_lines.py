"""A line in an installed package names that package, and never hides the user's own."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks._planted_causes import line_of
from telemetry_callbacks._report.findings.causes import as_causes
from telemetry_callbacks._report.text.phrases import cause_in_words
from tests.session.causes import dispatched_input
from tests.support.accounting import report


def test_a_rank_that_waits_for_rank_zeros_batches_does_not_hide_the_datasets_line(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    ranks = []
    for rank in (0, 1):
        for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items():
            monkeypatch.setenv(name, str(value))
        ranks.append(subprocess.Popen([sys.executable, dispatched_input.__file__]))
    assert [rank.wait(200) for rank in ranks] == [0, 0]
    causes = report()["findings"][0]["causes"]
    assert (Path(causes[0]["file"]).name, causes[0]["line"]) == (
        "dispatched_input.py",
        line_of(dispatched_input.Slow.__iter__),
    )
    assert not [cause for cause in causes[1:] if cause["seconds"] > causes[0]["seconds"] / 3]


@pytest.mark.parametrize("folder", ["/env/lib/site-packages/", "/usr/lib/python3/dist-packages/"])
def test_a_librarys_line_names_its_package_and_comes_second(folder):
    found = {
        ("library", "read", f"{folder}ray/data/util.py", 151): 6.0,
        ("line", "load", "/a/data.py", 9): 3.0,
    }
    assert [cause_in_words(cause) for cause in as_causes(found, 9.0)] == [
        "data.py:9 in load, 3.0 s",
        "library ray: util.py:151 in read, 6.0 s",
    ]
