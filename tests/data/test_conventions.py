"""What each format declares is applied, and means the same in all of a dataset's files."""

import functools
import pickle

import h5py
import numpy as np
import pytest

import h5feed
from h5feed import ConfigError, DataError
from h5feed_server.catalog.build import build_catalog
from h5feed_server.config.model import DatasetConfig, DatasetDefinition, FieldConfig
from h5feed_server.index.indexer import Indexer, run_here
from tests.data import conventions as write
from tests.data.conventions import field, info, labels, put, same, served
from tests.data.inprocess import InProcess

NAN = np.nan
MATRICES = {
    "dense": (write.h5ad, "X", {}),
    "gzip": (functools.partial(write.h5ad, chunks=(1, 2), compression="gzip"), "X", {}),
    "sparse": (functools.partial(write.h5ad, sparse=True), "X", {}),
    "layer": (write.h5ad, "layers/counts", {}),
    "10x": (write.tenx, "matrix", {}),
    "loom": (write.loom, "matrix", {"axis": 1}),
}


@pytest.fixture
def paths(tmp_path):
    return [tmp_path / f"{number}.h5" for number in (1, 2, 3)]


def each(writer, paths, *arguments):
    return [writer(path, given) for path, given in zip(paths, arguments, strict=False)]


@pytest.mark.parametrize("form", MATRICES)
def test_genes_are_aligned_and_picked_by_name(paths, form):
    writer, path, keys = MATRICES[form]
    files = each(writer, paths, "abc", "cab", "abc")
    same(field(files, path, **keys), [[1, 2, 3]] * 6, "f4")
    same(field(files, path, unpack=False, **keys), [[1, 2, 3]] * 6, "f4")
    same(field(files, path, column=["c", "a"], **keys), [[3, 1]] * 6, "f4")
    same(field(files, path, column="b", **keys), [2] * 6, "f4")
    same(field(files, path, column=["c", "a", "b"], select="1:", **keys), [[1, 2]] * 6, "f4")
    assert info(files, path, **keys).columns == ("a", "b", "c")
    assert info(files, path, select="[2, 0]", **keys).columns == ("c", "a")


@pytest.mark.parametrize("form", MATRICES)
def test_other_genes_need_column_and_default(paths, form):
    writer, path, keys = MATRICES[form]
    files = each(writer, paths, "abc", "dcbe")
    with pytest.raises(ConfigError, match=r'2\.h5 differ .* lacks "a".* column.* default'):
        field(files, path, **keys)
    with pytest.raises(ConfigError, match=r'2\.h5 has no column "a".* default'):
        field(files, path, column=["c", "a"], **keys)
    table = {"path": path, "default": -1, **keys}
    got = served(files, fields={"x": table | {"column": [*"dab"]}, "y": table | {"column": "a"}})
    same(got["x"], [[-1, 1, 2]] * 2 + [[4, -1, 2]] * 2, "f4")
    same(got["y"], [1, 1, -1, -1], "f4")
    same(got["x_present"], got["x"] > 0)
    same(got["y_present"], got["y"] > 0)


@pytest.mark.parametrize("form", MATRICES)
def test_a_window_across_files_has_the_same_genes_throughout(paths, form):
    writer, path, keys = MATRICES[form]
    columns = {"x": ["c", "b"], "y": "b"}
    fields = {name: {"path": path, "column": columns[name], **keys} for name in columns}
    got = served(each(writer, paths, "abc", "dceb"), fields=fields, window=3, window_across=True)
    same(got["x"], [[[3, 2]] * 3] * 2, "f4")
    same(got["y"], [[2] * 3] * 2, "f4")


def test_what_describes_the_genes_follows_them(paths):
    files = each(write.h5ad, paths, "abc", "cab")
    for path in files:
        with h5py.File(path, "r+") as file:
            file["var/mean"] = file["X"][0]
    got = served(files, fields={"x": "X", "mean": {"static": "var/mean"}})
    same(got["mean"], got["x"])
    assert field(files, "var/_index") == [*"abccab"]
    with pytest.raises(ConfigError, match="differs between the files"):
        served(files, fields={"x": "X", "names": {"static": "var/_index"}})


