"""`h5feed.open` of a config."""

import os

import numpy as np
import pytest

import h5feed
from h5feed._net.connection import daemon_status
from tests.client.data import write_rows

CONFIG = """\
[server]
listen = "ipc://daemon.sock"
token_file = "absent"
workers = 1
memory = "200MiB"
cache_dir = "kept"

[datasets.plain]
files = "data/*.h5"
window = 2
window_pad = [1, 0]

[datasets.shifted]
files = "data/a.h5"
transform = "shifting:shift"
transform_args = { by = 100 }
varying = ["x"]

[datasets.broken]
files = "data/a.h5"
windw = 2
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """The current folder is another than the config's, and one server stays for all tests."""
    folder, current = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("cwd") / "[a]"
    for place, first in ((folder, 0), (current, 50)):
        (place / "data").mkdir(parents=True)
        write_rows(place / "data/a.h5", 10, 4, first=first)
    (folder / "shifting.py").write_text(
        "def shift(sample, rng, by=1):\n    return {'x': sample['x'], 'y': sample['y'] + by}\n"
    )
    (folder / "feed.toml").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(current)
        with h5feed.open(path := os.path.relpath(folder / "feed.toml"), "plain"):
            yield path


def status_of(dataset):
    return daemon_status(str(dataset._parts[0].served.connector.target.addresses[0]))


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("plain", {}, [2, 3]),
        ("plain", {"window": 3}, [2, 3, 4]),
        ("plain", {"window": None}, 3),
        ("plain", {"files": "data/*.h5"}, [52, 53]),
        ("plain", {"files": "data/a.h5"}, [52, 53]),
        ("shifted", {}, 103),
        ("shifted", {"transform_args": {"by": 7}}, 10),
        ("shifted", {"transform": None}, 3),
        ("shifted", {"transform": lambda sample, rng: sample | {"y": -sample["y"]}}, -3),
        ("shifted", {"prepare": lambda sample: sample | {"y": 2 * sample["y"]}}, 106),
    ],
)
def test_arguments_override_the_configs_keys(config, name, overrides, expected):
    with h5feed.open(config, name, **overrides) as dataset:
        assert np.asarray(dataset[3]["y"]).tolist() == expected


def test_the_server_takes_the_configs_resources_and_not_its_address(config):
    with h5feed.open(config, dataset="plain") as dataset:
        status = status_of(dataset)
    assert (status["workers"]["count"], status["memory"]["budget"]) == (1, 200 << 20)
    made = {*os.listdir(os.path.dirname(config)), *os.listdir()}
    assert "kept" in os.listdir(os.path.dirname(config))
    assert not [name for name in made if "sock" in name]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        (None, {}, r"has the datasets .*plain.*shifted.*choose one"),
        ("plane", {}, r"no dataset .plane.*plain"),
        ("broken", {}, r"feed\.toml, line 21: datasets\.broken\.windw: unknown key"),
        ("plain", {"window": 0}, r"^window: "),
        ("plain", {"listen": "tcp://127.0.0.1:1"}, "a setting of a daemon"),
    ],
)
def test_a_fault_is_named_with_its_line(config, name, overrides, message):
    with pytest.raises(h5feed.ConfigError, match=message):
        h5feed.open(config, name, **overrides)


@pytest.mark.slow
def test_a_config_is_read_anew_at_each_call(tmp_path, monkeypatch):
    path, table = tmp_path / "one.TOML", '[datasets.only]\nfiles = "a.h5"\n'
    write_rows(tmp_path / "a.h5", 10, 4)
    monkeypatch.setenv("H5FEED_CACHE_DIR", str(tmp_path / "default"))
    with pytest.raises(h5feed.ConfigError, match="cannot read the config"):
        h5feed.open(path)
    for text, message in {
        "[server]\nworkers = 0\n": r"line 2: server\.workers",
        "[server]\nworker = 1\n": r"line 2: server\.worker: unknown",
        "[server\n": "not valid TOML",
    }.items():
        path.write_text(text + table)
        with pytest.raises(h5feed.ConfigError, match=message):
            h5feed.open(path)
    path.write_text('[server]\nworkers = 2\ncache_dir = "own"\n' + table)
    with h5feed.open(path, workers=1) as first:
        assert (len(first), status_of(first)["workers"]["count"]) == (10, 1)
        assert (tmp_path / "own").exists() and not (tmp_path / "default").exists()
        path.write_text('[server]\nmemory = "100MiB"\n' + table + "window = 3\n")
        with h5feed.open(path, workers=1) as second:
            assert (len(second), status_of(second)["memory"]["budget"]) == (8, 100 << 20)
            assert (tmp_path / "default").exists()


@pytest.mark.parametrize("given", [{"dataset": "x"}, {"files": "b.h5"}])
def test_only_a_config_has_datasets(given):
    with pytest.raises(ValueError, match="only a config"):
        h5feed.open("a.h5", **given)
