"""The journal on S3, through the real s3fs, and on folders that act as mounted buckets do."""

import builtins
import errno
import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import fsspec
import psutil
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._journal import storage, summaries, writer
from telemetry_callbacks._session import journal
from tests.support.long_runs import Job, write_attempt
from tests.support.s3 import BUCKET, s3  # noqa: F401
from tests.support.sinks import wait_until
from tests.support.synthetic import EPOCH

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
QUIET = {"run_name": "run", "print_summary": False, "system_interval_seconds": None}


def steps(telemetry, clock, first, last):
    for step in range(first, last):
        with telemetry.step(step):
            clock.sleep(1)


def steps_in(folder):
    try:
        return load_report(folder).to_dict()["steps"]
    except ValueError:
        return None


def test_credentials_limited_to_a_prefix_are_enough(s3, clock, caplog):  # noqa: F811
    s3.prefix = "team/"
    with Telemetry(log_dir=f"s3://{BUCKET}/team/logs", sinks=["tensorboard"], **QUIET) as telemetry:
        steps(telemetry, clock, 0, 60)
    assert caplog.messages == []
    assert load_report(telemetry.run_dir).to_dict()["seconds"]["productive"] == 60
    assert {"journal", "tensorboard", "report.html"} <= set(storage.entries(telemetry.run_dir))
    with pytest.raises(PermissionError):
        storage.write_whole(f"s3://{BUCKET}/other/file", b"")


def test_a_mistyped_bucket_is_one_warning_and_is_not_created(s3, clock, caplog):  # noqa: F811
    with Telemetry(log_dir="s3://buckte/logs", sinks=[], **QUIET) as telemetry:
        steps(telemetry, clock, 0, 3)
    [warning] = caplog.messages
    assert "bucket does not exist" in warning
    assert ("PUT", "/buckte") not in s3.requests
    assert fsspec.filesystem("s3").ls("", refresh=True) == [BUCKET]


def test_the_journal_is_whole_after_an_outage(s3, clock, caplog, monkeypatch):  # noqa: F811
    monkeypatch.setattr(journal, "_BUCKET_PAUSE_SECONDS", 0.05)
    folder = f"s3://{BUCKET}/logs/run"
    with Telemetry(log_dir=f"s3://{BUCKET}/logs", sinks=[], **QUIET) as telemetry:
        steps(telemetry, clock, 0, 10)
        wait_until(lambda: steps_in(folder) == 10)
        s3.stop()
        steps(telemetry, clock, 10, 20)
        wait_until(lambda: caplog.messages)
        s3.start()
        wait_until(lambda: steps_in(folder) == 20)
        steps(telemetry, clock, 20, 30)
    figures = load_report(folder).to_dict()
    assert (figures["seconds"]["productive"], figures["skipped_lines"], figures["dropped_records"]) == (
        30,
        0,
        0,
    )
    assert len(caplog.messages) == 1


def test_a_long_journal_on_s3_is_summarised_there(s3, monkeypatch):  # noqa: F811
    monkeypatch.setattr(summaries, "TAIL_BYTES", 50_000)
    monkeypatch.setattr(writer, "_SEGMENT_BYTES", 30_000)
    content = write_attempt("run", Job(2, 1, 4), 1, EPOCH, 0, 1500, "completed").read_bytes()
    folder = f"s3://{BUCKET}/run"
    uploads = writer.Writer(folder, 0, 1, f"{1:012x}")
    for first in range(0, len(content), 31_007):
        uploads.write(bytearray(content[first : first + 31_007]), b"")
    expected = load_report("run", last_seconds=333).to_dict() | {"run_dir": folder}
    assert load_report(folder, last_seconds=333).to_dict() == expected
    s3.requests.clear()
    assert load_report(folder).to_dict()["steps"] == 1500
    assert (
        len({path for _, path in s3.requests if path.endswith(".jsonl")}) <= 3 < len(uploads.file.parts) / 5
    )


