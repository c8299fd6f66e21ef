import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5feed
from h5feed._net.connection import daemon_status
from h5feed_server.tools.commands.dashboard import show
from tests.client.data import write_rows
from tests.daemons import H5FEED, run, wait_for

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "monitoring.md"
HOSTILE = "[red]x[link=y]:smile:\x1b[2J\nforged\u202e"
SHOWN = r"[red]x[link=y]:smile:\x1b[2J\nforged\u202e"
SLOW = "import time\ndef step(sample, rng):\n    time.sleep(0.02)\n    return sample\n"


@pytest.fixture(scope="module")
def daemon(serve_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("status")
    with h5py.File(folder / "data.h5", "w") as file:
        file.create_dataset("x", data=np.ones((64, 256)), chunks=(8, 256), compression="gzip")
    assert run("token", folder / "token").returncode == 0
    plain = {"files": folder / "data.h5"}
    datasets = {"train": plain, "slow": plain | {"transform": "slow:step"}, HOSTILE: plain}
    daemon = serve_module(
        datasets, workers=1, token_file=folder / "token", encrypt=True, start=False
    )
    (daemon.folder / "slow.py").write_text(SLOW)
    return daemon.start()


@contextlib.contextmanager
def training(daemon, name, step_seconds, **options):
    stop = threading.Event()

    def train():
        with daemon.connect(name) as dataset:
            loader = h5feed.Loader(dataset, 4, **options)
            while not any(stop.wait(step_seconds) for _ in loader):
                pass

    thread = threading.Thread(target=train)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def status_once(daemon, condition):
    def look():
        time.sleep(0.1)
        status = daemon_status(daemon.ipc)
        return condition(status) and status

    return wait_for(look)


def keys(value, path=""):
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return keys(value[0], f"{path}[]")
    if isinstance(value, dict):
        return {leaf for key, inner in value.items() for leaf in keys(inner, f"{path}.{key}")}
    return {path[1:]}


def test_the_limit_is_the_transform_where_that_is_slow(daemon):
    with training(daemon, "slow", 0):
        status = status_once(daemon, lambda now: now["limit"]["cause"] == "transform")
    [trainer] = [one for one in status["trainers"] if one["dataset"] == "slow"]
    assert trainer["waiting"] > 0 and "add workers" in status["limit"]["advice"]


def test_the_limit_is_the_trainer_where_that_is_slow(daemon):
    with training(daemon, "train", 0.1):
        status_once(
            daemon,
            lambda now: (
                any(one["epoch"] for one in now["trainers"]) and now["limit"]["cause"] == "trainers"
            ),
        )
    status_once(daemon, lambda now: now["limit"]["cause"] == "idle")


def test_the_json_describes_a_trainer_with_the_keys_that_the_manual_lists(daemon):
    with training(daemon, "train", 0.01, rank=2, world_size=3):
        status_once(daemon, lambda now: now["trainers"] and now["trainers"][0]["epoch"] > 1)
        status = json.loads(run("status", "--address", daemon.ipc, "--json").stdout)

    [trainer] = status["trainers"]
    assert (trainer["dataset"], trainer["rank"], trainer["batch_size"]) == ("train", 2, 4)
    assert str(os.getpid()) in trainer["name"] and trainer["rate"] > 0
    assert 0 < status["memory"]["used"] < status["memory"]["budget"] == 1 << 30
    assert status["cache"]["hits"] > 0
    assert status["workers"]["pids"] == [worker.pid for worker in daemon.workers()]
    section = MANUAL.read_text().split("### JSON")[1].split("\n#")[0]
    listed = re.findall(r"`([^`]+)`", "".join(re.findall(r"^\|[^|]+", section, re.M)))
    assert keys(status) == set(listed)


def test_names_stay_text(daemon, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [HOSTILE])
    with training(daemon, HOSTILE, 0.1):
        status = status_once(daemon, lambda now: "forged" in str(now["trainers"]))
    status["datasets"].append(status["datasets"][0] | {"name": HOSTILE, "error": HOSTILE})
    show([status], live=False)

    shown = capsys.readouterr().out
    assert shown.count(SHOWN) == 5
    assert SHOWN in daemon.log
    assert (shown + daemon.log).replace("\n", "").isprintable()


@pytest.mark.slow
def test_a_remote_status_takes_the_token(daemon):
    remote = ["status", "--address", daemon.tcp]
    admitted = run(*remote, "--encrypt", "--token-file", daemon.server["token_file"])
    refused = run(*remote)

    assert re.search(r"^train +a full shuffle.* 64 ", admitted.stdout, re.M), admitted
    assert (refused.returncode, refused.stdout) == (1, "") and "token" in refused.stderr


@pytest.mark.slow
def test_a_bad_address_gets_a_message():
    done = run("status", "--address", "localhost:7555")

    assert done.returncode and "not an address" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_watching_goes_on_until_ctrl_c(daemon):
    command = [*H5FEED, "status", "--address", daemon.ipc, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
        try:
            first, second = (json.loads(watcher.stdout.readline()) for _ in range(2))
        finally:
            watcher.send_signal(signal.SIGINT)
        assert (watcher.wait(30), watcher.stderr.read()) == (130, b"")
    assert second["uptime"] > first["uptime"]


@pytest.mark.slow
def test_failing_batches_are_the_headline(serve, tmp_path):
    path = write_rows(tmp_path / "rows.h5")
    daemon = serve({"rows": {"files": path}}, workers=1)
    write_rows(path, 50)
    with daemon.connect("rows") as dataset, pytest.raises(h5feed.DataError):
        dataset[0]
    limit = daemon.status()["limit"]
    assert limit["cause"] == "errors"
    assert "rows.h5 was" in limit["advice"]
