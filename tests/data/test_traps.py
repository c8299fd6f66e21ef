"""Files whose bytes are not what, or not where, a direct read would expect."""

import zlib

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_server.index import chunks
from h5feed_server.index.model import Route
from tests.data.files import counting, damage_chunk, epoch, gzip, write, write_virtual
from tests.data.inprocess import InProcess, planned
from tests.data.oracle import assert_same, read

VALUES = counting(12, 6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trap.h5"


@pytest.fixture
def assert_right(opened, path):
    """Rows out of order and repeated, which h5py's own indexing refuses."""

    def check(wanted=None):
        with h5py.File(path) as file:
            wanted = read(file["x"]) if wanted is None else wanted
        order = np.random.default_rng(0).integers(len(wanted), size=4 * len(wanted))
        with opened(path, fields=["x"]) as dataset:
            assert_same(dataset[order]["x"], wanted[order])
        with InProcess(path, fields=["x"]) as dataset:  # Its slots hold an earlier batch.
            assert_same(dataset.batch(order)["x"], wanted[order])

    return check


def create(file, stored_type, shape, chunks=None):
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if chunks:
        creation.set_chunk(chunks)
        creation.set_deflate(1)
    space = h5py.h5s.create_simple(shape)
    return h5py.h5d.create(file.id, b"x", stored_type, space, dcpl=creation)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("limits", [(6, None), (None, 6), (None, None)])
def test_chunks_are_found_whichever_axis_is_unlimited(opened, path, limits, compression):
    with h5py.File(path, "w", libver="latest") as file:
        options = {"maxshape": limits, "compression": compression}
        file.create_dataset("x", data=VALUES[:6], chunks=(2, 2), **options)
        # Only a file's first table is checked against HDF5.
        file.create_dataset("first", data=VALUES[:6], chunks=(2, 2))
    assert_same(opened(path, fields=["first", "x"])[:]["x"], VALUES[:6])


def test_rows_that_were_cut_off_and_added_again_are_the_fill_value(path, assert_right):
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", maxshape=(None, 6), fillvalue=9, **gzip(VALUES, 5, 4))
        array.resize(3, axis=0)
        array.resize(12, axis=0)
    assert_right(np.concatenate([VALUES[:3], np.full((9, 6), 9, "<i4")]))


@pytest.mark.parametrize(
    "array",
    [
        {"data": VALUES},
        {"data": VALUES, "chunks": (5, 4)},
        gzip(VALUES, 5, 4),
        {"shape": (12, 6), "dtype": "<i4", "fillvalue": 3},
    ],
    ids=["contiguous", "chunked", "gzip", "unwritten"],
)
def test_a_user_block_shifts_nothing(path, assert_right, array):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("x", **array)
    assert_right()


def test_a_chunk_table_that_leads_elsewhere_is_not_used(path, monkeypatch):
    """As HDF5 1.14.2 reports it behind a user block."""
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("x", data=VALUES, chunks=(5, 4))
    true_table = chunks.chunk_table
    monkeypatch.setattr(chunks, "chunk_table", lambda *a: true_table(*a) - np.array([[512], [0]]))
    with InProcess(path) as dataset:
        assert dataset.planned.catalog.sources[0].encodings[0].route is Route.LIBRARY
        assert_same(dataset.batch(range(12))["x"], VALUES)


@pytest.mark.parametrize("skipped", [1, 2, 3])
def test_a_chunk_can_switch_its_filters_off(path, assert_right, skipped):
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", shuffle=True, **gzip(VALUES, 4, 6))
        stored = VALUES[4:8].view("u1").reshape(-1, 4)
        stored = (stored if skipped & 1 else stored.T).tobytes()
        stored = stored if skipped & 2 else zlib.compress(stored)
        array.id.write_direct_chunk((4, 0), bytes(len(stored) + 1))  # Or the mask stays as it is.
        array.id.write_direct_chunk((4, 0), stored, skipped)
    assert_right(VALUES)


def test_shuffle_is_undone_by_the_width_that_the_file_gives(path, assert_right):
    write(path, x={"data": VALUES, "chunks": (4, 6), "shuffle": True})
    stored = path.read_bytes()
    assert stored.count(b"shuffle\0\4") == 1
    path.write_bytes(stored.replace(b"shuffle\0\4", b"shuffle\0\2"))
    assert_right()


@pytest.mark.parametrize("fill_time", ["ifset", "never"])
@pytest.mark.parametrize("storage", [{"chunks": (2, 6)}, {"compression": "gzip", "chunks": (2, 6)}])
def test_unwritten_chunks_never_show_an_earlier_batch(path, assert_right, storage, fill_time):
    with h5py.File(path, "w") as file:
        options = {"fillvalue": 7, "fill_time": fill_time, **storage}
        file.create_dataset("x", (12, 6), "<i4", **options)[4:6] = 1
    wanted = np.full((12, 6), 7 if fill_time == "ifset" else 0, "<i4")
    wanted[4:6] = 1
    assert_right(wanted)


@pytest.mark.parametrize(
    "filters", [{"fletcher32": True}, {"compression": "gzip"}], ids=["fletcher32", "gzip"]
)
def test_a_failed_checksum_names_its_sample_and_spoils_no_other(opened, path, filters):
    values = counting(64, 256)
    write(path, x={"data": values, "chunks": (8, 256), **filters})
    damage_chunk(path, "x", (16, 0))
    dataset = opened(path)
    for _ in range(2):  # The second pass would find a damaged block in the cache.
        batches = iter(h5feed.Loader(dataset, 8))
        for start in range(0, 64, 8):
            if start == 16:
                with pytest.raises(h5feed.DataError, match=r'sample 16 .*"/x" in .*trap\.h5'):
                    next(batches)
            else:
                assert_same(next(batches)["x"], values[start : start + 8])


@pytest.mark.parametrize("storage", [{}, {"chunks": (5, 4)}, {"compression": "lzf"}])
def test_an_external_link_is_read_from_the_other_file(path, assert_right, storage):
    write(path.with_name("other.h5"), y={"data": VALUES, **storage})
    with h5py.File(path, "w") as file:
        file["decoy"] = -VALUES
        file["x"] = h5py.ExternalLink("other.h5", "/y")
    assert_right(VALUES)


@pytest.mark.parametrize("decoy", [True, False])
@pytest.mark.parametrize("virtual", [False, True], ids=["link", "virtual"])
def test_the_parent_of_a_linked_folder_is_that_of_its_target(opened, tmp_path, virtual, decoy):
    for folder in ("disk/v2", "disk/raw", *["raw"] * decoy):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "current").symlink_to("disk/v2")
    source, front = write(tmp_path / "disk/raw/a.h5", x=VALUES), tmp_path / "current/front.h5"
    if decoy:
        write(tmp_path / "raw/a.h5", x=-VALUES)
    with h5py.File(front, "w") as file:
        if virtual:
            layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
            layout[:] = h5py.VirtualSource("../raw/a.h5", "x", VALUES.shape)
            file.create_virtual_dataset("x", layout)
        else:
            file["x"] = h5py.ExternalLink("../raw/a.h5", "/x")
    dataset = opened(front)
    with h5py.File(front) as file:
        assert_same(dataset[:]["x"], read(file["x"]))
    source.unlink()
    with pytest.raises(h5feed.DataError, match=r"a\.h5 can no longer be opened"):
        dataset[0]


