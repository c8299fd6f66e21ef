"""Virtual arrays, external storage, and changes that a file's size and mtime do not show."""

import os

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_server.index import chunks
from tests.daemons import run
from tests.data.files import counting, epoch, gzip, write
from tests.data.inprocess import InProcess, planned

STACKS = {
    "rows": [(5, slice(None)), (1, slice(None)), (7, slice(None))],
    "partial": [(9, slice(2, 6)), (4, slice(3, 4)), (8, slice(0, 7))],
    "arrays as rows": [(None, None)] * 9,
}


def stacked(folder, parts, compress):
    sources = []
    for number, (rows, taken) in enumerate(parts):
        x = counting(*[rows] * bool(rows), 4, 6) + 1000 * number
        write(folder / f"{number}.h5", x=gzip(x, *[min(2, n) for n in x.shape]) if compress else x)
        source = h5py.VirtualSource(f"{number}.h5", "x", x.shape)
        sources.append((source[taken], len(x[taken])) if rows else (source, None))
    layout, at = h5py.VirtualLayout((sum(count or 1 for _, count in sources), 4, 6), "<i4"), 0
    for source, count in sources:
        layout[slice(at, at + count) if count else at] = source
        at += count or 1
    with h5py.File(folder / "stack.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with h5py.File(folder / "stack.h5") as file:
        return folder / "stack.h5", file["x"][()]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("kind", STACKS)
def test_a_stack_gives_h5pys_values_across_its_sources(tmp_path, kind, compress):
    path, x = stacked(tmp_path, STACKS[kind], compress)
    windows = np.stack([x[at : at + 7] for at in range(len(x) - 6)])
    views = [
        ({}, {}, x),
        ({}, {"axis": 1}, x.swapaxes(0, 1)),
        ({"window": 7}, {}, windows),
        ({"window": 7}, {"select": "1::3, 1:, ::2"}, windows[:, 1::3, 1:, ::2]),
        ({"window": 7}, {"select": "::-2"}, windows[:, ::-2]),
        ({"sample": "item"}, {"select": "[8, 0, 5]"}, x[None, [8, 0, 5]]),
        ({"sample": "item"}, {"select": "::4"}, x[None, ::4]),
    ]
    for keys, field, expected in views:
        with InProcess(path, fields={"x": {"path": "x", **field}}, **keys) as dataset:
            assert dataset.planned.catalog.sources[0].stacks
            order = np.random.default_rng(0).permutation(len(dataset))
            for cached in (slice(None), slice(0), slice(None, None, 2)):
                values = dataset.batch(order, cached=cached)["x"]
                assert np.array_equal(values, expected[order]), (keys, field, cached)


@pytest.mark.parametrize("storage", [lambda x: x, lambda x: gzip(x, 4, 8)])
def test_chunks_are_read_where_h5py_cannot_list_them(tmp_path, monkeypatch, storage):
    monkeypatch.setattr(chunks, "hasattr", lambda *_: False, raising=False)
    monkeypatch.setattr(chunks, "chunk_table", None)
    x = counting(9, 20)
    path = write(tmp_path / "f.h5", x=storage(x), y={"data": x, "chunks": (2, 7)})
    with InProcess(path) as dataset:
        for values in dataset.batch([8, 0, 3]).values():
            assert np.array_equal(values, x[[8, 0, 3]])


def test_a_rewrite_with_the_mtime_put_back_is_an_error_and_chmod_or_a_link_is_not(tmp_path):
    path = write(tmp_path / "f.h5", x=counting(500, 100))
    before = path.stat()
    with InProcess(path) as dataset:
        for harmless in (lambda: path.chmod(0o640), lambda: os.link(path, tmp_path / "link")):
            harmless()
            assert dataset.batch([1])["x"][0, 0] == 100
        with h5py.File(path, "r+") as file:
            file["x"][...] = 7
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert path.stat().st_size == before.st_size
        with pytest.raises(h5feed.DataError, match=r"f\.h5 was changed"):
            dataset.batch([1])


def test_external_storage_is_where_hdf5_extfile_prefix_says(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("x", (6,), "<i4", external=[("raw", 0, 24)])
    with pytest.raises(h5feed.DataError, match="HDF5_EXTFILE_PREFIX"):
        planned(tmp_path / "f.h5")
    (tmp_path / "elsewhere").mkdir()
    counting(6).tofile(tmp_path / "elsewhere" / "raw")
    (-counting(6)).tofile(tmp_path / "raw")
    monkeypatch.setenv("HDF5_EXTFILE_PREFIX", str(tmp_path / "elsewhere"))
    with h5feed.open(tmp_path / "f.h5", workers=1) as dataset:
        assert epoch(dataset, 4)["x"].tolist() == [*range(6)]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["../secret", "{folder}/secret", "link", ".ssh/secret"])
def test_external_storage_cannot_name_a_file_outside_its_folder(tmp_path, monkeypatch, name):
    folder = tmp_path / "downloads"
    (folder / ".ssh").mkdir(parents=True)
    for secret in (tmp_path / "secret", folder / ".ssh/secret"):
        secret.write_bytes(b"key!")
    (folder / "link").symlink_to("../secret")
    raw = {"shape": 4, "dtype": "u1", "external": name.format(folder=tmp_path)}
    path = write(folder / "a.h5", x=raw)
    with pytest.raises(h5feed.DataError, match=r"outside that file's folder.*HDF5_EXTFILE_PREFIX"):
        planned(path)
    packed = run("pack", path, tmp_path / "out.h5")
    assert "outside that file's folder" in packed.stderr and not (tmp_path / "out.h5").exists()
    if name == "{folder}/secret":
        monkeypatch.setenv("HDF5_EXTFILE_PREFIX", str(tmp_path))
        with InProcess(path) as dataset:
            assert dataset.batch(range(4))["x"].tobytes() == b"key!"
