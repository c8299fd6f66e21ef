"""The h5py side of `h5feed bench` must do the same job as h5feed, or else stay out."""

import h5py
import hdf5plugin
import numpy as np
import pytest

import h5feed
from h5feed_server.catalog.build import describe_dataset
from h5feed_server.config.load import load
from h5feed_server.tools.bench.plain import PlainReader, batches, beyond_h5py
from tests.data.inprocess import planned

EPISODES = {"items": "/episodes/*"}
LAYOUTS = {
    "rows": {"fields": ["contiguous", "chunked", "zstd", "text", "lists", "records"]},
    "parts": {
        "fields": {
            "cast": {"path": "chunked", "dtype": "float32"},
            "static": {"path": "transposed", "static": True},
            "scalar": {"path": "scalar", "static": True},
            "unit": {"path": "contiguous", "attr": "unit"},
        }
    },
    "windows": EPISODES
    | {
        "window": 3,
        "stride": 2,
        "fields": {
            "all": "steps",
            "task": {"attr": "task"},
            "score": {"attr": "score"},
        },
    },
    "ragged": EPISODES | {"sample": "item", "fields": {"list": "steps"}},
    "kept": {"fields": ["contiguous", "number"], "stride": 2, "where": {"number": {"min": 3}}},
    "transform": {"fields": ["chunked"], "transform": "noisy:add", "transform_args": {"scale": 2}},
}
TRANSFORM = """
def add(sample, rng, scale):
    return {"x": sample["chunked"] + scale * rng.random(), "name": f"row {sample['_row']}"}
"""


@pytest.fixture(scope="module")
def daemon(serve_module, tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("layouts") / "data.h5", np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["contiguous"] = rng.random((12, 4, 5)).astype(">f4")
        file.create_dataset("chunked", data=rng.random((12, 4, 5)), chunks=(5, 2, 2), compression=1)
        file.create_dataset("zstd", data=rng.random((12, 50)).round(1), **hdf5plugin.Zstd())
        file["transposed"] = rng.integers(99, size=(3, 12))
        file["scalar"] = 7
        file["number"] = np.arange(12)
        file["contiguous"].attrs["unit"] = [2, 3]
        file["text"] = [f"né {row}" for row in range(12)]
        lists = file.create_dataset("lists", (12,), h5py.vlen_dtype("i4"))
        records = np.zeros(12, [("id", "i2"), ("vector", "f4", 3)])
        for row in range(12):
            lists[row], records[row] = np.arange(row), (row, rng.random(3))
        file["records"] = records
        for number in range(3):
            file[f"episodes/{number}/steps"] = rng.random((4 + number, 3))
            file[f"episodes/{number}"].attrs.update(task=f"task {number}", score=number / 2)
    daemon = serve_module(
        {name: {"files": path, **keys} for name, keys in LAYOUTS.items()}, workers=1, start=False
    )
    (daemon.folder / "noisy.py").write_text(TRANSFORM)
    return daemon.start()


def catalog_of(daemon, name):
    return describe_dataset(load([daemon.config]).datasets[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_h5py_makes_the_batch_that_h5feed_serves(daemon, name, monkeypatch):
    monkeypatch.syspath_prepend(daemon.folder)
    with daemon.connect(name) as dataset:
        [served] = h5feed.Loader(dataset, len(dataset), seed=5)
        plain = PlainReader(catalog_of(daemon, name)).batch(np.arange(len(dataset)), seed=5)

    assert plain.keys() == served.keys()
    for field, values in served.items():
        for ours, theirs in zip(plain[field], values, strict=True):
            np.testing.assert_array_equal(ours, theirs, err_msg=field, strict=True)


@pytest.mark.parametrize(
    ("key", "keys"),
    [
        ("crop", {"crop": [2]}),
        ("select", {"fields": {"x": {"path": "x", "select": "1:"}}}),
        ("axis", {"fields": {"x": {"path": "x", "axis": 1}}}),
    ],
)
def test_h5py_is_not_timed_on_parts_of_rows(tmp_path, key, keys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.zeros((3, 4))
    assert beyond_h5py(planned(tmp_path / "a.h5", **keys).catalog) == f"the key {key}"


def test_h5py_reads_each_sample_of_its_share_once_an_epoch(daemon, monkeypatch):
    read = []
    monkeypatch.setattr(PlainReader, "batch", lambda _, indices, *__: read.extend(indices))
    for start in (0, 6):
        sizes = batches(catalog_of(daemon, "rows"), 4, 0, start, start + 6)
        assert [next(sizes) for _ in range(3)] == [1, 2, 3]
    assert sorted(read) == list(range(12)) != read


def test_chunks_that_overflow_the_cache_are_read_once_for_a_batch(tmp_path, monkeypatch):
    values = np.arange(600 * 4096, dtype="f4").reshape(600, 4096)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(600, 64), compression=1)
    reader = PlainReader(describe_dataset(load([tmp_path / "a.h5"], serving=False).datasets["a"]))
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *key: reads.append(key) or read(*key))

    np.testing.assert_array_equal(reader.batch(np.array([3, 70, 599]))["x"], values[[3, 70, 599]])
    assert len(reads) == 1
