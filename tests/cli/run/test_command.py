"""The command itself, around processes that import no framework."""

import os
import shutil
import signal
import sys
import venv
from pathlib import Path

import pytest

from telemetry_callbacks._cli import main
from telemetry_callbacks._cli.run import startup
from telemetry_callbacks._cli.run.attach import Attachments
from telemetry_callbacks._cli.run.options import value_of
from telemetry_callbacks._cli.run.startup._telemetry_autostart import WATCHED
from tests.support.offline import ROOT
from tests.support.processes import finish, run_python, start_python

RUN = ("-m", "telemetry_callbacks", "run")
OF_THE_WHEEL = {"_telemetry_switch", "warnings", "importlib"} | {
    f"importlib.{name}" for name in ("machinery", "_bootstrap", "_bootstrap_external")
}
NOTHING = "no training was seen"


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield
    assert not list(folder.iterdir())


def test_output_arguments_and_exit_code_are_the_commands_own():
    script = "import sys; print(sys.argv[1:], sys.path); print('mine', file=sys.stderr); sys.exit(7)"
    arguments = ("-c", script, "--set", "x y", "--", "--help")
    bare = run_python(*arguments, expect=7)
    measured = run_python(*RUN, "--", sys.executable, *arguments, expect=7)
    assert measured.stdout == bare.stdout
    mine, ours = measured.stderr.splitlines()
    assert mine == "mine" and NOTHING in ours and "torch optimizer" in ours
    assert not Path("telemetry").exists()


def test_a_shell_script_is_told_once_that_nothing_trained():
    done = run_python(*RUN, "--", "sh", "-c", f"{sys.executable} -c 'print(1)'; echo 2; exit 3", expect=3)
    assert (done.stdout, done.stderr.count(NOTHING), done.stderr.count("\n")) == ("1\n2\n", 1, 1)


def test_a_journal_from_another_host_shows_that_something_trained():
    done = run_python(*RUN, "--log-dir", "logs", "--", "mkdir", "-p", "logs/job/journal/rank-00000")
    assert done.stderr == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE])
def test_the_command_has_our_process_and_gets_its_signals(number):
    process = start_python(*RUN, "--", "sh", "-c", "echo $$; exec sleep 60")
    assert int(process.stdout.readline()) == process.pid
    process.send_signal(number)
    finish(process, expect=-number)


def test_a_python_that_never_trains_loads_nothing_and_runs_its_own_sitecustomize():
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("MARK = 'ran'")
    script = "import sys, sitecustomize; print(sitecustomize.MARK, *sorted(sys.modules))"
    environment = {"PYTHONPATH": os.pathsep.join([os.path.abspath("own"), os.environ["PYTHONPATH"]])}
    bare = run_python("-c", script, env=environment).stdout.split()
    measured = run_python(*RUN, "--", sys.executable, "-c", script, env=environment).stdout.split()
    assert measured[0] == "ran"
    assert set(measured) - set(bare) <= {"_telemetry_autostart", "__future__", "atexit"} | OF_THE_WHEEL


def test_a_python_without_the_package_runs_on_with_one_warning():
    venv.create("other")
    Path("torch.py").write_text("")
    line = "other/bin/python -c 'import torch; print(6 * 7)'"
    done = run_python(*RUN, "--", "sh", "-c", f"export PYTHONPATH=${{PYTHONPATH%%:*}}; {line}; {line}")
    (warning,) = done.stderr.splitlines()
    assert done.stdout == "42\n42\n" and "lacks this package" in warning


@pytest.mark.parametrize(("switch", "is_on"), [("1", True), ("0", False)])
def test_one_variable_switches_it_on_where_the_wheel_is_installed(switch, is_on):
    Path(folder := "site-packages").mkdir()
    for name in ("telemetry_autostart.pth", "_telemetry_switch.py"):
        assert f'{name}" = "{name}"' in (ROOT / "pyproject.toml").read_text()
        shutil.copy(Path(startup.__file__).with_name(name), folder)
    script = (
        f"import site; site.addsitedir({folder!r}); from telemetry_callbacks import Telemetry; "
        "print(Telemetry().run_dir)"
    )
    variables = {"TELEMETRY_AUTO": switch, "TELEMETRY_SET_RUN_NAME": "job", "TELEMETRY_SET_LOG_DIRR": "x"}
    done = run_python("-c", script, env=variables)
    assert done.stdout.strip() == (os.path.abspath("telemetry/job") if is_on else "None")
    assert ("TELEMETRY_SET_LOG_DIRR is ignored" in done.stderr) == is_on


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "log_every_n_step=5"], "The nearest is log_every_n_steps."),
        (["--set", "cost=2"], "The nearest is cost_per_device_hour."),
        (["--set", "log_every_n_steps=often"], "must be a whole number above 0, not 'often'"),
        (["--set", "html_report"], "--set takes OPTION=VALUE"),
        (["--set", "sinks=tensorbord"], "tensorboard"),
        (["--run-name", "../up"], "names a folder inside log_dir"),
    ],
)
def test_a_wrong_option_is_refused_before_the_command_starts(capsys, monkeypatch, arguments, message):
    monkeypatch.setattr(os, "execvp", lambda *_: pytest.fail("the command was started"))
    assert main(["run", *arguments, "--", "true"]) == 2
    assert message in capsys.readouterr().err


def test_a_command_that_cannot_be_run(capsys):
    Path("train.py").touch()
    assert "Did you mean: python ./train.py" in run_python(*RUN, "--", "./train.py", expect=126).stderr
    assert run_python(*RUN, "--", "no-such-command", expect=127).stderr.count("\n") == 1
    assert main(["run", "--"]) == 2 and "Give the command" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "text", "value"),
    [
        ("run_name", "2024", "2024"),
        ("html_report", "False", False),
        ("hang_timeout_seconds", "none", None),
        ("peak_flops_per_second", "989e12", 989e12),
        ("cost_per_device_hour", ".5", 0.5),
        ("flops_per_batch", "auto", "auto"),
        ("sinks", "console, tensorboard", ["console", "tensorboard"]),
        ("sinks", "[]", []),
        ("sinks", "none", []),
        ("labels", "team=vision,year=2027", {"team": "vision", "year": "2027"}),
        ("labels", '{"team": "a,b"}', {"team": "a,b"}),
    ],
)
def test_values_as_people_write_them(option, text, value):
    assert value_of(option, text) == value


def test_each_watched_module_has_an_action_and_patch_torch_turns_off_those_on_torch(monkeypatch):
    assert Attachments().actions.keys() == WATCHED
    monkeypatch.setenv("TELEMETRY_SET_PATCH_TORCH", "false")
    assert not any(name.startswith(("torch", "accelerate")) for name in Attachments().actions)
