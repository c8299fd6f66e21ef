"""What is in a cache folder saves work, and what happens to it never changes a batch."""

import contextlib
import hashlib
import http.client
import itertools
import os
import random
import re
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import h5feed
from benchmarks import damage
from h5feed_protocol.messages import Definition
from h5feed_server.cache.disk import DiskEntries
from h5feed_server.cache.files import OpenEntryFiles
from h5feed_server.catalog.build import build_catalog
from h5feed_server.config.load import defined
from h5feed_server.index import saved
from h5feed_server.index.indexer import Indexer, IndexStorage, run_here
from h5feed_server.names import Names
from h5feed_server.plan.segments import Segments
from h5feed_server.store.cache_folder import CacheFolder
from tests.daemons import free_port
from tests.data.files import counting, epoch, gzip, write
from tests.storage.servers import HttpServer

X = counting(3000, 2048)
"""About 24 MiB."""
UNCOUNTED = 64 << 10
"""What a folder's lists of users, and the file system's own tables, may add to `cache_size`."""
BLOCKS = {"shuffle_plan": "blocks", "shuffle_buffer": "12MiB"}
pytestmark = pytest.mark.filterwarnings("ignore:.*poor shuffle")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cached")
    write(folder / "plain.h5", x=X)
    write(folder / "shard.h5", x=X[:300])
    write(folder / "hostile.h5", x=gzip(X, 300, 256))
    return folder


def checked_order(daemon, name, values=X):
    with daemon.connect(name) as dataset:
        batch = epoch(dataset, 50, shuffle=True, seed=1)
    assert np.array_equal(np.sort(batch["_index"]), np.arange(len(values)))
    assert np.array_equal(batch["x"], values[batch["_index"]])
    return batch["_index"]


def data_requests(server):
    """All but those that ask for a file's version."""
    return [request for request in server.requests() if request.range != "bytes=0-4095"]


@pytest.mark.slow
def test_a_restart_and_a_second_server_fetch_only_a_new_shard(serve, folder, tmp_path):
    with HttpServer(folder, process=True) as server:
        datasets, port = {"a": {"files": server.url("plain.h5")}}, free_port()
        first = serve(datasets, cache_dir=tmp_path, workers=1, metrics=f"127.0.0.1:{port}")
        checked_order(first, "a")
        status = first.status()
        assert X.nbytes <= status["storage"]["fetched_bytes"] <= server.counts().bytes
        assert server.counts().bytes < 1.15 * X.nbytes
        assert status["cache"]["disk_misses"] and not status["cache"]["disk_hits"]
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
            link.request("GET", "/metrics")
            metrics = link.getresponse().read().decode()
        for name in ("fetched_bytes", "disk_cache_misses"):
            assert float(re.search(rf"^h5feed_{name}_total (.*)", metrics, re.MULTILINE)[1]) > 0
        server.reset()
        both = [server.url("plain.h5"), server.url("shard.h5")]
        second = serve({"b": {"files": both}}, cache_dir=tmp_path, workers=1)
        checked_order(second, "b", np.concatenate([X, X[:300]]))
        assert {request.path for request in data_requests(server)} == {"/shard.h5"}
        first.kill(), second.kill(), server.reset()
        checked_order(first.start(), "a")
        assert not data_requests(server)
        assert first.status()["cache"]["disk_hits"]
    [own] = tmp_path.iterdir()
    assert not [path for path in (own, *own.iterdir()) if stat.S_IMODE(path.stat().st_mode) & 0o77]


@pytest.mark.slow
def test_a_cache_that_is_smaller_than_the_data_stays_useful(serve, tmp_path):
    x = counting(16000, 2048)
    write(tmp_path / "f.h5", x=x)
    settings = {"cache_dir": tmp_path / "cache", "cache_size": "64MiB", "memory": "32MiB"}
    with HttpServer(tmp_path, process=True) as server:
        daemon = serve({"a": {"files": server.url("f.h5"), "shuffle_buffer": "12MiB"}}, **settings)
        checked_order(daemon, "a", x)
        for _ in range(2):
            daemon.kill(), server.reset()
            checked_order(daemon.start(), "a", x)
            assert server.counts().bytes < 0.75 * x.nbytes
    assert (
        sum(entry.size for entry in CacheFolder(tmp_path / "cache").entries())
        <= (64 << 20) + UNCOUNTED
    )


