import codecs
import gzip
import io
import json
import random
import tarfile
from pathlib import Path

import fsspec
import pytest

from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._interop import text_files
from telemetry_callbacks._interop.text_files import CutShortError, read_blocks, read_chunks, refuse_deep_json

TEXT = "".join(f"line {number} é😀\n" for number in range(2000))


def read_lines(path, progress=None):
    return (line.removesuffix(b"\n") for lines in read_blocks(path, progress) for line in lines)


def saved(data):
    Path("file").write_bytes(data)
    return "file"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_encoding_reads_as_utf8(encoding, pack, monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", 101)
    data, sizes = pack(TEXT.encode(encoding)), []
    assert b"".join(read_chunks(saved(data), sizes.append)) == TEXT.encode()
    assert sum(sizes) == len(data)


def test_lines_do_not_depend_on_where_chunks_end(monkeypatch):
    generator = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(text_files, "_CHUNK_BYTES", generator.randint(1, 5))
        data = b"a" + bytes(generator.choices(b"ab\r\n", k=generator.randint(0, 20)))
        assert list(read_lines(saved(data))) == data.splitlines()


def test_zeros_from_a_crash_and_bytes_of_another_encoding_cost_no_line():
    lines = list(read_lines(saved(bytes(512) + b"first\ncaf\xe9\nlast")))
    assert lines == [bytes(512) + b"first", "caf\ufffd".encode(), b"last"]


def test_a_url_is_read():
    fsspec.filesystem("memory").pipe("/text-files/a.gz", gzip.compress(b"a\r\nb"))
    assert list(read_lines("memory://text-files/a.gz")) == [b"a", b"b"]


def tar_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("metrics.txt"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (codecs.BOM_UTF8 + b" \r\n", "empty"),
        (codecs.BOM_UTF16, "empty"),
        (gzip.compress(b""), "empty"),
        (random.Random(0).randbytes(5000), "binary"),
        (bytes(5000), "binary"),
        (tar_archive(), "binary"),
        (b"\x1f\x8b" + b"x" * 100, "damaged"),
        (b"\x1f\x8b\x08", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_text_is_refused(data, cause):
    with pytest.raises(InputError, match=f"^file: .*{cause}"):
        list(read_lines(saved(data)))


@pytest.mark.parametrize(
    ("path", "cause"), [("absent", "no such file"), (".", "folder"), ("nonsense://x", "nonsense")]
)
def test_a_path_that_is_no_file_is_refused(path, cause):
    with pytest.raises(InputError, match=cause):
        list(read_lines(path))


@pytest.mark.parametrize("count", [100, 2000])
def test_a_cut_gzip_gives_its_lines_and_then_says_so(count):
    whole, lines = TEXT.encode().splitlines()[:count], []
    with pytest.raises(CutShortError):
        for line in read_lines(saved(gzip.compress(b"\n".join(whole))[:-20])):
            lines.append(line)
    assert len(lines) > count / 2 and lines == whole[: len(lines)]


def test_a_huge_line_is_refused_before_it_is_all_read():
    sizes = []
    with pytest.raises(InputError, match="line 2 is longer than 16 MB"):
        list(read_lines(saved(b"a\n" + b"x" * 24 * 2**20), sizes.append))
    assert sum(sizes) < 17 * 2**20


def test_only_real_nesting_is_refused():
    refuse_deep_json(b"[" * 100 + b"]" * 100, "file")
    refuse_deep_json(json.dumps([{"a\\": '"' + "[" * 500}] * 500).encode(), "file")
    with pytest.raises(InputError, match=r"^file: JSON is nested more than 100"):
        refuse_deep_json(b'{"\\\\":' * 101, "file")
