"""No object is taken for an earlier one, whatever its service says of its version."""

import os
import time

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_protocol.errors import DataError
from h5feed_server.store import services
from tests.daemons import run
from tests.data.files import counting, epoch, write
from tests.data.inprocess import InProcess
from tests.storage.servers import HttpServer

X = counting(600, 100)
LONG_AGO = 1_600_000_000


def publish(path, x=X, modified=LONG_AGO):
    draft = write(path.with_suffix(".new"), x=x)
    os.utime(draft, (modified, modified))
    os.replace(draft, path)


def barely_changed():
    """Differs from X only where no probe lies."""
    x = X.copy()
    x[100] = -1
    return x


@pytest.mark.slow
def test_nothing_of_an_object_without_a_version_serves_a_later_run(serve, tmp_path):
    """Plain rows are kept as blocks, strings as pages, and an attribute in the index."""

    def publish_with(value):
        with h5py.File(tmp_path / "f.h5", "w") as file:
            # What changes lies in the middle of the file, between the probes.
            file.update({f"before/{number}": X[:20] for number in range(30)})
            file.update(x=np.full((4, 9), value), s=[str(value)] * 4)
            file["x"].attrs["n"] = value
            file["after"] = X

    fields = {"x": "x", "s": "s", "n": {"path": "x", "attr": "n"}}
    with HttpServer(tmp_path, validators=()) as server:
        datasets = {"a": {"files": server.url("f.h5"), "fields": fields}}
        daemon, contents = serve(datasets, start=False, workers=1, cache_dir=tmp_path / "c"), set()
        for value in (1, 2):
            publish_with(value)
            contents.add(services.version_of(server.url("f.h5")).content)
            with daemon.start().connect("a") as dataset:
                batch = epoch(dataset, 4)
            assert [int(batch[name].flat[0]) for name in fields] == [value] * 3
            daemon.kill()
    assert len(contents) == 1, "the probes alone have told the two apart"


@pytest.mark.slow
def test_a_trainer_of_an_object_without_a_version_outlasts_a_reload_and_a_restart(serve, tmp_path):
    publish(tmp_path / "f.h5")
    with HttpServer(tmp_path, validators=()) as server:
        url = server.url("f.h5")
        fields = {"x": "x", "paired": {"path": "x", "files": [url]}}
        daemon = serve({"a": {"files": url, "fields": fields}}, workers=1, cache_dir=tmp_path / "c")
        with daemon.connect("a") as dataset:
            for upset in (daemon.reload, lambda: (daemon.kill(), daemon.start())):
                upset()
                assert np.array_equal(epoch(dataset, 100)["paired"], X)
        server.reset()
        with daemon.connect("a") as dataset:
            assert np.array_equal(epoch(dataset, 100)["x"], X)
        assert not server.requests()


@pytest.mark.slow
def test_opening_an_object_without_a_version_again_reads_it_anew(tmp_path):
    publish(tmp_path / "f.h5")
    with HttpServer(tmp_path, validators=()) as server:
        options = {"workers": 1, "cache_dir": tmp_path / "cache"}
        with h5feed.open(server.url("f.h5"), **options) as first:
            assert np.array_equal(first[:]["x"], X)
            publish(tmp_path / "f.h5", barely_changed())
            with h5feed.open(server.url("f.h5"), **options) as second:
                assert np.array_equal(second[:]["x"], barely_changed())


@pytest.mark.slow
def test_an_object_without_a_version_is_inspected_but_fills_no_cache(tmp_path):
    publish(tmp_path / "f.h5")
    with HttpServer(tmp_path, validators=()) as server:
        assert run("inspect", server.url("f.h5")).returncode == 0
        (tmp_path / "feed.toml").write_text(f"datasets.a.files = '{server.url('f.h5')}'")
        done = run("cache", "fill", tmp_path / "feed.toml", "--cache-dir", tmp_path / "cache")
    assert done.returncode and "gives it no version" in " ".join(done.stderr.split())


@pytest.mark.parametrize(
    ("validators", "new"), [((), -X), (["Last-Modified"], barely_changed())], ids=["none", "date"]
)
def test_a_replacement_of_the_same_size_is_noticed_without_an_etag(tmp_path, validators, new):
    publish(tmp_path / "f.h5")
    with (
        HttpServer(tmp_path, validators=validators) as server,
        InProcess(server.url("f.h5")) as dataset,
    ):
        publish(tmp_path / "f.h5", new, LONG_AGO + 1)
        with pytest.raises(DataError, match=r"f\.h5: it was replaced"):
            dataset.batch([300], cached=slice(0))


def test_a_date_is_a_version_together_with_the_probes(tmp_path):
    with HttpServer(tmp_path, validators=["Last-Modified"]) as server:
        keys = []
        for x, modified in ((X, LONG_AGO), (X, LONG_AGO), (-X, LONG_AGO), (X, LONG_AGO + 1)):
            publish(tmp_path / "f.h5", x, modified)
            keys.append(services.version_of(server.url("f.h5")).key)
    assert keys[0] == keys[1] and len(set(keys)) == 3


@pytest.mark.slow
def test_a_date_becomes_a_version_only_once_its_second_is_over(tmp_path):
    with HttpServer(tmp_path, validators=["Last-Modified"]) as server:
        time.sleep(1 - time.time() % 1)
        publish(tmp_path / "f.h5", X, time.time())
        first = services.version_of(server.url("f.h5"))
        assert services.version_of(server.url("f.h5")) == first
        publish(tmp_path / "f.h5", barely_changed(), time.time())
        assert services.version_of(server.url("f.h5")).key != first.key


def test_a_date_that_is_never_over_is_no_version(tmp_path, monkeypatch):
    monkeypatch.setattr(services, "SETTLED_AFTER", 0)
    publish(tmp_path / "f.h5", X, time.time() + 3600)
    with HttpServer(tmp_path, validators=["Last-Modified"]) as server:
        first, second = (services.version_of(server.url("f.h5")) for _ in range(2))
        assert first.key != second.key
        assert services.fetch(first, 0, 9000) == (tmp_path / "f.h5").read_bytes()[:9000]


def test_an_etag_is_the_same_version_where_it_is_marked_as_weak(tmp_path):
    publish(tmp_path / "f.h5")
    with HttpServer(tmp_path) as server:
        server.inject("weak", times=None, every=2)
        first, second = (services.version_of(server.url("f.h5")) for _ in range(2))
        assert first == second
        assert services.fetch(first, 0, 9) == services.fetch(first, 0, 9)
        publish(tmp_path / "f.h5", barely_changed(), LONG_AGO + 1)
        for _ in range(2):
            with pytest.raises(DataError, match="it was replaced"):
                services.fetch(first, 0, 9)


def test_an_answer_that_lacks_the_etag_is_not_taken_on_trust(tmp_path):
    publish(tmp_path / "f.h5")
    with HttpServer(tmp_path) as server:
        version = services.version_of(server.url("f.h5"))
        server.inject("headers", times=2, headers={"ETag": None})
        assert services.fetch(version, 1, 4) == b"HDF"
        publish(tmp_path / "f.h5", barely_changed(), LONG_AGO + 1)
        server.inject("headers", headers={"ETag": None})
        with pytest.raises(DataError, match="it was replaced"):
            services.fetch(version, 1, 4)
