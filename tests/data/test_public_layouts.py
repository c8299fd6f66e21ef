"""The layouts of public datasets, each from a config alone."""

import itertools

import h5py
import numpy as np
import pytest

import h5feed
from h5feed import ConfigError, DataError
from h5feed_protocol.messages import Definition
from h5feed_server.catalog.build import build_catalog
from h5feed_server.catalog.identity import identify
from h5feed_server.config.load import defined
from h5feed_server.index.indexer import Indexer, IndexStorage
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.tools.bench.plain import beyond_h5py
from tests.data.files import counting, epoch, gzip, write
from tests.data.inprocess import InProcess, planned


def served(files, **keys):
    with InProcess(files, **keys) as dataset:
        return dataset.batch(range(len(dataset)))


def windows(values, length):
    return [list(values[at : at + length]) for at in range(len(values) - length + 1)]


@pytest.fixture
def episodes(tmp_path):
    arrays = {"data/action": counting(30), "meta/ends": [10, 13, 30], "meta/task": [7, 8, 9]}
    return write(tmp_path / "episodes.h5", **arrays, image=counting(30, 4), text=[b"a"] * 3)


def test_windows_stay_within_their_episode(opened, episodes):
    fields = {"action": "data/action", "task": {"path": "meta/task", "per_item": True}}
    with pytest.warns(UserWarning, match="1 of 3 items are shorter"):
        dataset = opened(episodes, segments={"ends": "meta/ends"}, window=4, fields=fields)
    got = epoch(dataset, 8)
    assert got["action"].tolist() == windows(range(10), 4) + windows(range(13, 30), 4)
    assert got["task"].tolist() == [7] * 7 + [9] * 14
    assert [len(item.samples) for item in dataset.items] == [7, 0, 14]


def test_any_flag_ends_an_episode_and_so_does_the_file(tmp_path):
    flags = {"terminals": counting(9) == 2, "timeouts": (counting(9, 1) == 5).astype("f4")}
    path = write(tmp_path / "a.h5", x=counting(9), **flags)
    got = served(path, segments={"last": list(flags)}, window=2, fields=["x"])
    assert got["x"].tolist() == [[0, 1], [1, 2], [3, 4], [4, 5], [6, 7], [7, 8]]


def test_rows_pair_each_observation_with_the_next(tmp_path):
    arrays = {f"episode_{n}/observations": counting(n + 2) + 10 * n for n in (1, 2)}
    arrays |= {f"episode_{n}/actions": counting(n + 1) for n in (1, 2)}
    fields = {"obs": {"path": "observations", "rows": ":-1"}, "action": "actions"}
    fields["next"] = {"path": "observations", "rows": "1:"}
    got = served(write(tmp_path / "a.h5", **arrays), items="/episode_*", fields=fields)
    assert got["obs"].tolist() == [10, 11, 20, 21, 22]
    assert got["next"].tolist() == [11, 12, 21, 22, 23]


def test_rows_count_within_each_segment(episodes):
    fields = {"x": {"path": "data/action", "rows": "-2:"}}
    got = served(episodes, segments={"ends": "meta/ends"}, fields=fields)
    assert got["x"].tolist() == [8, 9, 11, 12, 28, 29]


def test_a_transform_gets_ragged_rows_and_lists_of_them(opened, episodes):
    fields = {"x": {"path": "image", "ragged": {"ends": "meta/ends"}}}
    wanted = np.split(counting(30, 4), [10, 13])
    alone = opened(episodes, fields=fields, transform=lambda sample, _: {"x": -sample["x"]})
    assert [(-one).tolist() for one in alone[:]["x"]] == [one.tolist() for one in wanted]
    pairs = opened(episodes, fields=fields, window=2, transform=lambda sample, _: sample)
    assert [one.tolist() for one in pairs[1]["x"]] == [one.tolist() for one in wanted[1:]]


def test_ragged_rows_are_cropped_on_their_other_axes(episodes):
    fields = {"x": {"path": "image", "ragged": {"ends": "meta/ends"}}}
    got = served(episodes, fields=fields, crop=[2], crop_stride=[2])
    rows = np.split(counting(30, 4), [10, 13])
    wanted = [one[:, at : at + 2].tolist() for one in rows for at in (0, 2)]
    assert [one.tolist() for one in got["x"]] == wanted