def test_sparse_batches_are_aligned(paths):
    files = each(MATRICES["sparse"][0], paths, "abc", "dcb")
    table = {"path": "X", "sparse": True, "column": [*"cab"], "default": 0}
    with InProcess(files, fields={"x": table}) as dataset:
        batch = dataset.batch([2, 0])
    arrays = [batch[f"x_{part}"].tolist() for part in ("data", "indices", "indptr")]
    assert arrays == [[3, 2, 3, 1, 2], [0, 2, 0, 1, 2], [0, 2, 5]]
    with pytest.raises(ConfigError, match="default must be 0"):
        info(files, **table | {"default": 1})


def test_the_symbols_of_10x_name_genes_too(paths):
    same(
        field(each(write.tenx, paths, "abc", "cab"), "matrix", column=["C", "a"]),
        [[3, 1]] * 4,
        "f4",
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_repeated_genes_are_an_error_only_where_they_are_needed(paths, sparse):
    files = each(functools.partial(write.h5ad, sparse=sparse), paths, "aba", "aba", "baa")
    same(field(files[:2], "X"), [[1, 2, 1]] * 4, "f4")
    same(field(files, "X", column=["b"]), [[2]] * 6, "f4")
    with pytest.raises(ConfigError, match=r'1\.h5 has several columns named "a"'):
        field(files, "X", column=["b", "a"])
    with pytest.raises(ConfigError, match=r'3\.h5 .* "a" is there twice'):
        field(files, "X")


def test_where_tests_a_gene_wherever_each_file_has_it(paths):
    files = each(write.h5ad, paths, "abc", "cba", "bc")
    fields = {"a": {"path": "X", "column": "a", "default": 0}}
    same(served(files, fields=fields, where={"a": 1}, meta=True)["_item"], [0, 0, 1, 1])
    same(served(files, fields=fields, where={"a": 0}, meta=True)["_item"], [2, 2])


def test_a_loom_file_has_its_cells_along_the_second_axis(paths):
    file = write.loom(paths[0], "abcde", cells=7)
    got = served(file, fields={"x": {"path": "matrix", "axis": 1}, "cluster": "col_attrs/cluster"})
    assert got["x"].shape == (7, 5) and got["cluster"].tolist() == [0, 1, 0, 1, 0, 1, 0]
    with pytest.raises(ConfigError, match="give the field axis = 1"):
        field(file, "matrix", column=["a"])


@pytest.mark.parametrize("forms", [("old", "old"), ("old", "categorical"), ("categorical", "old")])
def test_categories_mean_the_same_in_every_encoding(paths, forms):
    lists = ["B", "T"], ["NK", "T"]
    files = [
        write.obs_column(write.h5ad(path), "kind", form, [0, 1], categories)
        for path, form, categories in zip(paths, forms, lists, strict=False)
    ]
    assert labels(files, "obs/kind") == ["B", "T", "NK", "T"]
    assert list(served(files, fields=["obs/*"])) == ["kind"]
    same(field(files[:1], "obs/kind", unpack=False), [0, 1], "i1")


def test_a_path_to_the_codes_and_plain_text_are_aligned_too(paths):
    columns = ([1, -1], ["B", "T"]), ([0, 1], ["NK", "T"])
    files = [
        write.obs_column(write.h5ad(path), "kind", "categorical", *column)
        for path, column in zip(paths, columns, strict=False)
    ]
    assert labels(files, "obs/kind/codes") == ["T", None, "NK", "T"]
    assert field(files, "obs/kind/codes").dtype == "i1"
    plain = write.obs_column(write.h5ad(paths[2]), "kind", "plain", ["B", "mono"], [0])
    assert labels([plain, *files], "obs/kind") == ["B", "mono", "T", None, "NK", "T"]


def test_a_reference_to_no_categories_is_an_error(paths):
    path = write.obs_column(write.h5ad(paths[0]), "kind", "old", [0, 1], ["B", "T"])
    with h5py.File(path, "r+") as file:
        file["obs/kind"].attrs["categories"] = h5py.Reference()
    with pytest.raises(ConfigError, match=r'"/obs/kind" in .*1\.h5 has a reference to nothing'):
        field(path, "obs/kind")


def test_masks_give_nan_and_empty_text(paths):
    path, mask = write.h5ad(paths[0], cells=3), [False, True, False]
    write.obs_column(path, "donor", "nullable-string-array", ["d0", "d1", "d1"], [False] * 3)
    write.obs_column(path, "site", "nullable-string-array", ["a", "junk", "b"], mask)
    write.obs_column(path, "age", "nullable-integer", [31, 0, 47], mask)
    write.obs_column(path, "sick", "nullable-boolean", [True, True, False], mask)
    got = served(path, fields=["obs/*"])
    assert (got["donor"], got["site"]) == (["d0", "d1", "d1"], ["a", "", "b"])
    same(got["age"], [31, NAN, 47])
    same(got["sick"], [1, NAN, 0], "f4")
    same(field(path, "obs/age", unpack=False), [31, 0, 47])
    assert labels(path, "obs/site", categorical=True) == ["a", None, "b"]
    same(served(path, fields=["obs/age"], where={"age": {"max": 40}})["age"], [31.0])
    with pytest.raises(DataError, match="nan, which int32 cannot hold"):
        field(path, "obs/age", dtype="int32")


def test_genes_may_be_named_by_a_nullable_index(paths):
    files = each(write.h5ad, paths, "abc", "cab")
    with h5py.File(files[1], "r+") as file:
        file.move("var/_index", "names")
        file.create_group("var/_index").attrs["encoding-type"] = "nullable-string-array"
        file["var/_index"].update(values=file["names"], mask=[False] * 3)
    same(field(files, "X"), [[1, 2, 3]] * 4, "f4")


def test_a_mask_of_another_length_is_an_error(paths):
    path = write.obs_column(write.h5ad(paths[0]), "age", "nullable-integer", [1, 2], [False] * 3)
    with pytest.raises(ConfigError, match=r'"/obs/age" in .*1\.h5 .* but a mask of \(3,\)'):
        field(path, "obs/age")


KELVIN = np.arange(280.0, 292).reshape(3, 2, 2)
MAP = "time", "lat", "lon"


def year(path, number, scale, lat=(10.0, 20.0), order=MAP):
    turn = -1 if lat[0] > lat[1] else 1
    packed = np.int16(np.round((KELVIN - 250) / scale))[:, ::turn]
    wind = np.ones((3, 2, 2), "f4")
    wind[1, 0, 0] = NAN
    variables = {
        "t": (order, packed, {"scale_factor": scale, "add_offset": 250.0}),
        "u": (order, wind, {"_FillValue": np.float32([NAN])}),
    }
    time = np.arange(3), {"units": f"days since {number}-01-01", "calendar": "proleptic_gregorian"}
    return write.netcdf(path, {"time": time, "lat": list(lat), "lon": [0.0, 5.0]}, variables)


def test_each_year_has_its_own_scale_and_time_goes_on(paths):
    files = [year(paths[0], 2001, 0.25), year(paths[1], 2002, 0.5)]
    got = served(files, fields={"t": "t", "u": {"path": "u", "unpack": True}, "time": "time"})
    same(got["t"], [*KELVIN, *KELVIN])
    same(got["time"], [0, 1, 2, 365, 366, 367])
    assert got["u"].dtype == "f4" and np.isnan(got["u"]).sum() == 2
    same(field(files, "time", unpack=False), [0, 1, 2] * 2)
    same(field(files, "t", unpack=False)[[0, 3], 0, 0], [120, 60], "i2")
    same(field(files, "time", units="hours since 2001-12-31")[2:4], [-362 * 24, 24])
    same(field(files, "time", units="weeks since 2001-01-01")[3], 365 / 7)
    assert info(files, "time").units == "days since 2001-01-01 (proleptic_gregorian)"
    where = {"time": {"min": 366}}
    same(served(files, fields=["t", "time"], where=where)["t"], KELVIN[1:])


@pytest.mark.parametrize(
    ("stored", "attributes", "wanted"),
    [
        (np.float32([1, -999, 3]), {"missing_value": np.float32(-999)}, np.float32([1, NAN, 3])),
        (np.float32([1, -9.9, 3]), {"missing_value": "-9.9"}, np.float32([1, NAN, 3])),
        (np.float32([1, -9, 3]), {"missing_value": "N/A"}, np.float32([1, -9, 3])),
        (np.float32([1, 9.96921e36, 3]), {}, np.float32([1, NAN, 3])),
        (np.float64([1, 2, 3]), {"valid_range": [1.5, 2.5]}, np.float64([NAN, 2, NAN])),
        (np.int16([1, 2, 3]), {"valid_min": np.int16(2)}, np.float32([NAN, 2, 3])),
        (np.int32([1, -1, 3]), {"_FillValue": np.int32(-1)}, np.float64([1, NAN, 3])),
        (np.int16([2, -32767, 4]), {"scale_factor": np.float32(0.5)}, np.float32([1, NAN, 2])),
        (np.uint8([2, 255, 4]), {"scale_factor": 2.0}, np.float64([4, 510, 8])),
        (np.int8([2, -1, 4]), {"_Unsigned": "true"}, np.uint8([2, 255, 4])),
        (np.int16([1, -32767, 3]), {"units": "m"}, np.int16([1, -32767, 3])),
        (np.int64([2**60 + 1, 1, 2]), {"units": "s since 2000-1-1", "_FillValue": -1}, None),
    ],
)
def test_netcdf_says_what_is_missing(paths, stored, attributes, wanted):
    file = write.netcdf(paths[0], {"time": [0, 1, 2]}, {"v": (["time"], stored, attributes)})
    same(field(file, "v"), stored if wanted is None else wanted)
    same(field(file, "v", unpack=False), stored)


def test_plain_hdf5_keeps_its_bits_until_unpack_is_set(paths):
    with h5py.File(paths[0], "w") as file:
        put(file, "v", np.int16([2, -1]), {"scale_factor": np.float32(0.5), "_FillValue": -1})
        file.update(codes=[[7.5, 9]], categories=[b"cat"])
    same(field(paths[0], "v"), [2, -1], "i2")
    same(field(paths[0], "codes"), [[7.5, 9]])
    same(field(paths[0], "v", unpack=True), [1, NAN], "f4")
    packed = write.netcdf(
        paths[1], {"time": [0]}, {"v": (["time"], np.int16([3]), {"add_offset": 1.0})}
    )
    same(field([paths[0], packed], "v"), [2.0, -1, 4])


def test_plain_files_are_opened_once_each(paths):
    """Only the first is asked what its arrays mean."""
    for path in paths:
        with h5py.File(path, "w") as file:
            put(file, "x", np.arange(3), {"note": "plain"})
    opened = []

    def run(label, function, calls):
        opened.extend(part[0].name for call in calls for part in call[0])
        return run_here(label, function, calls)

    config = DatasetConfig(tuple(map(str, paths)), fields={"x": FieldConfig("x")})
    build_catalog(DatasetDefinition("", paths[0].parent, config), Indexer(run))
    assert sorted(opened) == [str(paths[0]), *map(str, paths)]


@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "chunks": (2, 1)}])
def test_a_variable_is_as_long_as_its_unlimited_dimension(paths, options):
    stored = [np.int16(np.arange(2 * rows).reshape(rows, 2)) for rows in (3, 5, 0)]
    files = [
        write.netcdf(
            path, {"time": np.arange(5), "x": [0, 1]}, {"v": (["time", "x"], v, {})}, **options
        )
        for path, v in zip(paths, stored, strict=True)
    ]
    wanted = np.full((3, 5, 2), NAN, "f4")
    wanted[0, :3], wanted[1] = stored[:2]
    same(served(files, fields=["time", "v"])["v"], wanted.reshape(15, 2))
    windows = served(files, fields={"v": {"path": "v", "select": "::-2"}}, window=3, stride=2)["v"]
    same(windows, wanted[:, [[2, 0], [4, 2]]].reshape(6, 2, 2))
    fields = {"v": {"path": "v", "select": "1"}}
    same(served(files, fields=fields, where={"v": {"min": 5}})["v"], [5, 5, 7, 9], "f4")