@pytest.mark.slow
def test_a_full_shuffle_from_a_cache_survives_damage(serve, folder, tmp_path):
    datasets = {"a": {"files": folder / "hostile.h5", "shuffle_plan": "full"}}
    order = checked_order(serve(datasets), "a")
    assert len(set(order[:50] // 300)) >= 8
    disk, rng = damage.CacheFolder(tmp_path / "disk"), random.Random(0)
    try:
        daemon = serve(datasets, memory="16MiB", cache_dir=disk.path, cache_size="26MiB")
        harms = [lambda: disk.truncate(rng), disk.delete] + [lambda: disk.fill(rng)] * disk.can_fill
        assert np.array_equal(checked_order(daemon, "a"), order)
        daemon.stop()
        assert disk.flip_bits(rng, only_large=True)
        assert np.array_equal(checked_order(daemon.start(), "a"), order)
        for harm in harms:
            with daemon.connect("a") as dataset:
                loader = h5feed.Loader(dataset, 100, shuffle=True, meta=True)
                for step, batch in enumerate(loader):
                    assert step != 3 or harm()
                    assert np.array_equal(batch["x"], X[batch["_index"]])
        daemon.kill()
    finally:
        disk.close()


@pytest.mark.slow
def test_two_servers_fill_one_folder_at_once(serve, folder, tmp_path):
    datasets = {"a": {"files": folder / "hostile.h5", "shuffle_plan": "full"}}
    daemons = [serve(datasets, memory="16MiB", cache_dir=tmp_path) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        assert np.array_equal(*threads.map(checked_order, daemons, "aa"))
    # Both may keep a block that they finish at the same instant, and a file grows in steps.
    assert X.nbytes <= sum(file.size for file in CacheFolder(tmp_path).entries()) < 1.6 * X.nbytes


def test_entries_that_another_server_has_just_saved_take_no_room_again(tmp_path):
    size, count = 1 << 20, 8
    data = np.random.default_rng(0).integers(256, size=count * size, dtype=np.uint8)
    segments = Segments(Names.of(["0" * 32]), np.array([0, count]), Names.of(["f.h5"]))
    first, second = (DiskEntries(OpenEntryFiles(CacheFolder(tmp_path)), segments) for _ in "ab")
    for disk, numbers in (first, np.array([1, 2, 4, 7])), (second, np.arange(count)):
        entries, sizes = data.reshape(count, size)[numbers].ravel(), np.full(len(numbers), size)
        disk.save(numbers, entries, np.cumsum(sizes) - sizes, sizes)
    found = first.read(numbers, first.locate(numbers))
    assert np.array_equal(np.concatenate([found[number] for number in range(count)]), data)
    assert sum(file.size for file in CacheFolder(tmp_path).entries()) < (count + 1) * size


@pytest.mark.slow
def test_the_order_of_blocks_never_changes_and_resumes_on_any_host(serve, folder, tmp_path):
    datasets = {"a": {"files": folder / "plain.h5", **BLOCKS}}
    (tmp_path / "file").touch()
    large = serve(datasets, cache_dir=tmp_path / "file" / "cache", workers=1)
    assert "cannot be used" in large.log
    small = serve(datasets, cache_dir=tmp_path, memory="12MiB", workers=1)
    order = checked_order(large, "a")
    assert np.array_equal(checked_order(small, "a"), order)
    assert hashlib.sha256(order.astype("<i8").tobytes()).hexdigest()[:16] == "db5a2577a9b5d30f"
    options = {"shuffle": True, "seed": 1, "meta": True}
    with large.connect("a") as dataset, h5feed.Loader(dataset, 50, **options) as loader:
        list(itertools.islice(loader, 20))
        state = loader.state_dict()
    rest = []
    with small.connect("a") as dataset:
        for rank in range(2):
            with h5feed.Loader(dataset, 25, rank=rank, world_size=2, **options) as loader:
                loader.load_state_dict(state)
                rest.append([batch["_index"].copy() for batch in loader])
    assert np.array_equal(np.sort(np.hstack(rest)), np.sort(order[1000:].reshape(-1, 50)))


def scanned(cache, *files, worth=0.0):
    """Whether loading these files took a scan, and their number of samples."""
    labels = []

    def run(label, *arguments):
        labels.append(label)
        return run_here(label, *arguments)

    definition = defined(Definition({"files": list(map(str, files))}, "/"))
    catalog = build_catalog(definition, Indexer(run, IndexStorage(cache, worth)))
    return bool(labels), catalog.samples


@pytest.mark.parametrize("harm", ["stale", "flipped", "cut", "empty", "format"])
def test_an_index_that_cannot_be_trusted_is_made_again(tmp_path, monkeypatch, harm):
    path, cache = write(tmp_path / "f.h5", x=gzip(X[:9], 2, 64)), CacheFolder(tmp_path / "cache")
    assert [scanned(cache, path) for _ in range(2)] == [(True, 9), (False, 9)]
    [index] = cache.path.glob("*.index")
    data, before = index.read_bytes(), path.stat()
    if harm == "stale":
        write(path, x=gzip(X[1:10], 2, 64))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif harm == "format":
        monkeypatch.setattr(saved, "FORMAT", saved.FORMAT + 1)
    else:
        flipped = data[:200] + bytes([data[200] ^ 1]) + data[201:]
        index.write_bytes({"flipped": flipped, "cut": data[:-1], "empty": b""}[harm])
    assert [scanned(cache, path) for _ in range(2)] == [(True, 9), (False, 9)]


def test_the_users_cache_folder_takes_only_long_scans(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    path, cache = write(tmp_path / "f.h5", x=X[:9]), CacheFolder.of_user()
    scanned(cache, path, worth=1000)
    assert not (tmp_path / "home").exists()
    scanned(cache, path)
    assert list((tmp_path / "home").rglob("*.index"))


def test_a_link_in_place_of_the_folder_is_neither_read_nor_written(tmp_path):
    path, cache = write(tmp_path / "f.h5", x=X[:9]), CacheFolder(tmp_path)
    scanned(cache, path)
    planted = cache.path.rename(tmp_path / "planted")
    cache.path.symlink_to(planted)
    before = set(planted.iterdir())
    assert scanned(cache, path) == scanned(cache, write(tmp_path / "g.h5", x=X[:9])) == (True, 9)
    assert set(planted.iterdir()) == before
