import functools
import os
import resource
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest

import h5feed
from h5feed_server.tools.pack.target import PackOutput
from tests.daemons import CORPUS, run
from tests.pack.oracle import assert_same_content

COMPRESSIONS = ["none", "gzip"]
HEADER = b"MATLAB 7.3 MAT-file".ljust(1024, b".")


def write_everything(path):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w", userblock_size=len(HEADER), track_order=True) as file:
        x = rng.random((40, 16, 20), "f4")
        x = file.create_dataset("x", data=x, chunks=(20, 4, 4), compression="gzip")
        file.create_dataset("plugin", data=np.arange(900).reshape(3, -1), **hdf5plugin.Zstd())
        file["caf\u00e9/swapped"] = np.arange(40, dtype=">i2")
        file[b"latin\xe9/\xff"] = np.arange(3)
        file.create_dataset("unwritten", (9, 300), "i4", chunks=(2, 7), fillvalue=7)
        file.create_dataset("never filled", (9, 300), "i4", chunks=(2, 7), fill_time="never")
        file.create_dataset("vectors", (5,), ("f4", (300,)))[:] = rng.random((5, 300))
        file["records"] = np.array([(1, 0.5), (2, 1.5)], np.dtype("u1,f8", align=True))
        file["text"], file["scalar"], file["null"] = ["a", "b\u00e9"], 3.5, h5py.Empty("f4")
        file["empty"], file["type"] = np.zeros((0, 3)), np.dtype("u2")
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i2"))[0] = [1, 2]
        twelve = h5py.h5t.STD_I16LE.copy()
        twelve.set_precision(12)
        twelve.set_offset(2)
        file.create_dataset("12 bits", (4, 600), h5py.Datatype(twelve))[:] = np.arange(-300, 300)
        file["alias"], file["caf\u00e9/loop"] = x, file["caf\u00e9"]
        file["soft"], file["dangling"] = h5py.SoftLink("/x"), h5py.SoftLink("/nowhere")
        file["references"] = np.array([x.ref, file["text"].ref, h5py.Reference()], h5py.ref_dtype)
        file["time"] = np.arange(40)
        file["time"].make_scale("time")
        x.dims[0].attach_scale(file["time"])
        x.attrs.update(unit="m", code=np.bytes_("ab"), box=x.regionref[2:4], none=h5py.Empty("i1"))
        file.attrs.update(z=1, a=["p", "q"], large=np.arange(20_000), blank=np.zeros(0))
        file["caf\u00e9"].attrs["flag"] = file["type"].attrs["flag"] = True
    with open(path, "r+b") as raw:
        raw.write(HEADER)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_only_the_layout_changes(pack, compression):
    write_everything("in.h5")
    before = Path("in.h5").read_bytes(), os.stat("in.h5").st_mtime_ns
    pack("in.h5", "out.h5", "--compression", compression)
    assert_same_content("in.h5", "out.h5")
    assert Path("out.h5").read_bytes().startswith(HEADER)
    assert (Path("in.h5").read_bytes(), os.stat("in.h5").st_mtime_ns) == before
    with h5py.File("out.h5") as file:
        layout = file["x"].chunks, file["x"].compression
        assert layout == (((1, 16, 20), "gzip") if compression == "gzip" else (None, None))
        assert file["x"].dims[0][0].name == "/time"


def test_a_file_packed_by_the_first_release_still_opens_whole():
    """Never make packed.h5 anew: it stands for the files that users have."""
    path = Path(__file__).with_name("packed.h5")
    image = (np.arange(6 * 16 * 16 * 3) % 1000).astype("u2").reshape(6, 16, 16, 3)
    names = [f"sample {index}" for index in range(6)]
    with h5py.File(path) as file:
        assert list(file.attrs["classes"]) == ["cat", "dog"]
        np.testing.assert_array_equal(file["image"][:], image, strict=True)
    with h5feed.open(path, workers=1) as dataset:
        batch = dataset[:]
    np.testing.assert_array_equal(batch.pop("image"), image, strict=True)
    assert {name: list(values) for name, values in batch.items()} == {
        "label": [0, 1] * 3,
        "name": names,
    }


@pytest.mark.parametrize(
    ("compression", "after"),
    [("none", "reads each sample in place"), ("gzip", "decodes 160 KiB for 160 KiB")],
)
def test_the_summary_gives_the_cost_before_and_after(pack, compression, after):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=np.ones((40, 32, 32), "f4"), chunks=(20, 8, 8), compression=1)
    summary = pack("in.h5", "out.h5", "--compression", compression)
    assert "before  decodes 3.125 MiB for 160 KiB of samples (20x)" in summary
    assert f"after   {after}" in summary