@pytest.mark.parametrize(
    ("calendars", "cause"),
    [
        (("lunar", "lunar"), '1.h5 has the unknown calendar "lunar"'),
        (("noleap", "julian"), "2.h5.*differ"),
    ],
)
def test_an_unknown_or_another_calendar_is_an_error(paths, calendars, cause):
    times = [([0], {"units": "days since 2000-01-01", "calendar": name}) for name in calendars]
    files = [
        write.netcdf(path, {"time": time}, {}) for path, time in zip(paths, times, strict=False)
    ]
    with pytest.raises(ConfigError, match=cause):
        field(files, "time")
    same(field(files, "time", unpack=False), [0, 0])


@pytest.mark.parametrize("lat", [(20.0, 10.0), (40.0, 30.0), (30.0, 40.0)])
def test_no_map_is_upside_down(paths, lat):
    files = [year(paths[0], 2001, 0.25), year(paths[1], 2002, 0.5, lat)]
    got = served(files, fields={"t": "t", "lat": {"static": "lat"}})
    same(got["t"], [*KELVIN, *KELVIN])
    same(got["lat"][-1], sorted(lat))
    same(field(files, "t", select="::-1, 0"), [*KELVIN[:, ::-1, 0]] * 2)
    tiles = served(files, fields=["t"], crop=[1, 2], crop_stride=[1, 2])["t"]
    same(tiles, [*KELVIN.reshape(6, 1, 2)] * 2)
    corner = {"t": {"path": "t", "select": "0, 0"}}
    same(served(files, fields=corner, where={"t": 284})["t"], [284.0] * 2)
    assert info(files, "t", select="::-1").axes == (("lat", -1), ("lon", 1))


