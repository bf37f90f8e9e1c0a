"""A last save is whole or plainly unfinished, whatever the file system refuses and whoever shares it."""

import os
import threading
from pathlib import Path

import pytest

from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks._journal import storage
from telemetry_callbacks._training.preemption import CheckpointFolder, is_unfinished

FOLDER = Path("checkpoints")


def refuse(*_, **__):
    raise PermissionError(1, "Operation not permitted")


@pytest.fixture(params=["disk", "no links", "no renames", "bucket with no deletes"])
def file_system(request, monkeypatch):
    refused = {"disk": [], "no links": ["link"], "no renames": ["link", "rename", "utime", "chmod"]}
    for name in refused.get(request.param, ["link", "rename", "remove", "unlink", "rmdir"]):
        monkeypatch.setattr(os, name, refuse)
    if request.param not in ("disk", "no links"):
        monkeypatch.setattr(Path, "rename", refuse)
    monkeypatch.setattr(storage, "is_bucket", lambda _: request.param.startswith("bucket"))
    return request.param


def save(content, is_folder, between=lambda: None, replaces=False):
    def write(path):
        parts = [Path(path, "a"), Path(path, "b")] if is_folder else [Path(path)] * 2
        parts[0].parent.mkdir(exist_ok=True)
        with parts[0].open("a") as file:
            file.write(content)
        between()
        with parts[1].open("a") as file:
            file.write(content)

    CheckpointFolder(FOLDER, 0, 1, Guard()).save("step-3", write, replaces=replaces)


def whole_checkpoints():
    found = [p for p in FOLDER.rglob("*step-3") if ".unfinished" not in str(p) and not is_unfinished(p)]
    return sorted("".join(f.read_text() for f in ([p] if p.is_file() else p.iterdir())) for p in found)


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_save_is_written_once_and_is_never_seen_in_part(file_system, is_folder):
    seen = []
    save("x", is_folder, lambda: seen.append(whole_checkpoints()))
    assert (seen, whole_checkpoints()) == ([[]], ["xx"])
    assert os.listdir(FOLDER) == ["step-3"] or file_system == "bucket with no deletes"


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("is_folder", [False, True])
def test_a_save_that_is_cut_short_spoils_no_other(file_system, is_folder, replaces):
    save("x", is_folder)
    try:
        save("y", is_folder, refuse, replaces)
    except PermissionError:
        assert file_system in ("disk", "no links") or not replaces
    assert whole_checkpoints() == ["xx"]


@pytest.mark.parametrize("is_folder", [False, True])
def test_jobs_that_share_a_folder_and_a_step_keep_all_their_checkpoints(file_system, is_folder):
    together, in_turn = threading.Barrier(3), threading.Lock()

    def job(content):
        def meet():
            together.wait(30)
            if (
                file_system == "no links" and not is_folder
            ):  # only a link can refuse a file's name that is taken
                in_turn.acquire()

        save(content, is_folder, meet)
        if file_system == "no links" and not is_folder:
            in_turn.release()

    threads = [threading.Thread(target=job, args=(content,)) for content in "xyz"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert whole_checkpoints() == ["xx", "yy", "zz"] and (FOLDER / "step-3").exists()