@pytest.mark.slow
def test_large_compressed_arrays_are_exact_even_where_a_block_exceeds_the_memory(pack):
    with h5py.File("in.h5", "w") as file:
        for name, dtype, rows in ("a", ">f4", 530), ("b", "<u2", 1100), ("c", "u1", 8000):
            shape, chunks = (rows, 128, 128), (rows - 9, 8, 8)
            array = file.create_dataset(name, shape, dtype, chunks=chunks, compression=1)
            array[:, :3, 5:11] = np.random.default_rng(0).integers(200, size=(rows, 3, 6))
    pack("in.h5", "out.h5", "--memory", "100MiB")
    assert_same_content("in.h5", "out.h5")


def test_data_in_other_files_is_still_there_from_another_folder(pack):
    os.mkdir("far")
    with h5py.File("part.h5", "w") as file:
        layout = h5py.VirtualLayout((8,), "i8")
        layout[:4] = h5py.VirtualSource(file.create_dataset("x", data=np.arange(4)))
    with h5py.File("in.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout, fillvalue=-1)
        file.create_dataset("raw", data=np.arange(5), external="raw.bin")
        file["link"] = h5py.ExternalLink("part.h5", "/x")
    pack("in.h5", "far/out.h5")
    assert_same_content("in.h5", "far/out.h5")
    os.remove("part.h5")
    os.remove("raw.bin")
    with h5py.File("far/out.h5") as file:
        assert file["virtual"][:].tolist() == [0, 1, 2, 3, -1, -1, -1, -1]
        assert file["raw"][:].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("values", [np.arange(2), np.array(["a", "b"], h5py.string_dtype())])
def test_a_virtual_array_is_never_packed_as_fill_values(refusal, values):
    with h5py.File("part.h5", "w") as file:
        layout = h5py.VirtualLayout((2,), values.dtype)
        layout[:] = h5py.VirtualSource(file.create_dataset("x", data=values))
    with h5py.File("in.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
    assert "part of the source" in refusal("in.h5", "part.h5", "--force")
    if values.dtype.hasobject:
        assert "in other files" in refusal("in.h5", "out.h5")
    os.remove("part.h5")
    assert "is missing" in refusal("in.h5", "out.h5")


@pytest.mark.slow
def test_a_virtual_array_of_more_files_than_may_be_open_is_whole_or_refused(tmp_path):
    layout = h5py.VirtualLayout((100, 2), "i8")
    for row in range(100):
        with h5py.File(tmp_path / f"{row}.h5", "w") as file:
            layout[row] = h5py.VirtualSource(file.create_dataset("x", data=[row, 1]))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    (tmp_path / "feed.toml").write_text('[datasets.a]\nfiles = "in.h5"\n')

    def limited(hard, *arguments):
        limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, hard))
        return run(*arguments, cwd=tmp_path, preexec_fn=limit)

    assert "ulimit -n 400" in limited(64, "pack", "in.h5", "out.h5").stderr
    assert limited(400, "inspect", "feed.toml").returncode == 0
    assert limited(400, "pack", "in.h5", "out.h5").returncode == 0
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["x"][:].tolist() == [[row, 1] for row in range(100)]


def test_a_damaged_chunk_is_named(refusal):
    with h5py.File("in.h5", "w") as file:
        array = file.create_dataset("g/x", data=np.arange(99), chunks=(9,), compression=1)
        array.id.write_direct_chunk((90,), b"not deflate")
    message = refusal("in.h5", "out.h5")
    assert "/g/x" in message
    assert "in.h5" in message


def test_a_source_that_is_cut_short_meanwhile_gives_no_file_of_zeros(refusal, monkeypatch):
    with h5py.File("in.h5", "w") as file:
        file["a"], file["b"] = np.ones(9999), np.ones(9999)
    monkeypatch.setattr(PackOutput, "advance", lambda *_: os.truncate("in.h5", 100_000))
    assert "while it was packed" in refusal("in.h5", "out.h5")


def test_a_missing_filter_is_named(refusal):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", (9,), "u1", compression=40_000, allow_unknown_filter=True)
    assert "filter 40000" in refusal("in.h5", "out.h5")


def test_what_cannot_fit_the_disk_is_refused_at_once(refusal):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", (1 << 40, 1 << 20), "u1", chunks=(1, 1 << 20))
    assert "free; choose another disk" in refusal("in.h5", "out.h5")


@pytest.mark.slow
@pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus of public files is absent")
def test_public_files_of_every_format_keep_their_content(pack, refusal):
    for path in sorted(CORPUS.glob("format/*/*.h*")):
        if path.name == "tfilters.h5":  # Its external storage and one of its filters do not exist.
            assert "missing" in refusal(path, "other.h5")
        else:
            pack(path, "out.h5", "--force")
            assert_same_content(path, "out.h5")