def test_each_image_gets_its_own_boxes_from_one_array(tmp_path):
    arrays = {f"images/{n}": [n] for n in range(3)}
    path = write(tmp_path / "a.h5", **arrays, boxes=counting(5), counts=[2, 0, 3])
    fields = {"boxes": {"path": "/boxes", "ragged": {"lengths": "/counts"}, "per_item": True}}
    got = served(path, items="/images/*", sample="item", fields=fields)
    assert [one.tolist() for one in got["boxes"]] == [[0, 1], [], [2, 3, 4]]


def test_each_index_of_an_axis_is_an_item(tmp_path):
    density = counting(8, 3, 2)
    path = write(tmp_path / "a.h5", density=density)
    got = served(path, item_axis=1, window=3, fields=["density"], meta=True)
    assert got["_item"].tolist() == [0] * 6 + [1] * 6 + [2] * 6
    assert np.array_equal(got["density"][7], density[1:4, 1])


def test_windows_run_across_files_beside_one_map(opened, tmp_path):
    years = [write(tmp_path / f"year-{n}.h5", t=counting(6) + 6 * n) for n in range(2)]
    heights = str(write(tmp_path / "map.h5", height=gzip([5, 6], 1)))
    fields = {"t": "t", "map": {"files": heights, "static": "height"}}
    got = epoch(opened(years, window=3, window_across=True, fields=fields), 4)
    assert got["t"].tolist() == windows(range(12), 3)
    assert got["map"].tolist() == [[5, 6]] * 10


def test_a_window_notices_a_change_in_the_file_that_it_runs_into(tmp_path):
    years = [write(tmp_path / f"year-{n}.h5", t=counting(6)) for n in range(2)]
    with InProcess(years, window=3, window_across=True) as dataset:
        write(years[1], t=counting(600))
        with pytest.raises(DataError, match=r"year-1\.h5"):
            dataset.batch([5])


def test_masks_are_found_by_the_name_of_their_image(tmp_path):
    arrays = {
        f"{kind}/{n}": [n * sign] for n in (2, 10) for kind, sign in (("images", 1), ("masks", -1))
    }
    path = write(tmp_path / "a.h5", **arrays, labels=[7, 8], **{"{item}": [3]})
    fields = {"image": ".", "mask": "/masks/{item}", "as_written": "/{item}"}
    keys = {"items": "/images/*", "sample": "item", "fields": fields}
    fields["label"] = {"path": "/labels", "per_item": True, "order": "natural"}
    got = {name: values.ravel().tolist() for name, values in served(path, **keys).items()}
    assert got == {"image": [2, 10], "mask": [-2, -10], "as_written": [3, 3], "label": [7, 8]}
    with h5py.File(path, "a") as file:
        del file["masks/10"]
    with pytest.raises(ConfigError, match=r'there is no "/masks/10" in .*a\.h5'):
        planned(path, **keys)


def test_names_become_codes_before_any_item_is_dropped(tmp_path):
    arrays = {"dog/a": [1], "cat/b": [2], "cat/c": [3]}
    path = write(tmp_path / "pets.h5", **arrays, train=[b"a"])
    fields = {"label": {"name": "parent", "categorical": True}, "file": {"name": "file"}}
    keys = {"items": "/*/*", "sample": "item", "fields": fields}
    assert served(path, **keys)["label"].tolist() == [0, 0, 1]
    got = served(path, **keys, items_from="/train")
    assert (got["label"].tolist(), got["file"]) == ([1], ["pets"])


@pytest.fixture
def lesions(tmp_path):
    path = write(tmp_path / "lesions.h5", **{f"0{n}": np.void(b"\xff\0" * n) for n in (1, 2, 3)})
    (tmp_path / "y.csv").write_text("id,target,split\n03,1.5,val\n01,0,train\n02,2,train\n")
    table = {"csv": str(tmp_path / "y.csv"), "key": "id"}
    fields = {"y": table | {"column": "target"}, "split": table | {"column": "split"}}
    return {"files": path, "items": "/*", "sample": "item", "fields": fields}