def test_a_field_with_files_of_its_own_runs_as_the_others_do(paths):
    own, other = year(paths[0], 2001, 0.25), year(paths[1], 2001, 0.5, (20.0, 10.0))
    got = served(own, fields={"x": "t", "y": {"path": "t", "files": str(other)}})
    same(got["y"], got["x"])


def test_flags_that_mean_other_things_are_an_error(paths):
    def saved(path, meanings):
        flags = {"flag_values": np.int8([0, 1]), "flag_meanings": meanings}
        return write.netcdf(path, {"time": [0]}, {"v": (["time"], np.int8([1]), flags)})

    files = each(saved, paths, "land sea", "land sea", "sea land")
    same(field(files[:2], "v"), [1, 1], "i1")
    with pytest.raises(ConfigError, match=r'the value 0 stands for "sea" in .*3\.h5'):
        field(files, "v")


def test_dimensions_in_another_order_are_an_error(paths):
    files = [year(paths[0], 2001, 0.5), year(paths[1], 2002, 0.5, order=("time", "lon", "lat"))]
    with pytest.raises(ConfigError, match=r'2\.h5 has the dimensions "time", "lon", "lat" but'):
        field(files, "t")


def test_coordinates_of_text_name_the_columns(paths):
    def saved(path, names):
        variable = ["time", "channel"], write.gene_counts(names), {}
        channels = np.array(list(names), write.TEXT)
        return write.netcdf(path, {"time": [0, 1], "channel": channels}, {"v": variable})

    files = each(saved, paths, "abc", "cab", "def")
    same(field(files[:2], "v"), [[1, 2, 3]] * 4, "f4")
    same(field(files[::2], "v")[-1], [4, 5, 6], "f4")  # Other stations are no error.
    with pytest.raises(ConfigError, match="differ"):
        field(files, "v")


