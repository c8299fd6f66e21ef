"""The released client, which speaks protocol 1, against today's daemon."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.daemons import H5FEED, TRANSPORTS
from tests.released.release import environment, extract

TOKEN = "0123456789abcdef" * 4
TRAINER = Path(__file__).with_name("old_trainer.py")
TRANSFORM = """
def fail(sample, rng):
    if sample["_index"] == 5:
        raise ValueError("the sixth sample")
    return sample
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs a command under the released code, and gives its output."""
    env = environment(extract(tmp_path_factory.mktemp("release"))) | {"H5FEED_TOKEN": TOKEN}

    def released(*command):
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return released


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.h5"
    values = np.random.default_rng(0).integers(99, size=(240, 4096), dtype="i2")
    with h5py.File(path, "w") as file:
        file["plain"] = values
        file.create_dataset("chunked", data=values, chunks=(10, 512), compression=1)
        file["table"] = np.array([(row, row / 2) for row in range(240)], "i8,f4")
        file["text"] = np.array(["\u00e9" * (row % 7) for row in range(240)], h5py.string_dtype())
        ragged = [np.arange(row % 5, dtype="f4") for row in range(240)]
        file["ragged"] = np.array(ragged, h5py.vlen_dtype("f4"))
        for number in range(5):
            file[f"items/{number}"] = np.arange(number + 1)
            file[f"items/{number}"].attrs["name"] = f"item {number}"
    return path


@pytest.fixture(scope="module")
def daemon(serve_module, data):
    item_fields = {"x": ".", "padded": {"pad_value": -1}, "name": {"attr": "name"}}
    tables = {
        "rows": {"fields": {"x": "plain", "table": "table"}},
        "variable": {"fields": ["text", "ragged"]},
        "items": {"items": "/items/*", "sample": "item", "fields": item_fields},
        "windows": {"fields": {"x": "chunked"}, "shuffle_buffer": "350KiB"},
        "failing": {"fields": {"x": "plain"}, "transform": "failing:fail"},
    }
    datasets = {name: {"files": data} | table for name, table in tables.items()}
    daemon = serve_module(datasets, start=False, token_file="token")
    (daemon.folder / "failing.py").write_text(TRANSFORM)
    (daemon.folder / "token").touch(0o600)
    (daemon.folder / "token").write_text(TOKEN)
    return daemon.start()


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("check", ["rows", "bundles", "text_and_ragged", "leases", "errors"])
def test_the_released_client_is_served(released, daemon, data, check, transport):
    released(sys.executable, TRAINER, check, daemon.address(transport), data)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_released_status_command_reads_todays_figures(released, daemon, transport):
    command = [*H5FEED, "status", "--address", daemon.address(transport)]
    with daemon.connect("rows") as dataset:
        dataset[0]
        assert "windows" in released(*command)  # Drawing checks every key and its type.
        status = json.loads(released(*command, "--json"))
    assert status["ready"] and status["pid"] == daemon.process.pid
    assert {one["name"]: one["length"] for one in status["datasets"]}["items"] == 5
