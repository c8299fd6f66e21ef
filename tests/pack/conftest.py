import os

import pytest

from h5feed_protocol.errors import Error
from h5feed_server.tools.commands.app import app


@pytest.fixture
def pack(tmp_path, monkeypatch, capsys):
    """Runs `h5feed pack` in this process and in `tmp_path`, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def pack(*arguments):
        app(["pack", *map(str, arguments)], standalone_mode=False)
        return capsys.readouterr().out

    return pack


@pytest.fixture
def refusal(pack):
    """Gives the message of a `pack` that must fail and leave the folder as it was."""

    def refusal(*arguments):
        before = sorted(os.listdir())
        with pytest.raises(Error) as caught:
            pack(*arguments)
        assert sorted(os.listdir()) == before
        return str(caught.value)

    return refusal