@pytest.mark.parametrize("keys", [{"fields": ["x"]}, {}, {"items": "/**"}, {"items": "/*/y"}])
def test_a_link_to_a_lost_file_is_named_and_never_passed_over(opened, path, keys):
    with h5py.File(path, "w") as file:
        file["x"] = h5py.ExternalLink("gone.h5", "/y")
        file["z"] = file["sound/y"] = VALUES
    with pytest.raises(h5feed.ConfigError, match=r'"/x" in .*trap\.h5.*broken link'):
        opened(path, **keys)


@pytest.mark.parametrize("keys", [{"fields": ["x"]}, {}, {"items": "/*"}])
def test_a_damaged_group_is_named(opened, path, keys):
    path.write_bytes(write(path, x=VALUES).read_bytes().replace(b"SNOD", b"????"))
    with pytest.raises(h5feed.ConfigError, match=r"trap\.h5 cannot be listed.*damaged"):
        opened(path, **keys)


def test_external_storage_is_found_beside_its_file_and_must_be_whole(opened, path, assert_right):
    raw = path.with_name("raw.bin")
    raw.write_bytes(b"head" + VALUES.tobytes())
    write(path, x={"shape": (12, 6), "dtype": "<i4", "external": [("raw.bin", 4, VALUES.nbytes)]})
    assert_right(VALUES)
    raw.write_bytes(b"head")
    with pytest.raises(h5feed.DataError, match=r"raw\.bin, which is missing or too short"):
        opened(path)


def test_a_compact_array_is_served(path, assert_right):
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_layout(h5py.h5d.COMPACT)
    write(path, x={"data": VALUES, "dcpl": creation})
    assert_right(VALUES)


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=["plain", "gzip"])
def test_a_virtual_array_gives_its_sources_and_fills_its_gaps(path, assert_right, storage):
    sources = [
        write(path.with_name(f"{n}.h5"), x={"data": counting(5) + 5 * n, **storage}) for n in (0, 1)
    ]
    write_virtual(path, sources, 5, gap=3)
    assert_right(np.array([*range(10), -1, -1, -1], "<i4"))


