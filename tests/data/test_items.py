"""Which files and items a dataset has, in what order, and however many they are."""

import resource

import h5py
import numpy as np
import pytest

import h5feed
from tests.data.files import counting, epoch, gzip, write, write_virtual
from tests.data.inprocess import CHUNK_CACHES, InProcess, planned
from tests.data.oracle import assert_same


def episodes(path, **lengths):
    return write(path, **{f"data/{name}/x": counting(rows) for name, rows in lengths.items()})


def test_globs_sort_naturally_and_items_know_their_samples(opened, tmp_path):
    late = episodes(tmp_path / "shard-10.h5", demo_1=4)
    early = episodes(tmp_path / "shard-2.h5", demo_10=1, demo_2=3, other=9)
    dataset = opened(tmp_path / "shard-*.h5", items="/data/demo_*")
    assert [(str(item.file), item.path, item.samples) for item in dataset.items] == [
        (str(early), "/data/demo_2", range(3)),
        (str(early), "/data/demo_10", range(3, 4)),
        (str(late), "/data/demo_1", range(4, 8)),
    ]
    assert dataset[:]["x"].tolist() == [0, 1, 2, 0, 0, 1, 2, 3]


def test_lists_keep_their_order(opened, tmp_path):
    files = [episodes(tmp_path / name, a=1, b=2) for name in ("b.h5", "a.h5")]
    items = opened(files, items=["/data/b", "/data/a"]).items
    assert [(str(item.file), item.path) for item in items] == [
        (str(file), path) for file in files for path in ("/data/b", "/data/a")
    ]


def test_double_stars_reach_into_folders_and_groups(opened, tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    episodes(tmp_path / "deep/er/one.h5", a=1, b=2)
    assert len(opened(tmp_path / "**/*.h5", items="/**/x")) == 3


def test_names_that_look_like_globs_mean_themselves(opened, tmp_path):
    path = write(tmp_path / "scan[1] é.h5", **{"item[0]": counting(2), "item0": counting(5)})
    assert len(opened(path, items="/item[0]")) == 2


@pytest.mark.slow
def test_thousands_of_items_keep_their_arrays_and_attributes(opened, tmp_path):
    """They are catalogued in several calls, and listed in several answers."""
    with h5py.File(tmp_path / "traces.h5", "w") as file:
        for n in range(4200):
            array = file.create_dataset(f"t{n}", data=[n, -n], chunks=(1,) if n % 50 == 0 else None)
            array.attrs["name"] = f"name {n}"
    fields = {"x": ".", "name": {"attr": "name"}}
    dataset = opened(tmp_path / "traces.h5", items="/*", sample="item", fields=fields)
    batch = dataset[:]
    assert batch["x"].tolist() == [[n, -n] for n in range(4200)]
    assert batch["name"] == [f"name {n}" for n in range(4200)]
    assert [item.path for item in dataset.items] == [f"/t{n}" for n in range(4200)]


def test_items_shorter_than_the_window_are_counted_in_a_warning(opened, tmp_path):
    path = episodes(tmp_path / "demos.h5", a=5, b=2, c=3)
    with pytest.warns(UserWarning, match=r'2 of 3 items are shorter.*"/data/b" in .*demos\.h5'):
        dataset = opened(path, items="/data/*", window=4)
    assert [len(item.samples) for item in dataset.items] == [2, 0, 0]


def test_fields_say_which_axes_vary(opened, tmp_path):
    files = [write(tmp_path / f"{n}.h5", x=counting(2, n, 3), y=counting(2, n)) for n in (4, 5)]
    dataset = opened(files, fields={"x": "x", "y": {"path": "y", "pad_value": 0, "dtype": "f2"}})
    assert {name: (one.shape, one.dtype) for name, one in dataset.fields.items()} == {
        "x": ((None, 3), np.int32),
        "y": ((None,), np.float16),
        "y_shape": ((1,), np.int64),
    }
    assert type(dataset[[0, 1]]["x"]) is list


def test_variable_length_arrays_can_be_padded(opened, tmp_path):
    values = np.array([counting(n) for n in (1, 3, 0)], h5py.vlen_dtype("<i4"))
    batch = opened(write(tmp_path / "v.h5", x=values), fields={"x": {"path": "x", "pad_value": 9}})[
        :
    ]
    assert batch["x"].tolist() == [[0, 9, 9], [0, 1, 2], [9, 9, 9]]
    assert batch["x_shape"].tolist() == [[1], [3], [0]]


def test_fixed_strings_take_the_widest_of_their_types(opened, tmp_path):
    files = [write(tmp_path / f"{n}.h5", x=np.array([b"a" * n] * 9)) for n in (1, 3)]
    assert_same(opened(files)[:]["x"], np.array([b"a"] * 9 + [b"aaa"] * 9))


@pytest.mark.slow
def test_more_files_than_may_be_open_are_served(serve, tmp_path):
    """By each route, and behind links, which make HDF5 open files of its own accord."""
    count = 150
    with h5py.File(tmp_path / "links.h5", "w") as links:
        for n in range(count):
            values = counting(2, 3) + 6 * n
            arrays = {"a": values, "b": gzip(values, 1, 3), "c": {"data": values, "fletcher32": 1}}
            write(tmp_path / f"shard-{n}.h5", **arrays)
            links[f"item{n}"] = h5py.ExternalLink(f"shard-{n}.h5", "/")
    datasets = {
        "shards": {"files": tmp_path / "shard-*.h5"},
        "links": {"files": tmp_path / "links.h5", "items": "/item*"},
    }
    daemon = serve(datasets, workers=1, prefix=["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh"])
    for name in datasets:
        with daemon.connect(name) as dataset:
            found = epoch(dataset, 100, shuffle=True)
        for field in "abc":
            assert_same(found[field], counting(2 * count, 3)[found["_index"]])


def test_more_virtual_sources_than_may_be_open_are_refused_where_hdf5_must_read_them(
    tmp_path, monkeypatch
):
    sources = [write(tmp_path / f"{n}.h5", x=counting(1)) for n in range(5)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: (16, 16))
    with pytest.raises(h5feed.ConfigError, match=r"all\.h5 reads 5 other files.*ulimit -n 20"):
        planned(write_virtual(tmp_path / "all.h5", sources, 1, gap=1))
    with InProcess(write_virtual(tmp_path / "stack.h5", sources, 1)) as stack:
        assert stack.batch([4, 0, 2, 1, 3])["x"].tolist() == counting(1).tolist() * 5


def test_the_chunk_caches_of_many_arrays_stay_within_their_budget(tmp_path):
    words = gzip(np.array(["word"] * 4096, h5py.string_dtype()), 1024)
    path = write(tmp_path / "words.h5", **{f"item{n}": words for n in range(20)})
    with InProcess(path, items="/*") as dataset:
        assert dataset.batch(range(0, len(dataset), 4096))["data"] == ["word"] * 20
        arrays = h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_DATASET)
        caches = [array.get_access_plist().get_chunk_cache()[1] for array in arrays]
    assert min(caches) >= 4096 * 16 and sum(caches) <= CHUNK_CACHES
