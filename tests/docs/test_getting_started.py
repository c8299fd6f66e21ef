"""Follows docs/getting-started.md from top to bottom."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.daemons import H5FEED, run

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_every_step_works_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, daemon, scripts = (ROOT / "docs/getting-started.md").read_text(), None, 0
    try:
        for language, text in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
            if language == "python":
                subprocess.run([sys.executable, "-c", text], check=True, timeout=100)
                scripts += 1
            elif language == "toml":
                Path("feed.toml").write_text(text)
            elif text.startswith("$ h5feed serve"):
                daemon = subprocess.Popen([*H5FEED, *shlex.split(text)[2:]])
            elif text.startswith("$ h5feed"):
                assert run(*shlex.split(text)[2:]).returncode == 0
    finally:
        if daemon:
            daemon.terminate()
    assert (daemon.wait(20), scripts) == (0, 3)
