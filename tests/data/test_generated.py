"""Generated arrays and layouts against h5py and plain NumPy indexing.

H5FEED_TEST_SEEDS=START:STOP runs other seeds through the tests that need no daemon.
"""

import itertools
import os

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_protocol.messages import Read
from h5feed_server.cache.disk import DiskEntries
from h5feed_server.kernels import copies
from h5feed_server.plan import blocks
from h5feed_server.read import blocks as reading_blocks
from h5feed_server.read import chunked, in_place
from h5feed_server.store import warmth
from h5feed_server.store.local import LocalFile
from tests.daemons import TRANSPORTS
from tests.data.arranged import Arrangement
from tests.data.arrays import TYPES, one_of, write_random_array
from tests.data.inprocess import InProcess
from tests.data.layouts import write_random_layout
from tests.data.oracle import Oracle, assert_same, read

SEEDS = range(*map(int, os.environ.get("H5FEED_TEST_SEEDS", "1000:1100").split(":")))
SERVED_ARRAYS, SERVED_LAYOUTS = range(3 * len(TYPES)), range(40)
PREFETCH = 4
"""The default would make dozens of epochs of such small datasets, which nothing here looks at."""


def write_array(seed, folder):
    rng, path = np.random.default_rng(seed), folder / f"array-{seed}.h5"
    formats = {"libver": one_of(rng, ["earliest", "latest"])}
    with h5py.File(path, "w", userblock_size=one_of(rng, [0, 0, 512]), **formats) as file:
        write_random_array(rng, file, "x", TYPES[seed % len(TYPES)])
    with h5py.File(path) as file:
        return path, read(file["x"])