PT, ETA, MASS = (np.array([1.0, 2.0]) * 10**power for power in range(3))


@pytest.mark.parametrize(
    ("writer", "path", "keys"),
    [
        (write.fixed_frame, "df/block0_values", {}),
        (write.fixed_frame, "df", {}),
        (write.table_frame, "df/table", {"column": "values_block_0"}),
    ],
)
def test_a_frames_columns_are_aligned_and_picked_by_name(paths, writer, path, keys):
    blocks = {"pt": PT, "eta": ETA}, {"eta": ETA, "pt": PT}, {"mass": MASS, "pt": PT}
    files = each(writer, paths, *blocks)
    same(field(files[:2], path, **keys), [[1.0, 10], [2, 20]] * 2)
    assert info(files[:2], path, **keys).columns == ("pt", "eta")
    same(field(files, path, column="pt"), [1.0, 2] * 3)
    with pytest.raises(ConfigError, match=r"3\.h5 differ .* column.* default"):
        field(files, path, **keys)
    table = {"path": path, "default": -1}
    fields = {"x": table | {"column": ["eta", "pt"]}, "y": table | {"column": "eta"}}
    got = served(files, fields=fields)
    same(got["x"], [[10.0, 1], [20, 2]] * 2 + [[-1, 1], [-1, 2]])
    same(got["y"], got["x"][:, 0])
    same(got["x_present"], got["x"] > 0)
    same(got["y_present"], got["y"] > 0)


