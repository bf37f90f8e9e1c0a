"""Keeps the journals of stages that ran beside a fit, such as its test, inside that fit's folder."""

from __future__ import annotations

import contextlib
import os

from . import runs, storage

STAGES_FOLDER = "stages"
_MADE_FROM_JOURNALS = ("report.html", "summary", "tensorboard")


def stage_folder(fit_dir: str, stage: str) -> str:
    """The folder for one kind of stage. Each call of that stage is a run there."""
    return storage.join(fit_dir, STAGES_FOLDER, stage)


def stage_folders(fit_dir: str) -> list[str]:
    parent = storage.join(fit_dir, STAGES_FOLDER)
    return [storage.join(parent, name) for name, found in storage.entries(parent).items() if found.is_folder]


def fit_folder(stage_dir: str) -> str:
    return os.path.dirname(os.path.dirname(stage_dir))


def move_attempt(source: str, target: str, rank: int, token: str) -> None:
    """Move one rank's journal of an attempt to another run's folder, after the attempts that are there.

    With rank zero's last journal go the page and the other files that were made from it.
    """
    files = storage.journal_files(source, rank)
    number = max((file.number for file in runs.newest_files(target, rank)), default=0) + 1
    stem = storage.file_stem(target, rank, number, token)
    for part in (part for file in files if file.token == token for part in file.parts):
        storage.move(part, stem + part.rpartition(token)[2])
    if rank == 0 and all(file.token == token for file in files):
        for name in storage.entries(source).keys() & _MADE_FROM_JOURNALS:
            _move_tree(storage.join(source, name), storage.join(target, name))
    _remove_empty(storage.rank_folder(source, rank))


def _move_tree(source: str, target: str) -> None:
    if (found := storage.entry(source)) is not None and not found.is_folder:
        storage.move(source, target)
        return
    for name in storage.entries(source):
        _move_tree(storage.join(source, name), storage.join(target, name))
    _remove_empty(source)


def _remove_empty(folder: str) -> None:
    """Remove a folder and its parents while they are empty.

    That ends at `log_dir`, which holds the target.
    """
    if not storage.is_url(folder):
        with contextlib.suppress(OSError):
            os.removedirs(folder)