@pytest.fixture(scope="module")
def served(serve_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    arrays = {f"array{seed}": write_array(seed, folder) for seed in SERVED_ARRAYS}
    layouts = {f"layout{seed}": write_random_layout(seed, folder) for seed in SERVED_LAYOUTS}
    datasets = {name: {"files": path} for name, (path, _) in arrays.items()}
    for (name, keys), size in zip(layouts.items(), itertools.cycle(["1KiB", "8KiB", "1GiB"])):
        datasets[name] = keys | {"shuffle_buffer": size}
    return serve_module(datasets, memory="16MiB"), arrays, layouts


@pytest.mark.slow
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_served_arrays_equal_h5py(served, transport):
    daemon, arrays, _ = served
    for name, (_, wanted) in arrays.items():
        with daemon.connect(name, transport) as dataset:
            seen = []
            for batch in h5feed.Loader(dataset, 12, shuffle=True, meta=True, prefetch=PREFETCH):
                assert_same(batch["x"], wanted[batch["_index"]], name)
                seen += batch["_index"].tolist()
        assert sorted(seen) == list(range(len(wanted))), name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:layout.*(poor shuffle|leaves no|no samples|shuffle_buffer)")
def test_served_layouts_equal_numpy_indexing(served):
    daemon, _, layouts = served
    for (name, keys), transport in zip(layouts.items(), itertools.cycle(TRANSPORTS)):
        oracle = Oracle(keys)
        with daemon.connect(name, transport) as dataset:
            assert len(dataset) == len(oracle.samples), name
            for shuffle in (True, False):
                loader = h5feed.Loader(dataset, 11, shuffle=shuffle, meta=True, prefetch=PREFETCH)
                for batch in itertools.islice(loader, 4):
                    oracle.check(batch)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:arranged.*(poor shuffle|no samples|shuffle_buffer)")
def test_served_public_layouts_give_back_their_samples(serve, tmp_path):
    arrangements = {f"arranged{seed}": Arrangement(seed, tmp_path) for seed in range(24)}
    sizes = itertools.cycle(["1KiB", "1GiB"])
    datasets = {
        name: one.keys | {"shuffle_buffer": next(sizes)} for name, one in arrangements.items()
    }
    daemon = serve(datasets, memory="16MiB")
    for (name, arrangement), transport in zip(arrangements.items(), itertools.cycle(TRANSPORTS)):
        with daemon.connect(name, transport) as dataset:
            seen = []
            for batch in h5feed.Loader(dataset, 11, shuffle=True, meta=True, prefetch=PREFETCH):
                arrangement.check(batch)
                seen += batch["_index"].tolist()
        assert sorted(seen) == list(range(len(arrangement.oracle.samples))), name


@pytest.fixture(autouse=True)
def nothing_is_damaged(monkeypatch):
    """A block that was saved wrongly would be read from its file, and no value would tell."""
    copy = DiskEntries.copy

    def checked(*arguments):
        damaged = copy(*arguments)
        assert not damaged.any()
        return damaged

    monkeypatch.setattr(DiskEntries, "copy", checked)


def vary_thresholds(rng, patch):
    """Small data then takes the ways that are otherwise for large or for cold data."""
    if rng.random() < 0.6:
        patch.setattr(blocks, "_ROWS_UP_TO", one_of(rng, [1, 200]))
        patch.setattr(blocks, "_WHOLE_UP_TO", one_of(rng, [1, 400]))
    if rng.random() < 0.3:
        patch.setattr(chunked, "_AT_ONCE", 100)
        patch.setattr(reading_blocks, "_AT_ONCE", 100)
    patch.setattr(warmth, "storage_waits", one_of(rng, [lambda: 0, itertools.count().__next__]))
    if rng.random() < 0.4:
        patch.setattr(in_place, "_STREAMED_FROM", 1)
    if rng.random() < 0.3:
        patch.setattr(LocalFile, "mapping", lambda *_, **__: None)
        patch.setattr(in_place, "_SCRATCH", one_of(rng, [100, 1 << 20]))
        patch.setattr(copies, "_LARGE_GAP", one_of(rng, [1, 8192]))
    if rng.random() < 0.5:
        patch.setattr(blocks, "LARGE_READ", one_of(rng, [1, 300]))
        patch.setattr(blocks, "_LARGEST_TILE", one_of(rng, [50, 500]))
        patch.setattr(blocks, "_NARROWEST_BAND", one_of(rng, [1, 1, 256]))


def vary_storage(rng, folder):
    """Keys that change where blocks are kept, and never a value."""
    return {
        "memory": one_of(rng, [1 << 30, 1000]),
        "cache_dir": one_of(rng, [None, folder / "cache"]),
        "shuffle_plan": one_of(rng, ["auto", "auto", "full", "blocks"]),
    }


def batches(rng, dataset):
    """Cut into tasks in every way, with all, some or none of their blocks cached."""
    for size in (1, rng.integers(2, 9), rng.integers(9, 50)):
        indices = rng.integers(len(dataset), size=size)
        cached = one_of(rng, [slice(None), slice(None), slice(None, None, 2), slice(0)])
        yield indices, dataset.batch(indices, *rng.integers(1, [4, 5]).tolist(), cached)


@pytest.mark.quick_cases(33)
@pytest.mark.parametrize("seed", SEEDS)
def test_arrays_equal_h5py_however_the_work_is_cut(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    vary_thresholds(rng, monkeypatch)
    path, wanted = write_array(seed, tmp_path)
    with InProcess(path, **vary_storage(rng, tmp_path)) as dataset:
        for indices, batch in batches(rng, dataset):
            assert_same(batch["x"], wanted[indices])


@pytest.mark.quick_cases(20)
@pytest.mark.parametrize("seed", SEEDS)
def test_layouts_equal_numpy_indexing_however_the_work_is_cut(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    vary_thresholds(rng, monkeypatch)
    keys = write_random_layout(seed, tmp_path)
    oracle = Oracle(keys)
    sizes = vary_storage(rng, tmp_path) | {"shuffle_buffer": one_of(rng, ["1GiB", "1KiB"])}
    with InProcess(meta=True, **keys, **sizes) as dataset:
        assert len(dataset) == len(oracle.samples)
        for _, batch in batches(rng, dataset):
            oracle.check(batch)
        check_leases(rng, dataset)


@pytest.mark.quick_cases(10)
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_public_layouts_give_back_their_samples_however_the_work_is_cut(
    tmp_path, monkeypatch, seed
):
    rng = np.random.default_rng(seed)
    vary_thresholds(rng, monkeypatch)
    arrangement = Arrangement(seed, tmp_path)
    sizes = vary_storage(rng, tmp_path) | {"shuffle_buffer": one_of(rng, ["1GiB", "1KiB"])}
    with InProcess(meta=True, **arrangement.keys, **sizes) as dataset:
        assert len(dataset) == len(arrangement.oracle.samples)
        for _, batch in batches(rng, dataset):
            arrangement.check(batch)
        check_leases(rng, dataset)


def check_leases(rng, dataset):
    """The blocks that are leased for a range of samples are all that those need."""
    first, last = np.sort(rng.integers(len(dataset), size=(2, 1)), axis=0)
    spec = dataset.spec
    samples = spec.samples(Read(id=1, count=int(last[0] - first[0]) + 1, start=int(first[0])))
    for source in spec.kept:
        leased = spec.blocks_within(first, last + 1, source)
        assert set(spec.blocks_of(samples, source)) <= set(leased)