def test_a_column_of_a_block_can_be_categorical(paths):
    files = each(write.fixed_frame, paths, {"pt": PT, "eta": ETA}, {"eta": MASS, "pt": PT})
    assert labels(files, "df", column="eta", categorical=True) == [10, 20, 100, 200]


def test_names_that_numpy_has_pickled_are_read_and_others_are_compared(paths):
    a, b = np.array(["a", "b"])
    files = each(write.table_frame, paths, {a: PT, b: ETA}, {b: ETA, a: PT})
    same(field(files, "df/table", column=["b", "a"]), [[10.0, 1], [20, 2]] * 2)
    files = each(write.table_frame, paths, {1j: PT, 2j: ETA}, {2j: ETA, 1j: PT})
    same(field(files, "df/table", column="index"), [0, 1] * 2)
    with pytest.raises(ConfigError, match=r"names that cannot be read.*2\.h5"):
        field(files, "df/table", column="values_block_0")


def test_the_bools_of_pytables_are_read(paths):
    """They are bit fields, which HDF5 cannot convert where they state no order of bytes."""
    flag = h5py.h5t.STD_B8BE.copy()
    row = h5py.h5t.create(h5py.h5t.COMPOUND, 3)
    row.insert(b"n", 0, h5py.h5t.STD_I16LE)
    row.insert(b"ok", 2, flag)
    with h5py.File(paths[0], "w") as file:
        array = h5py.h5d.create(file.id, b"t", row, h5py.h5s.create_simple((2,)))
        array.write(h5py.h5s.ALL, h5py.h5s.ALL, np.array([(5, 0), (6, 1)], "i2,u1"), row)
    fields = {name: {"path": "t", "column": name} for name in ("n", "ok")}
    got = served(paths[0], fields=fields, where={"ok": 1})
    assert (got["n"].tolist(), got["ok"].tolist()) == ([6], [1])