def test_a_csv_in_another_order_labels_opaque_images(lesions):
    lesions["fields"]["image"] = "."
    got = served(**lesions, where={"split": "train"})
    assert got["y"].tolist() == [0, 2] and got["split"] == ["train"] * 2
    assert [one.tobytes() for one in got["image"]] == [b"\xff\0", b"\xff\0\xff\0"]


def test_opaque_values_of_several_sizes_are_bytes_however_they_are_stored(tmp_path):
    one, other = counting(2, 3, dtype="u1"), counting(2, 5, dtype="u1")
    path = write(tmp_path / "a.h5", a=one.view("V3")[:, 0], b=gzip(other.view("V5")[:, 0], 1))
    assert [
        row.tolist() for row in served(path, items="/*")["data"]
    ] == one.tolist() + other.tolist()


def test_a_csv_may_go_by_file_or_by_line(tmp_path):
    files = [write(tmp_path / f"{name}.h5", x=[0, 0]) for name in "ab"]
    (tmp_path / "files.csv").write_text("name,age,size\nb,40,4\na,30,3\n")
    (tmp_path / "rows.csv").write_text("code\n01\n02\n03\n04\n")
    by_file = {"csv": str(tmp_path / "files.csv"), "key": "name", "on": "file"}
    by_line = {"csv": str(tmp_path / "rows.csv"), "column": "code", "dtype": "str"}
    fields = {"x": "x", "both": by_file | {"column": ["age", "size"]}, "code": by_line}
    got = served(files, fields=fields)
    assert got["both"].tolist() == [[30, 3], [30, 3], [40, 4], [40, 4]]
    assert got["code"] == ["01", "02", "03", "04"]
    with pytest.raises(ConfigError, match=r"rows\.csv has 4 lines of values but .* 2 rows"):
        planned(files[0], fields=fields)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("1,0,a\n02,0,a\n03,0,a", r'key "01" of "/01" in .* is not in .*y\.csv.*compared as text'),
        ("01,0,a\n02,0,a\n01,0,a", r'y\.csv has the key "01" on line 2 and again on line 4'),
    ],
)
def test_a_missing_or_repeated_key_is_named(tmp_path, lesions, lines, message):
    (tmp_path / "y.csv").write_text(f"id,target,split\n{lines}\n")
    with pytest.raises(ConfigError, match=message):
        planned(**lesions)


def test_a_changed_csv_is_loaded_anew_and_changes_the_fingerprint(opened, tmp_path, lesions):
    before, fingerprint = opened(**lesions), identify(planned(**lesions).catalog).fingerprint
    (tmp_path / "y.csv").write_text("id,target,split\n01,1.5,val\n03,0,train\n02,2,train\n")
    assert (before[0]["y"], opened(**lesions)[0]["y"]) == (0, 1.5)
    assert identify(planned(**lesions).catalog).fingerprint != fingerprint


def test_columns_are_stacked_on_a_last_axis(tmp_path):
    tracks = np.zeros((5, 4), [("z0", "<f8"), ("hits", "u1"), ("d0", ">f4"), ("name", "S3")])
    tracks["d0"], tracks["z0"], tracks["hits"] = counting(3, 5, 4)
    path = write(tmp_path / "a.h5", tracks=tracks)
    got = served(path, fields={"x": {"path": "tracks", "column": ["d0", "z0", "hits"]}})["x"]
    assert got.dtype == np.float64 and np.array_equal(got, np.moveaxis(counting(3, 5, 4), 0, -1))
    with pytest.raises(ConfigError, match=r'column "name" of .* holds no numbers'):
        planned(path, fields={"x": {"path": "tracks", "column": ["d0", "name"]}})


