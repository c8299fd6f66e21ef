"""The released version's source, taken from the repository's history."""

import os
import subprocess
from pathlib import Path

import pytest

COMMIT = "de9bcdc"
_FOLDERS = "client", "protocol", "server"


def extract(folder):
    """Skips the test where the history is absent, as in a shallow clone or a source archive."""
    command = ["git", "-C", Path(__file__).parents[2], "archive", COMMIT, *_FOLDERS]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"this needs git, and the released commit {COMMIT} in the history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def environment(folder):
    """One in which Python finds the extracted release before the installed h5feed."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(folder / name) for name in _FOLDERS)}