def test_a_column_in_another_block_never_gets_the_default(paths):
    files = [
        write.fixed_frame(paths[0], {"pt": PT, "n": ETA}),
        write.fixed_frame(paths[1], {"pt": PT}, {"n": np.arange(2)}),
    ]
    with pytest.raises(ConfigError, match=r'2\.h5 lacks "n", which its frame keeps in another'):
        field(files, "df", column=["pt", "n"], default=0)


def test_a_tables_columns_are_found_within_its_sorted_block(paths):
    block = {"eta": ETA, "mass": MASS, "pt": PT}
    files = [
        write.table_frame(path, block, categories, kind=np.int8([0, 1]))
        for path, categories in zip(paths, (["B", "T"], ["NK", "T"]), strict=False)
    ]
    same(field(files[0], "df/table", column=["pt", "eta", "mass"]), [[1.0, 10, 100], [2, 20, 200]])
    assert labels(files, "df/table", column="kind") == ["B", "T", "NK", "T"]
    fields = {"pt": {"path": "df/table", "column": "pt"}}
    same(served(files, fields=fields, where={"pt": 2})["pt"], [2.0, 2])
    for keys in ({}, {"column": ["pt", "kind"]}):
        with pytest.raises(ConfigError, match=r'"kind" has other categories or units in .*2\.h5'):
            field(files, "df/table", **keys)


def test_nothing_in_a_pickle_is_run(paths):
    class Trap:
        def __reduce__(self):
            return open, (str(paths[1]), "w")

    path = write.table_frame(paths[0], {"pt": PT})
    with h5py.File(path, "r+") as file:
        file["df/table"].attrs["values_block_0_kind"] = np.bytes_(pickle.dumps([Trap()], 0))
    same(field(path, "df/table", column="values_block_0"), PT[:, None])
    assert not paths[1].exists()


def test_each_cell_is_a_sample(paths):
    trials = [np.full((2 + number, 4), float(number)) for number in range(3)]
    files = [write.mat(paths[0], trials=trials), write.mat(paths[1], trials=[np.empty((0, 4))])]
    for got, wanted in zip(
        field(files, "trials", select="0"), [*trials, np.empty((0, 4))], strict=True
    ):
        same(got, wanted)
    assert info(files, "trials", select="0").shape == (None, 4)
    padded = served(files, fields={"x": {"path": "trials", "select": "0", "pad_value": -1}})
    assert padded["x"].shape == (4, 4, 4) and padded["x_shape"][:, 0].tolist() == [2, 3, 4, 0]


def test_a_struct_array_gives_numbers_and_text(paths):
    members = {
        "s/eeg": [np.arange(6.0).reshape(2, 3) + number for number in range(3)],
        "s/score": [np.full((1, 1), float(number)) for number in range(3)],
        "s/task": ["rest", "größer", ""],
    }
    file = write.mat(paths[0], **members)
    same(field(file, "s/eeg", select="0, :, 1"), np.array(members["s/eeg"])[:, :, 1])
    assert field(file, "s/task", select="0") == members["s/task"]
    assert labels(file, "s/task", select="0", categorical=True) == ["rest", "größer", None]
    fields = {"score": {"path": "s/score", "select": "0, 0, 0"}}
    same(served(file, fields=fields, where={"score": {"min": 1}})["score"], [1.0, 2])


def test_any_references_are_followed_unless_they_lead_to_nothing(paths):
    with h5py.File(paths[0], "w") as file:
        targets = [put(file, f"raw/{n}", np.arange(n, dtype=">i2")).ref for n in (1, 3)]
        file["good"] = np.array(targets, h5py.ref_dtype)
        file["bad"] = np.array([targets[0], h5py.Reference()], h5py.ref_dtype)
    assert [row.tolist() for row in field(paths[0], "good")] == [[0], [0, 1, 2]]
    with pytest.raises(
        ConfigError, match=r'"/bad" in .*1\.h5 has a reference to nothing as entry 1'
    ):
        field(paths[0], "bad")


