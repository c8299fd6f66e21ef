"""Filtered chunks are read from the chunk table, and hold what h5py says that they hold."""

import itertools

import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import pytest

import h5feed
from h5feed_server.kernels.library import Spans
from h5feed_server.read import filters as decoding
from h5feed_server.read.filters import decoder
from h5feed_server.read.through_h5py import H5pyReader
from tests.data.files import damage_chunk
from tests.data.inprocess import InProcess
from tests.data.oracle import assert_same
from tests.kernels.boxes import EXTREMES

SHUFFLE, FLETCHER32 = {"compression": 2}, {"compression": 3}
CODECS = {
    "gzip": {"compression": 1, "compression_opts": (4,)},
    "lzf": {"compression": 32000},
    "blosc": hdf5plugin.Blosc(),
    "lz4": hdf5plugin.LZ4(),
    "zstd": hdf5plugin.Zstd(),
}
EACH_CODEC = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
VALUES = (np.arange(20 * 250) // 7 % 50).astype("<i8").reshape(20, 250)
ORDER = [19, 3, 8, 8, 0, 12, 13, 7]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "filtered.h5"


@pytest.fixture
def without_h5py(monkeypatch):
    monkeypatch.setattr(H5pyReader, "open", lambda *_: pytest.fail("h5py was asked for values"))


def write(path, filters, values=VALUES, chunks=(4, 250)):
    """The filters are applied in the order given, which h5py's own arguments cannot say."""
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk(chunks)
    for stage in filters:
        flags = h5py.h5z.FLAG_MANDATORY if stage is FLETCHER32 else h5py.h5z.FLAG_OPTIONAL
        creation.set_filter(stage["compression"], flags, stage.get("compression_opts", ()))
    with h5py.File(path, "w") as file:
        kind, space = h5py.h5t.py_create(values.dtype), h5py.h5s.create_simple(values.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", kind, space, creation))[...] = values


def stored_chunk(path):
    """The mask and the bytes of the chunk that begins at row 8."""
    with h5py.File(path) as file:
        return file["x"].id.read_direct_chunk((8, 0))


def replace_chunk(path, stored, mask=0):
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((8, 0), bytes(len(stored) + 1))  # Or the mask stays.
        file["x"].id.write_direct_chunk((8, 0), stored, mask)


def assert_as_in_h5py(path):
    """Without any blocks, and then from blocks."""
    with h5py.File(path) as file:
        wanted = file["x"][...][ORDER]
    with InProcess(path) as dataset:
        for cached in (slice(0), slice(None)):
            assert_same(dataset.batch(ORDER, cached=cached)["x"], wanted)


def assert_only_its_own_rows_fail(path, words):
    with InProcess(path) as dataset:
        for cached in (slice(0), slice(None)):
            with pytest.raises(h5feed.DataError, match=f'sample 9 .*"/x" in .*{words}'):
                dataset.batch([9], cached=cached)
        assert_same(dataset.batch([7, 12])["x"], VALUES[[7, 12]])


@EACH_CODEC
@pytest.mark.usefixtures("without_h5py")
def test_a_codec_in_every_order_with_shuffle_and_a_checksum(path, codec):
    for others in ([], [SHUFFLE], [FLETCHER32], [SHUFFLE, FLETCHER32]):
        for filters in itertools.permutations([codec, *others]):
            write(path, filters, chunks=(6, 100))  # It has edge chunks along both axes.
            assert_as_in_h5py(path)


@pytest.mark.parametrize("dtype", ["u1", ">i2", "<f8", "S3"])
@pytest.mark.usefixtures("without_h5py")
def test_a_checksum_without_a_codec_over_an_odd_or_even_number_of_bytes(path, dtype):
    for filters in ([FLETCHER32], [SHUFFLE, FLETCHER32], [FLETCHER32, SHUFFLE]):
        write(path, filters, (VALUES * 5).astype(dtype), chunks=(3, 125))
        assert_as_in_h5py(path)


@pytest.mark.parametrize("chunks", [(1, 250), (4, 250)], ids=["into the batch", "by a buffer"])
@pytest.mark.usefixtures("without_h5py")
def test_the_codecs_own_settings(path, chunks):
    names = ["blosclz", "lz4", "lz4hc", "zlib", "zstd"]
    codecs = [hdf5plugin.Blosc(name, shuffle=at % 3) for at, name in enumerate(names)]
    for codec in [*codecs, hdf5plugin.LZ4(nbytes=300), hdf5plugin.Zstd(19)]:
        write(path, [codec], chunks=chunks)
        assert_as_in_h5py(path)


def test_blosc_with_snappy_is_left_to_h5py(path):
    write(path, [hdf5plugin.Blosc("snappy")])
    assert_as_in_h5py(path)


@EACH_CODEC
@pytest.mark.usefixtures("without_h5py")
def test_chunks_that_a_codec_cannot_shrink(path, rng, codec):
    values = VALUES.copy()
    values[8:16] = rng.integers(-(2**63), 2**63, (8, 250))
    for filters in ([codec], [SHUFFLE, codec, FLETCHER32], [FLETCHER32, codec]):
        write(path, filters, values)
        assert len(stored_chunk(path)[1]) >= values[8:12].nbytes
        assert_as_in_h5py(path)


@EACH_CODEC
def test_a_chunks_mask_switches_off_any_of_its_filters(path, codec):
    filters = [SHUFFLE, codec, FLETCHER32]
    for mask in range(1, 8):
        write(path, [stage for at, stage in enumerate(filters) if not mask >> at & 1])
        stored = stored_chunk(path)[1]
        write(path, filters)
        replace_chunk(path, stored, mask)
        assert stored_chunk(path)[0] == mask
        assert_as_in_h5py(path)


def test_a_compressed_chunk_as_long_as_its_values_is_still_decoded(path):
    write(path, [CODECS["gzip"]])
    replace_chunk(path, stored_chunk(path)[1].ljust(VALUES[8:12].nbytes, b"\0"))
    assert_as_in_h5py(path)


@pytest.mark.usefixtures("without_h5py")
def test_a_checksum_in_the_byte_order_of_early_hdf5_passes(path):
    write(path, [FLETCHER32])
    stored = stored_chunk(path)[1]
    replace_chunk(path, stored[:-4] + bytes(stored[at] for at in (-3, -4, -1, -2)))
    assert stored_chunk(path)[1] != stored
    assert_as_in_h5py(path)


@EACH_CODEC
@pytest.mark.usefixtures("without_h5py")
def test_a_changed_byte_fails_the_checksum(path, codec):
    write(path, [codec, FLETCHER32])
    damage_chunk(path, "x", (8, 0))
    assert_only_its_own_rows_fail(path, "Fletcher-32")


@EACH_CODEC
@pytest.mark.usefixtures("without_h5py")
def test_a_chunk_that_is_cut_off_or_of_another_size_is_an_error(path, codec):
    wrong = [b"\xff", b"\xff" * 99]
    for rows in (2, 8, 4):
        write(path, [codec], chunks=(rows, 250))
        stored = stored_chunk(path)[1]
        wrong += [stored] if rows != 4 else [stored[: len(stored) // 2], stored[:13]]
    for stored in wrong:
        replace_chunk(path, stored)
        assert_only_its_own_rows_fail(path, "chunk")


@pytest.mark.usefixtures("without_h5py")
def test_a_chunk_that_is_shorter_than_a_checksum_is_an_error(path):
    for filters, size in itertools.product([[FLETCHER32], [FLETCHER32, SHUFFLE]], [1, 4, 5]):
        write(path, filters)
        replace_chunk(path, bytes(size))
        assert_only_its_own_rows_fail(path, "chunk")


def change_table(path, **changes):
    """Changes the entry of the chunk at row 8 in the file's B-tree, which has no checksum."""
    entry = np.dtype([("size", "<u4"), ("mask", "<u4"), ("corner", "<u8", 3), ("offset", "<u8")])
    data = bytearray(path.read_bytes())
    entries = np.frombuffer(data, entry, 5, data.index(b"TREE\1") + 24)
    assert entries["corner"][2].tolist() == [8, 0, 0]
    for name, value in changes.items():
        entries[name][2] = value
    path.write_bytes(data)


@pytest.mark.parametrize("offset", [10**6, 2**63 - 1, 2**63, 2**64 - 9])
def test_a_chunk_beyond_the_end_of_the_file_is_an_error(path, offset):
    write(path, [CODECS["zstd"]])
    change_table(path, offset=offset)
    assert_only_its_own_rows_fail(path, "")


@pytest.mark.usefixtures("without_h5py")
def test_a_short_chunk_that_claims_to_be_uncompressed_is_kept_from_hdf5(path):
    """HDF5 would fill it up with whatever lies behind its buffer."""
    write(path, [SHUFFLE, CODECS["zstd"]])
    change_table(path, mask=2)
    with InProcess(path) as dataset:
        assert_same(dataset.batch(ORDER)["x"], VALUES[ORDER])
    replace_chunk(path, VALUES[8:11].tobytes(), mask=3)
    assert_only_its_own_rows_fail(path, "damaged")


def test_an_empty_chunk_reaches_no_codec(monkeypatch):
    """LZF reads a first byte whatever the length, and a file's mapping may end there."""
    monkeypatch.setattr("imagecodecs.lzf_decode", lambda *_, out: pytest.fail("it was decoded"))
    decode = decoder.__wrapped__((CODECS["lzf"]["compression"],), 1)
    with pytest.raises(OSError, match="damaged"):
        decode(spans(b""), spans(bytes(8)))


def spans(*chunks):
    sizes = np.array(list(map(len, chunks)))
    return Spans.packed(np.frombuffer(b"".join(chunks), np.uint8).copy(), sizes)


@pytest.mark.usefixtures("each_build")
def test_the_checksum_is_that_of_hdf5(rng):
    for size in [*range(1, 140), 16384, 16385, 100_001, 3 << 20]:
        for data in (rng.bytes(size), bytes(size), b"\xff" * size):
            stored = data + imagecodecs.h5checksum_fletcher32(data).to_bytes(4, "little")
            decoder((FLETCHER32["compression"],), 1)(spans(stored), into := spans(bytes(size)))
            assert into.buffer.tobytes() == data
            (damaged := spans(stored)).buffer[rng.integers(size + 4)] ^= 1 << rng.integers(8)
            with pytest.raises(OSError, match="Fletcher-32"):
                decoder((FLETCHER32["compression"],), 1)(damaged, into)


@pytest.mark.usefixtures("each_build")
def test_chunks_that_leave_a_buffer_are_refused():
    for side, name, number in itertools.product(
        [0, 1], ["starts", "sizes"], filter(None, EXTREMES)
    ):
        both = [spans(bytes(8), bytes(8)) for _ in range(2)]
        getattr(both[side], name)[1] = number
        with pytest.raises(OSError, match="outside"):
            decoder((), 1)(*both)


@pytest.mark.parametrize("name", ["gzip", "blosc", "zstd"])
@pytest.mark.usefixtures("without_h5py")
def test_a_codec_whose_library_is_hidden_is_called_through_python(path, monkeypatch, name):
    number = CODECS[name]["compression"]
    monkeypatch.setitem(decoding._FUNCTIONS, number, "not_exposed")
    monkeypatch.setattr(decoding, "decoder", decoder.__wrapped__)
    assert not decoding._in_library(number)
    write(path, [CODECS[name], FLETCHER32])
    assert_as_in_h5py(path)
