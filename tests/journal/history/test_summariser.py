"""The process that folds long journals, started beside a job that forks and holds files."""

import fcntl
import os
import select
from concurrent.futures import ThreadPoolExecutor

from telemetry_callbacks._session import summariser


def test_it_starts_while_a_forked_loader_worker_holds_every_pipe(monkeypatch, tmp_path):
    make_pipe, copies = os.pipe, []

    def inherited_pipe():
        ends = make_pipe()
        copies.extend(map(os.dup, ends))
        return ends

    monkeypatch.setattr(os, "pipe", inherited_pipe)
    with ThreadPoolExecutor(1) as pool:
        try:
            process = pool.submit(summariser._start, str(tmp_path), "token", "page").result(10)
        finally:
            for copy in copies:
                os.close(copy)
    process.kill()
    process.wait()


def test_it_keeps_none_of_the_jobs_descriptors(tmp_path):
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)  # as native libraries leave theirs
    fcntl.flock(folder := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)  # so that it stays
    process = summariser._start(str(tmp_path), "token", "page")
    try:
        os.close(writer)
        assert select.select([reader], [], [], 60)[0] and os.read(reader, 1) == b""
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()
        os.close(reader)
        os.close(folder)