class Mountpoint:
    """The log folder as Mountpoint for S3 shows it: no append, no rename, and overwriting only if allowed."""

    def __init__(self, monkeypatch, may_overwrite):
        real_os_open, real_open = os.open, builtins.open

        def refuse(path, number):
            if "/telemetry/" in str(path):
                raise OSError(number, os.strerror(number), path)

        def os_open(path, flags, *mode, **options):
            if flags & os.O_APPEND and os.path.exists(path):
                refuse(path, errno.EPERM)
            return real_os_open(path, flags, *mode, **options)

        def open_file(path, mode="r", *rest, **options):
            if ("a" in mode or ("w" in mode and not may_overwrite)) and os.path.exists(path):
                refuse(path, errno.EPERM)
            return real_open(path, mode, *rest, **options)

        monkeypatch.setattr(os, "open", os_open)
        monkeypatch.setattr(builtins, "open", open_file)
        monkeypatch.setattr(os, "replace", lambda source, target: refuse(target, errno.ENOSYS))


@pytest.mark.parametrize("may_overwrite", [True, False])
def test_a_mount_without_append_or_rename_keeps_a_whole_journal(may_overwrite, clock, monkeypatch, caplog):
    monkeypatch.setattr(journal, "_BUCKET_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(journal, "_WRITE_ONCE_PAUSE_SECONDS", 0.01)
    Mountpoint(monkeypatch, may_overwrite)
    with Telemetry(sinks=[], upload_interval_seconds=0.1, **QUIET) as telemetry:
        for done in (5, 10, 15):
            steps(telemetry, clock, done - 5, done)
            wait_until(lambda done=done: steps_in("telemetry/run") == done)
    figures = load_report("telemetry/run").to_dict()
    assert (figures["status"], figures["seconds"]["productive"], figures["skipped_lines"]) == (
        "completed",
        15,
        0,
    )
    assert "</html>" in Path("telemetry/run/report.html").read_text()
    assert not list(Path("telemetry").rglob("*.partial"))
    assert ["--allow-overwrite" in message for message in caplog.messages] == [True] * (not may_overwrite)


def test_a_file_on_gcsfuse_changes_once_a_second_at_most(clock, monkeypatch):
    mount = SimpleNamespace(device="bucket", fstype="fuse.gcsfuse", mountpoint=os.path.realpath("telemetry"))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    monkeypatch.setattr(storage, "_mounted_buckets", storage._mounted_buckets.__wrapped__)
    changes, write = [], storage._write
    monkeypatch.setattr(storage, "_write", lambda *call: (changes.append(time.monotonic()), write(*call)))
    with Telemetry(sinks=[], upload_interval_seconds=0.1, html_report=False, **QUIET) as telemetry:
        count = 0
        while len(changes) < 3:
            steps(telemetry, clock, count, count + 1)
            count += 1
            time.sleep(0.02)
    assert changes[1] - changes[0] > 0.9 < changes[2] - changes[1]
    assert steps_in("telemetry/run") == count


def test_a_client_that_retries_for_long_holds_up_neither_training_nor_the_end(clock, monkeypatch, caplog):
    """As gcsfs does when it is answered 429."""
    throttled, upload = threading.Event(), MemoryFileSystem.pipe_file
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda *call: (throttled.wait(60), upload(*call)))
    log_dir = f"memory://{os.urandom(4).hex()}"
    with Telemetry(log_dir=log_dir, sinks=[], close_timeout_seconds=0.5, **QUIET) as telemetry:
        steps(telemetry, clock, 0, 100)
    assert any("not written within" in message for message in caplog.messages)
    throttled.set()
    wait_until(lambda: steps_in(f"{log_dir}/run") == 100)


def test_a_write_that_fails_as_late_as_its_close_is_neither_lost_nor_repeated(monkeypatch):
    appender, pending, close = writer.Writer("run", 0, 1, "ab"), bytearray(b"one\n"), os.close
    appender.write(pending, b"")

    def lose_the_end(descriptor):
        os.ftruncate(descriptor, 6)
        close(descriptor)
        raise OSError(errno.EIO, "The server did not take it")

    pending += b"two\n"
    with monkeypatch.context() as patch, pytest.raises(OSError, match="did not take"):
        patch.setattr(os, "close", lose_the_end)
        appender.write(pending, b"")
    pending += b"three\n"
    appender.write(pending, b"")
    assert b"".join(appender.file.chunks()) == b"one\ntwo\nthree\n"