def test_netcdf_values_are_unpacked_and_found_behind_a_dimension(tmp_path):
    arrays = {"u": np.array([-56, -1, 3], "i1"), "lev": [0] * 3, "_nc4_non_coord_lev": [1] * 3}
    with h5py.File(path := write(tmp_path / "packed.nc", **arrays), "a") as file:
        file["u"].attrs.update(_Unsigned=np.bytes_("true"), _FillValue=np.int8([-1]))
        file["u"].attrs["add_offset"] = [0.5]
        file["lev"].attrs["NAME"] = np.bytes_(
            "This is a netCDF dimension but not a netCDF variable."
        )
    fields = {"u": {"path": "u", "unpack": True}, "lev": "lev"}
    got = served(path, fields=fields)
    assert np.array_equal(got["u"], [200.5, np.nan, 3.5], equal_nan=True)
    assert got["u"].dtype == np.float64 and got["lev"].tolist() == [1] * 3
    assert served(path, fields=fields, where={"u": {"min": 100}})["u"].tolist() == [200.5]


def test_where_reads_attributes_and_selected_columns(tmp_path):
    table = np.array([(0.1, (1, 2)), (0.2, (3, 4)), (0.1, (5, 6))], [("snr", "f4"), ("v", "i2", 2)])
    with h5py.File(path := write(tmp_path / "a.h5", **{"a/t": table, "b/t": table}), "a") as file:
        file["a"].attrs["split"], file["b"].attrs["split"] = "val", "train"
    fields = {"snr": {"path": "t", "column": "snr"}, "split": {"attr": "split"}}
    fields["v"] = {"path": "t", "column": "v", "select": "-1"}
    where = {"snr": 0.1, "split": "train", "v": {"min": 3, "max": 6}}
    got = served(path, items="/*", fields=fields, where=where, meta=True)
    assert [got[key].tolist() for key in ("v", "_index", "_item", "_row")] == [[6], [0], [1], [2]]


@pytest.mark.parametrize(
    ("keys", "shape", "crop"),
    [
        ({"sample": "item"}, (30, 40, 50), [4, 5, 6]),
        ({}, (1, 40, 50), [5, 6]),
        ({"item_axis": 0, "window": 30}, (1, 30, 40, 50), [4, 5, 6]),
        ({"sample": "item", "segments": {"lengths": "n"}}, (30, 40, 50), [4, 5, 6]),
    ],
)
def test_a_share_of_crops_is_centred_on_the_foreground(tmp_path, keys, shape, crop):
    label = np.zeros(shape, "u1")
    places = [(20, 9, 49)[-len(crop) :], (3, 30, 7)[-len(crop) :]]
    for place in places:
        label[(..., *place)] = 1
    path = write(tmp_path / "a.h5", label=label, n=[30])
    focus = {"field": "label", "share": 0.75}
    keys = keys | {"crop": crop, "crops_per_sample": 400, "crop_focus": focus}
    got = served(path, fields=["label"], meta=True, **keys)
    for origin in [(18, 7, 44), (1, 28, 4)]:
        assert 110 < (got["_origin"] == origin[-len(crop) :]).all(axis=1).sum() < 190
    assert 270 < got["label"].reshape(400, -1).any(axis=1).sum() < 340


@pytest.mark.parametrize(
    ("kind", "bounds", "message"),
    [
        ("ends", [4, 2, 6], "entry 1 of .* is 2, which is less than the one before"),
        ("ends", [4, 7], "entry 1 of .* is 7, which reaches past the last row"),
        ("ends", [2, 5], 'covers 5 rows with its 2 entries, but "/x" in .* has 6 rows'),
        ("ends", [2.5, 6], "entry 0 of .* is 2.5, which is no count"),
        ("lengths", [4, 3], "entry 1 of .* is 3, which makes the lengths overrun"),
        ("lengths", [4, -1, 3], "entry 1 of .* is -1, which is negative"),
        ("lengths", np.zeros(0, int), "covers 0 rows"),
        ("starts", [1, 3], "entry 0 of .* is 1, which leaves the first rows out"),
        ("last", [0, 1], "has 2 flags but"),
    ],
)
def test_wrong_bounds_are_named(tmp_path, kind, bounds, message):
    path = write(tmp_path / "a.h5", x=counting(6), bounds=bounds)
    ragged = {"fields": {"x": {"path": "x", "ragged": {kind: "bounds"}}}}
    for keys in (ragged, {"fields": ["x"], "segments": {kind: "bounds"}}):
        with pytest.raises(DataError, match=message) as caught:
            planned(path, **keys)
        assert f'"/bounds" in {path}' in str(caught.value)


