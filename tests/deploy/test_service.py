"""The daemon as a service: what it tells systemd and its log, and how it reloads."""

import os
import re
import socket

import h5py
import numpy as np
import pytest

import h5feed
from tests.daemons import TRANSPORTS


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    path = tmp_path_factory.mktemp("service") / "data.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.arange(1000), chunks=(50,), compression="gzip")
        file["y"] = np.arange(30)
    return {"train": {"files": path, "fields": ["x"]}, "test": {"files": path, "fields": ["y"]}}


@pytest.fixture(scope="module")
def daemon(serve_module, datasets):
    return serve_module(datasets, workers=1)


@pytest.mark.slow
def test_systemd_hears_of_each_state_and_of_readiness_only_once_it_holds(serve, datasets):
    env = dict(os.environ)
    daemon = serve(datasets, workers=1, env=env, start=False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        env["NOTIFY_SOCKET"] = str(daemon.folder / "notify")
        systemd.bind(env["NOTIFY_SOCKET"])
        systemd.settimeout(100)

        daemon.start(wait=False)
        assert systemd.recv(999) == b"READY=1"
        assert "train: 1,000 samples" in daemon.log
        daemon.reload({"train": {"files": "absent.h5"}})
        assert re.fullmatch(rb"RELOADING=1\nMONOTONIC_USEC=\d+", systemd.recv(999))
        assert systemd.recv(999) == b"READY=1"
        assert daemon.stop() == 0
        assert systemd.recv(999) == b"STOPPING=1"


def test_the_log_gives_datasets_addresses_and_a_line_that_connects(daemon):
    log = daemon.log

    assert re.search('train: 1,000 samples of "x"; a full shuffle', log)
    assert re.search('test: 30 samples of "y"; a full shuffle', log)
    assert daemon.ipc in log and daemon.tcp in log
    with eval(re.search(r"h5feed\.connect\(.*\)", log)[0]) as dataset:
        assert len(list(h5feed.Loader(dataset, 100))) == 10
    assert daemon.log == log


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_reload_adds_and_removes_datasets_under_a_running_trainer(daemon, datasets, transport):
    with daemon.connect("train", transport) as dataset:
        expected, batches = (h5feed.Loader(dataset, 10, shuffle=True) for _ in range(2))
        expected, batches = [batch["x"].tolist() for batch in expected], iter(batches)
        first = next(batches)
        daemon.reload({"train": datasets["train"], transport: datasets["test"]})
        assert [batch["x"].tolist() for batch in (first, *batches)] == expected

    with daemon.connect(transport) as added:
        assert added[29]["y"] == 29
    with pytest.raises(h5feed.ConfigError, match="test"):
        daemon.connect("test")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[datasets.train", "not valid TOML"),
        ('datasets.train.fiels = "data.h5"', 'did you mean "f'),
        ('datasets.train.files = "absent.h5"', "absent.h5"),
    ],
)
def test_a_bad_config_is_reported_and_the_old_one_stays(daemon, config, cause):
    daemon.config.write_text(config)
    daemon.reload()

    assert re.search(f"reload failed.*{cause}", daemon.log)
    with daemon.connect("train") as dataset:
        assert dataset[999]["x"] == 999
