"""Another Unix user is a child process that gives up root."""

import multiprocessing
import os
import shutil
import socket
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import h5feed
from h5feed_protocol import addresses
from h5feed_server.daemon.claim import claim
from tests.access.setting import reads_right

STRANGER = 54321

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture
def common(monkeypatch):
    """A folder like /tmp."""
    folder = Path(tempfile.mkdtemp(prefix="h5t-", dir="/tmp"))
    folder.chmod(0o1777)
    monkeypatch.setenv("H5FEED_RUNTIME_DIR", str(folder))
    yield folder
    shutil.rmtree(folder)


def as_stranger(function, *arguments, groups=()):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _become, [groups]) as child:
        return child.submit(function, *arguments).result()


def _become(groups):
    os.setgroups(groups)
    os.setgid(STRANGER)
    os.setuid(STRANGER)


def read(address):
    return reads_right(h5feed.connect("data", address, timeout=3600))


def call(path):
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(str(path))


def plant(path, mode):
    path.parent.mkdir(exist_ok=True)
    if mode:
        path.parent.chmod(mode)
    with socket.socket(socket.AF_UNIX) as planted:
        planted.bind(str(path))


def test_by_default_only_the_owner_gets_in_and_nobody_takes_its_place(serve, datasets, common):
    daemon = serve(datasets, listen=[str(addresses.default()), f"ipc://{common}/feed.sock"])
    assert reads_right(h5feed.connect("data"))
    for address in daemon.server["listen"]:
        with pytest.raises(h5feed.AuthError, match="socket_mode"):
            as_stranger(read, address, groups=[os.getegid()])
        with pytest.raises(PermissionError):
            as_stranger(call, addresses.parse(address).path)
        with pytest.raises(PermissionError):
            as_stranger(os.unlink, addresses.parse(address).path)


@pytest.mark.slow
def test_socket_mode_660_admits_the_group_alone(serve, datasets, common):
    serve(datasets, listen=[address := f"ipc://{common}/feed.sock"], socket_mode="660", workers=1)
    assert as_stranger(read, address, groups=[os.getegid()])
    with pytest.raises(h5feed.AuthError):
        as_stranger(read, address)


@pytest.mark.slow
def test_a_private_server_admits_only_its_owner(datasets, common):
    with h5feed.open(datasets["data"]["files"], workers=1) as dataset:
        assert reads_right(dataset)
        paths = [path for path in addresses.user_folder().iterdir() if path.is_socket()]
        assert len(paths) == 2
        for path in paths:
            with pytest.raises(PermissionError):
                as_stranger(call, path)


@pytest.mark.parametrize("trick", ["a folder", "an open folder", "a link"])
def test_a_socket_that_is_planted_at_the_default_address_is_not_trusted(datasets, common, trick):
    default = addresses.default()
    if trick == "a link":
        (common / "own").mkdir(0o700)
        as_stranger(os.symlink, common / "own", default.path.parent)
    else:
        as_stranger(plant, Path(default.slot_path), 0o700 if trick == "a folder" else 0o777)
    for attempt in (
        lambda: h5feed.connect("data"),
        lambda: h5feed.open(datasets["data"]["files"]),
        lambda: claim(default, 0o600).__enter__(),
    ):
        with pytest.raises(h5feed.ConfigError, match="must be a folder of your own"):
            attempt()