def test_a_single_virtual_value_can_come_from_a_compressed_source(opened, path):
    write(path.with_name("source.h5"), x=gzip(counting(5), 5))
    single, taken = h5py.h5s.create(h5py.h5s.SCALAR), h5py.h5s.create_simple((5,))
    taken.select_hyperslab((3,), (1,))
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_virtual(single, b"source.h5", b"x", taken)
    with h5py.File(path, "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I32LE, single, dcpl=creation)
    assert_same(opened(path, sample="item")[:]["x"], counting(5)[3:4])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (None, "is missing"),
        ({"y": counting(5)}, "is missing"),
        ({"x": gzip(counting(3), 3)}, "holds"),
    ],
    ids=["no file", "no array", "too short"],
)
def test_a_virtual_source_that_is_not_all_there_is_named(opened, path, arrays, cause):
    source = path.with_name("source.h5")
    if arrays:
        write(source, **arrays)
    write_virtual(path, [source], 5)
    with pytest.raises(h5feed.DataError, match=rf'trap\.h5 is virtual.*"x" in source\.h5 {cause}'):
        opened(path)


def test_a_missing_filter_is_named_at_the_start(opened, path):
    with h5py.File(path, "w") as file:
        options = {"compression": 411, "allow_unknown_filter": True}
        array = file.create_dataset("x", (4,), "u1", chunks=(4,), **options)
        array.id.write_direct_chunk((0,), b"1234")
    with pytest.raises(h5feed.DataError, match=r'"/x" in .*trap\.h5 needs HDF5 filter 411'):
        opened(path)


def twelve_bits():
    stored = h5py.h5t.STD_I16LE.copy()
    stored.set_precision(12)
    stored.set_offset(2)
    return stored, np.array([-5, 0, 2047, 3], "<i2")


def bfloat16():
    stored = h5py.h5t.IEEE_F32LE.copy()
    stored.set_fields(15, 7, 8, 0, 7)
    stored.set_precision(16)
    stored.set_size(2)
    return stored, np.array([-1.5, 0, 2, 256], "<f4")


def space_padded():
    stored = h5py.h5t.C_S1.copy()
    stored.set_size(5)
    stored.set_strpad(h5py.h5t.STR_SPACEPAD)
    return stored, np.array([b"a", b"", b"abcde", b"a b"], "S5")


@pytest.mark.parametrize("chunks", [None, (3,)], ids=["contiguous", "gzip"])
@pytest.mark.parametrize("kind", [twelve_bits, bfloat16, space_padded])
def test_types_that_differ_on_disk_are_converted(path, assert_right, kind, chunks):
    stored, values = kind()
    with h5py.File(path, "w") as file:
        create(file, stored, values.shape, chunks).write(h5py.h5s.ALL, h5py.h5s.ALL, values)
    assert_right(values)


def test_variable_length_arrays_of_the_other_byte_order_keep_their_values(opened, path):
    """h5py itself gives their bytes unswapped."""
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (2,), h5py.vlen_dtype(">i4"))[0] = [0x41424344, 0x45464748]
    assert b"ABCDEFGH" in path.read_bytes()
    assert [one.tolist() for one in opened(path)[:]["x"]] == [[0x41424344, 0x45464748], []]


@pytest.mark.parametrize(
    ("dtype", "cause"),
    [
        (h5py.regionref_dtype, "references"),
        ([("name", h5py.string_dtype())], "variable-length members"),
    ],
)
def test_types_that_hold_pointers_are_refused_by_name(opened, path, dtype, cause):
    write(path, x={"shape": (3,), "dtype": dtype})
    with pytest.raises(h5feed.ConfigError, match=rf'"/x" in .*trap\.h5 .*{cause}'):
        opened(path)


def test_a_compounds_gaps_never_show_an_earlier_batch(path):
    gapped = {"names": ["a"], "formats": [">i2"], "offsets": [2], "itemsize": 8}
    write(path, x=np.zeros(5, gapped))
    with InProcess(path) as dataset:
        assert not dataset.batch(range(5))["x"].view("u1").any()


def test_links_that_loop_dangle_or_are_user_defined_do_not_stop_the_search_for_items(opened, path):
    with h5py.File(path, "w") as file:
        file["group/x"] = VALUES
        file["group/loop"] = file["group"]
        file["group/dangling"] = h5py.SoftLink("/gone")
        file["group/odd"] = h5py.ExternalLink("gone.h5", "/")
    stored = path.read_bytes()
    assert stored.count(b"\x40\3odd") == 1
    path.write_bytes(stored.replace(b"\x40\3odd", b"\xbb\3odd"))  # The link's class.
    dataset = opened(path, items="/**")
    assert [item.path for item in dataset.items] == ["/group/x"]
    assert_same(epoch(dataset, 5)["data"], VALUES)


def test_chunks_are_listed_in_one_pass(path, monkeypatch):
    """Asking for them one by one takes quadratic time."""
    write(path, x={"data": counting(5000), "chunks": (1,)})
    calls = []
    true_table = chunks.chunk_table

    class Watched:
        def __init__(self, array):
            self._array = array

        def __getattr__(self, name):
            calls.append(name)
            return getattr(self._array, name)

    monkeypatch.setattr(chunks, "chunk_table", lambda one, *rest: true_table(Watched(one), *rest))
    assert len(planned(path).catalog.sources[0].chunk_offsets) == 5000
    assert 0 < len(calls) < 10
