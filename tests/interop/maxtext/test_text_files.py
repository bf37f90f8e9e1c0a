import codecs
import gzip
import io
import random
import tarfile
from pathlib import Path

import fsspec
import pytest

from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._interop import text_files
from telemetry_callbacks._interop.maxtext_rows import LeftOut, read_rows
from telemetry_callbacks._interop.text_files import CutShortError, read_blocks

TEXT = "".join(f"line {number} é😀\n" for number in range(2000))


def read_lines(path, progress=None):
    return (line.removesuffix("\n").encode() for lines in read_blocks(path, progress) for line in lines)


def saved(data):
    name = "file.gz" if data.startswith(b"\x1f\x8b") else "file"
    Path(name).write_bytes(data)
    return name


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_encoding_reads_as_utf8(encoding, pack, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_LENGTH", 101)
    data, sizes = pack(TEXT.encode(encoding)), []
    assert "".join(map("".join, read_blocks(saved(data), sizes.append))) == TEXT
    assert sum(sizes) == len(data)


def test_lines_do_not_depend_on_where_chunks_end(monkeypatch):
    generator = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(text_files, "_BLOCK_LENGTH", generator.randint(1, 5))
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
        (b"\x1f\x8b" + b"x" * 100, "damaged"),
        (b"\x1f\x8b\x08", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_empty_or_damaged_file_is_refused(data, cause):
    with pytest.raises(InputError, match=f"^file(.gz)?: .*{cause}"):
        list(read_lines(saved(data)))


@pytest.mark.parametrize(
    "data",
    [random.Random(0).randbytes(5000), bytes(5000), tar_archive(), gzip.compress(TEXT.encode())],
    ids=len,
)
def test_a_file_that_is_not_text_is_told_what_it_must_be(analyze, data):
    Path("file").write_bytes(data)
    assert "it must be text, or gzip with a name that ends in .gz" in analyze("file", expect=2).err


@pytest.mark.parametrize("line", [b"{\n", b"\n", b"[\n", b"{}\n", b'"step"\n', b"completed step:\n"])
def test_a_small_gzip_of_many_lines_is_refused_before_it_is_all_read(line):
    lines = 0
    with pytest.raises(InputError, match="holds little but repeats"):
        for block in read_blocks(saved(gzip.compress(line * 2_000_000))):
            lines += len(block)
    assert lines < 700_000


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
        list(read_rows(saved(b"a\n" + b"x" * 24 * 2**20), LeftOut(), sizes.append))
    assert sum(sizes) < 17 * 2**20
