import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from telemetry_callbacks._cli import main, terminal
from telemetry_callbacks._core.version import __version__
from tests.interop.maxtext.samples import row, write
from tests.support.processes import finish, run_python, start_python

ANALYZE = ("-m", "telemetry_callbacks", "analyze")


def test_version_and_help(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"telemetry-callbacks {__version__}\n"
    for args in (["--help"], ["analyze", "--help"]):
        assert main(args) == 0
        assert "examples:\n  telemetry-callbacks " in capsys.readouterr().out
    assert main([]) == 2
    assert "analyze" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["absent.txt"], "absent.txt: no such file"),
        (["m.txt", "absent_*"], "absent_*: no file matches"),
        (["memory://absent"], "no such file"),
        (["a\nb"], "a\\nb: no such file"),
        (["."], "is a folder"),
        (["m.txt", "empty"], "empty: the file is empty"),
        (["notes"], "notes: no training steps, only 1 other line"),
        (["evaluation"], "only 1 evaluation row"),
        (["nested"], "nested too deeply"),
        (["nested-row"], "nested too deeply"),
        (["m.txt", "--output", "./m.txt"], "one of the inputs"),
        (["m.txt", "--output", "absent/out"], "absent/out: No such file"),
        (["m.txt", "--warmup-steps", "-1"], "whole number"),
        (["m.txt", "--fill-missing", "0"], "only to --format ramble"),
    ],
)
def test_bad_input_gets_one_line_with_the_cause(analyze, args, cause):
    write("m.txt", [row(0), row(1)])
    write("empty", [])
    write("notes", ["a,b"])
    write("evaluation", ['{"eval/avg_loss": 1.0, "step": 0.0}'])
    write("nested", ["[" * 100_000])
    write("nested-row", ['{"step": 1, "a": ' + "[" * 100_000 + "]" * 100_000 + "}"])
    assert cause in analyze(*args, expect=2).err


def test_a_failed_read_keeps_the_old_output(analyze):
    analyze(write("empty", []), "--output", write("out", ["old"]), expect=2)
    assert Path("out").read_text() == "old\n"


def test_starting_loads_nothing_heavy():
    script = (
        "import sys; from telemetry_callbacks._cli import main; main(['--version'])\n"
        "print({'rich', 'fsspec', 'jinja2', 'psutil', 'numpy', 'torch'} & set(sys.modules))"
    )
    assert run_python("-c", script).stdout.endswith("set()\n")


@pytest.mark.parametrize("format", ["table", "csv"])
def test_a_closed_pipe_is_quiet(format):
    with start_python(*ANALYZE, write("m.txt", map(row, range(3000))), "--format", format) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line():
    command = [sys.executable, *ANALYZE, write("m.txt", [row(0), row(1)]), "--format", "csv"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (2, "telemetry-callbacks: error: No space left on device\n")


def test_ctrl_c_is_quiet():
    os.mkfifo("pipe")
    # A test runner in the background hands its children an ignored SIGINT.
    script = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from telemetry_callbacks._cli import main; sys.exit(main(['analyze', 'pipe']))"
    )
    process = start_python("-c", script)
    with open("pipe", "w"):
        process.send_signal(signal.SIGINT)
    assert finish(process, expect=130).stderr == ""


def test_standard_input_and_an_ascii_terminal():
    result = subprocess.run(
        [sys.executable, *ANALYZE, "-"],
        input=f"{row(0, run_name='é')}\n{row(1, run_name='é')}".encode(),
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        capture_output=True,
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"\\xe9: 1 host" in result.stdout


@pytest.fixture
def screen(monkeypatch):
    """A real terminal, and a function that returns what it has been sent."""
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with open(theirs, "w", encoding="utf-8") as file:

        def shown():
            print("END", file=file, flush=True)
            data = b""
            while b"END\r\n" not in data:
                data += os.read(ours, 65536)
            return data.decode().removesuffix("END\r\n")

        yield file, shown
    os.close(ours)


def test_no_color_turns_every_style_off(screen, monkeypatch):
    file, shown = screen
    terminal.console(file).print("a", style="bold red")
    assert "\x1b[" in shown()
    monkeypatch.setenv("NO_COLOR", "1")
    terminal.console(file).print("a", style="bold red")
    assert shown() == "a\r\n"


def test_only_a_long_read_on_a_terminal_draws_a_bar(screen, monkeypatch, capsys):
    def read(long_after):
        monkeypatch.setattr(terminal, "_LONG_READ_SECONDS", long_after)
        with terminal.reading(100, "[b]Reading") as progress:
            progress(40)

    file, shown = screen
    read(0)
    assert capsys.readouterr() == ("", "")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", file)
        read(3600)
        assert shown() == ""
        read(0)
    bar = shown()
    assert "[b]Reading" in bar and "40/100" in bar