RAGGED = {"path": "image", "ragged": {"ends": "meta/ends"}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"where": {"x": {"min": 30}}}, "keeps no sample.*episodes.h5.*run from 0 to 29"),
        ({"where": {"x": [1, 3]}, "window": 2}, "never all in every row of a window"),
        ({"where": {"x": "1"}}, "takes numbers"),
        ({"where": {"y": 1}}, "not among the fields"),
        ({"where": {"x": {"least": 1}}}, "where.x.least: unknown key"),
        ({"where": {"image": 1}, "fields": ["image"]}, "one value for each sample or row"),
        (
            {"where": {"y": 0}, "fields": {"y": {"path": "text", "categorical": True}}},
            "never codes",
        ),
        ({"segments": {"ends": "image"}}, "not one number a row"),
        ({"segments": {"ends": "a", "lengths": "b"}}, "give one of lengths"),
        ({"segments": {"ends": "meta/ends"}, "fields": ["image", "meta/task"]}, "per_item = true"),
        ({"fields": {"x": "image", "y": {"path": "meta/task", "per_item": True}}}, "has 3 rows"),
        ({"items_from": "text"}, 'names "a", but items matches no such'),
        ({"fields": {"x": RAGGED}, "crop": [2, 2]}, "crop would cut the axis.*segments"),
        ({"fields": {"x": RAGGED | {"select": ":2"}}}, "cuts the axis along which"),
        ({"fields": {"x": {"path": "image", "sparse": True}}}, "dense array; remove sparse"),
        ({"fields": {"x": {"path": "image", "rows": "::2"}}}, "consecutive rows"),
        ({"fields": {"x": {"name": "item", "path": "image"}}}, "remove path"),
        ({"fields": ["nothing/*"]}, 'no array matches "/nothing/\\*"'),
        ({"crop_focus": {"field": "x"}}, "set crop"),
    ],
)
def test_what_has_no_meaning_is_refused_with_the_reason(episodes, keys, message):
    with pytest.raises(ConfigError, match=message):
        planned(episodes, **{"fields": {"x": "data/action"}} | keys)


def test_bench_knows_a_layout_that_h5py_would_not_read(episodes):
    assert beyond_h5py(planned(episodes, fields={"x": RAGGED}).catalog) == "the key ragged"


def test_bounds_and_labels_are_saved_with_the_index(tmp_path, episodes):
    keys = {"files": str(episodes), "segments": {"ends": "meta/ends"}, "where": {"action": 12}}
    dataset = defined(Definition(keys | {"fields": ["data/action"]}, str(tmp_path)))
    storage = IndexStorage(CacheFolder(tmp_path / "cache", 1 << 30))
    first = build_catalog(dataset, Indexer(storage=storage))
    again = build_catalog(dataset, Indexer(lambda *_: pytest.fail("it scanned"), storage))
    assert identify(again) == identify(first) and again.samples == 1


def test_segments_that_share_costly_chunks_are_shuffled_together(opened, tmp_path):
    path = write(tmp_path / "a.h5", x=gzip(counting(8000, 64), 200, 64), n=[10] * 800)
    keys = {"segments": {"lengths": "n"}, "window": 2, "fields": ["x"], "shuffle_buffer": "1MiB"}
    plan = planned(path, **keys).plan
    assert plan.sizes().tolist() == [180] * 40 and plan.window == 20
    dataset = opened(path, **keys)
    loaders = [h5feed.Loader(dataset, 100, shuffle=True, rank=n, world_size=2) for n in (0, 1, 1)]
    taken = list(itertools.islice(loaders[1], 5))
    loaders[2].load_state_dict(loaders[1].state_dict())
    rows = np.concatenate(
        [batch["x"][:, 0, 0] // 64 for batch in (*loaders[0], *taken, *loaders[2])]
    )
    assert sorted(rows) == [row for row in range(8000) if row % 10 < 9]
