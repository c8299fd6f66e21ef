"""What all commands have in common: signals that come early, the help, and how errors print."""

import os
import signal
import subprocess

import pytest

from tests.daemons import H5FEED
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
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        timeout=100,
    )


@pytest.mark.parametrize("first", [False, True], ids=["any process", "PID 1"])
@pytest.mark.parametrize("module", ["h5feed_protocol", "typer", "numpy"])
def test_serve_ends_with_0_on_a_sigterm_during_its_imports(tmp_path, module, first):
    done = signalled(tmp_path, "serve", module, signal.SIGTERM, as_pid_1() if first else ())
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_early_request_to_reload_does_not_end_serve(tmp_path):
    assert b"cannot read the config" in signalled(tmp_path, "serve", "typer", signal.SIGHUP).stderr


def test_other_commands_end_on_sigterm_as_pid_1_too(tmp_path):
    assert signalled(tmp_path, "inspect", "typer", signal.SIGTERM, as_pid_1()).returncode == 143