@pytest.mark.parametrize("order", [1, -1])
def test_an_empty_array_has_no_values(paths, order):
    arrays = [np.ones((4, 3), "f4"), np.empty((4, 0)), np.empty((0, 0))][::order]
    files = [write.mat(path, boxes=array) for path, array in zip(paths, arrays, strict=True)]
    for got, wanted in zip(
        served(files, sample="item", fields=["boxes"])["boxes"], arrays, strict=True
    ):
        same(got, wanted, "f4")
    same(field(files, "boxes", axis=1), np.ones((3, 4)), "f4")
    stored = {"x": {"path": "boxes", "unpack": False}}
    same(served(files[1], sample="item", fields=stored)["x"], [[0, 4]], "u8")


def test_matlabs_types_are_matlabs(paths):
    numbers, flags = np.array([[1 + 2j], [3 - 4j]]), np.array([[True], [False]])
    files = [
        write.mat(p, z=numbers, flags=flags, name=n)
        for p, n in zip(paths, ("12", "größer", ""), strict=True)
    ]
    same(field(files[0], "z"), numbers)
    same(field(files[0], "z", dtype="complex64"), numbers, "c8")
    same(field(files[0], "z", column="imag"), numbers.imag)
    same(field(files[0], "flags"), flags)
    assert served(files, sample="item", fields=["name"])["name"] == ["12", "größer", ""]
    for name in ("z", "name"):
        with pytest.raises(ConfigError, match=r"1\.h5 is .* cannot be cast to float32"):
            field(files, name, dtype="float32")


def test_each_column_of_matlabs_sparse_matrix_is_a_sample(paths):
    matrices = np.array([[0, 1.5, 0], [2, 0, 3]]), np.zeros((1, 3))
    for path, matrix in zip(paths, matrices, strict=False):
        with h5py.File(path, "w") as file:
            group = write.csr(file.create_group("m"), matrix, ("data", "ir", "jc"))
            group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(3))
            if not matrix.any():
                del group["data"], group["ir"]
    same(field(paths[:2], "m"), np.concatenate(matrices))


def test_counts_come_in_their_unit_whatever_the_gain(paths):
    files = [
        write.nwb(paths[0], [2, 3], conversion=1.0, offset=-1.0),
        write.nwb(paths[1], [4, 8], conversion=0.25),
        write.nwb(paths[2], [8, 2], gains=[0.25, 2], conversion=0.5),
    ]
    same(field(files, "acquisition/lfp/data"), [[1.0, 2]] * 12)
    same(field(files, "acquisition/lfp/data", select="1", dtype="float32"), [2] * 12, "f4")
    same(
        field(write.nwb(paths[0], [2, 3], conversion=1.0), "acquisition/lfp/data")[0], [2, 3], "i2"
    )
    with pytest.raises(ConfigError, match=r"1\.h5 has 2 channels but 3 numbers in channel_conv"):
        field(write.nwb(paths[0], [2, 3], gains=[1, 2, 3]), "acquisition/lfp/data")


@pytest.mark.slow
def test_a_state_saved_on_stored_numbers_goes_on_in_the_same_order(paths):
    files = [year(paths[0], 2001, 0.25), year(paths[1], 2002, 0.5, (20.0, 10.0))]
    stored = {"t": {"path": "t", "unpack": False}}
    with (
        h5feed.open(files, fields=stored, workers=1) as old,
        h5feed.open(files, fields=["t"], workers=1) as new,
    ):
        loaders = [h5feed.Loader(dataset, 2, shuffle=True, meta=True) for dataset in (old, new)]
        batches = iter(loaders[0])
        next(batches)
        loaders[1].load_state_dict(loaders[0].state_dict())
        for before, after in zip(batches, loaders[1], strict=True):
            same(after["_index"], before["_index"])
            same(after["t"], KELVIN[after["_index"] % 3])
        assert new.view(fields={"t": {"dtype": "float32"}})[3]["t"].tolist() == KELVIN[0].tolist()
