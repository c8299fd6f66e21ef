"""What all commands have in common: signals that come early, the help, and how errors print."""

import pickle
import re
import signal
import subprocess
import sys
import traceback

import pytest
from typer.testing import CliRunner

import h5feed
from h5feed_protocol.text import listing
from h5feed_server.tools.commands.app import app
from tests.daemons import H5FEED, importing_from, run
from tests.namespaces import as_pid_1

SIGNAL_AT_IMPORT = """
import os, sys

def hook(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        os.kill(os.getpid(), {number})

sys.addaudithook(hook)
"""


def signalled(folder, command, module, number, prefix=()):
    """Runs a command on a missing file, for which its status is 1 if the signal has no effect."""
    code = SIGNAL_AT_IMPORT.format(module=module, number=int(number))
    (folder / "sitecustomize.py").write_text(code)
    return subprocess.run(
        [*prefix, *H5FEED, command, folder / "absent.toml"],
        env=importing_from(folder),
        capture_output=True,
        timeout=100,
    )


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("first", [False, True], ids=["any process", "PID 1"])
@pytest.mark.parametrize("module", ["h5feed_protocol", "typer", "numpy"])
def test_serve_ends_with_0_on_a_sigterm_during_its_imports(tmp_path, module, first):
    done = signalled(tmp_path, "serve", module, signal.SIGTERM, as_pid_1() if first else ())
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_early_request_to_reload_does_not_end_serve(tmp_path):
    assert b"cannot read the config" in signalled(tmp_path, "serve", "typer", signal.SIGHUP).stderr


def test_other_commands_end_on_sigterm_as_pid_1_too(tmp_path):
    assert signalled(tmp_path, "inspect", "typer", signal.SIGTERM, as_pid_1()).returncode == 143


@pytest.mark.parametrize(
    "command", ["", "inspect", "serve", "status", "bench", "pack", "token", "cache", "cache fill"]
)
def test_the_help_shows_no_python_types(command):
    done = CliRunner().invoke(app, [*command.split(), "--help"])
    assert (done.exit_code, done.stderr) == (0, "")
    assert "--help" in done.stdout
    assert not re.search(r"<(bool|int|float|str|path|list)|BOOLEAN|INTEGER", done.stdout)


def test_the_bare_command_shows_the_help_and_no_error():
    done = run()
    assert "inspect" in done.stdout and not done.stderr.strip()


@pytest.mark.parametrize(
    "name", ["Error", "ConfigError", "DataError", "ServerUnavailable", "AuthError", "StateError"]
)
def test_an_error_prints_under_its_public_name_and_pickles(name):
    error = getattr(h5feed, name)("the cause")
    error.add_note("a note")
    copy = pickle.loads(pickle.dumps(error))
    assert type(copy) is type(error) is pickle.loads(pickle.dumps(type(error)))
    assert traceback.format_exception_only(copy) == [f"h5feed.{name}: the cause\n", "a note\n"]


def test_the_daemons_processes_pass_errors_on_without_the_client():
    script = """
import pickle, sys
from h5feed_protocol.errors import DataError, ProtocolError

for kind in (DataError, ProtocolError):
    assert type(pickle.loads(pickle.dumps(kind("why")))) is kind
assert "h5feed" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_list_never_ends_in_one_more():
    assert listing("ab", 2) == '"a", "b"'
    assert listing("abc", 2) == '"a", "b", "c"'
    assert listing("abcd", 2) == '"a", "b" and 2 more'
