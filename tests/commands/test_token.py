import os
import re
import stat

import pytest

from h5feed_protocol.errors import ConfigError
from h5feed_server.tools.commands.app import token
from tests.daemons import run


def test_a_token_is_new_private_and_never_printed(tmp_path, capsys):
    done = run("token", tmp_path / "one", umask=0)
    token(tmp_path / "two")

    one, two = ((tmp_path / name).read_text() for name in ("one", "two"))
    assert done.returncode == 0
    assert re.fullmatch(r"[0-9a-f]{64}\n", one) and one != two
    assert stat.S_IMODE((tmp_path / "one").stat().st_mode) == 0o600
    assert one.strip() not in done.stdout + done.stderr


def test_an_existing_file_is_kept(tmp_path):
    (tmp_path / "token").write_text("in use")
    with pytest.raises(ConfigError, match="exists"):
        token(tmp_path / "token")
    assert (tmp_path / "token").read_text() == "in use"


def test_a_link_is_not_followed(tmp_path):
    (tmp_path / "token").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ConfigError, match="exists"):
        token(tmp_path / "token")
    assert os.listdir(tmp_path) == ["token"]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent/token.*check the folder"):
        token(tmp_path / "absent" / "token")
