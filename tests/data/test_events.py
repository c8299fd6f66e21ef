"""Segments that have starts of their own, `not` in `where`, and crops that are scaled or padded."""

import h5py
import numpy as np
import pytest

import h5feed
from tests.data.files import counting, epoch, gzip, write
from tests.data.inprocess import InProcess
from tests.data.pictures import encoded, pillows

STARTS, ENDS = np.array([50, 0, 45, 90, 52]), np.array([60, 10, 58, 100, 52])
PAIRS = {"starts": "starts", "ends": "ends"}


@pytest.fixture
def recording(tmp_path):
    arrays = {"starts": STARTS, "ends": ENDS, "lengths": ENDS - STARTS, "kind": np.arange(5)}
    return write(tmp_path / "r.h5", x=gzip(counting(100, 2), 7, 2), **arrays)


@pytest.mark.parametrize("other", ["ends", "lengths"])
def test_events_may_overlap_leave_gaps_and_come_in_any_order(recording, other):
    fields = {"x": "x", "kind": {"path": "kind", "per_item": True}}
    keys = {"segments": {"starts": "starts", other: other}, "fields": fields}
    wanted = [counting(100, 2)[start:end] for start, end in zip(STARTS, ENDS, strict=True)]
    with InProcess(recording, sample="item", **keys) as events:
        batch = events.batch(range(5))
        assert batch["kind"].tolist() == [0, 1, 2, 3, 4]
        assert all(map(np.array_equal, batch["x"], wanted))
    with InProcess(recording, window=8, **keys) as windows:
        rows = [event[at : at + 8] for event in wanted for at in range(len(event) - 7)]
        assert np.array_equal(windows.batch(range(len(windows)))["x"], rows)


def test_events_and_their_labels_come_from_one_csv_file(tmp_path, opened):
    files = [
        write(tmp_path / f"{name}.h5", x=counting(50) + 100 * n) for n, name in enumerate("abc")
    ]
    lines = [
        "file,start,stop,label",
        "c,5,9,spindle",
        "a,30,34,arousal",
        "z,1,2,x",
        "c,0,7,arousal",
    ]
    (csv := tmp_path / "events.csv").write_text("\n".join(lines))
    bounds = {"csv": csv, "key": "file", "on": "file"}
    segments = {"starts": bounds | {"column": "start"}, "ends": bounds | {"column": "stop"}}
    fields = {"x": "x", "label": {"csv": csv, "column": "label"}}
    events = opened(files, segments=segments, fields=fields, sample="item")
    batch = events[:]
    assert [(x[0], len(x)) for x in batch["x"]] == [(30, 4), (205, 4), (200, 7)]
    assert batch["label"] == ["arousal", "spindle", "arousal"]
    rows = events.view(sample="row", where={"label": "spindle"})
    assert rows[:]["x"].tolist() == [205, 206, 207, 208]
    csv.write_text("\n".join(lines[:3]))
    with pytest.raises(h5feed.DataError, match=r"events\.csv"):
        events.view(sample="row")


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("a,b\n0,1.5", {}, r'"b" on line 2 of .* is "1.5", which is no count of rows'),
        ("a,b\nsamples,samples\n0,1", {}, r'on line 2 of .* is "samples"'),
        ("a,b\n3,2", {}, "is 2, which ends a segment before its start"),
        ("a,b\n3,101", {}, "is 101, which takes a segment past the last row"),
        ("a,b\n-1,2", {}, "is -1, which is negative"),
        ("a,b,f\n0,2,r.h5", {"key": "f", "on": "file"}, 'no line of .* is for "r"'),
    ],
)
def test_bad_bounds_are_named(recording, text, keys, message):
    (csv := recording.with_suffix(".csv")).write_text(text)
    starts, ends = ({"csv": str(csv), "column": column} | keys for column in "ab")
    with pytest.raises(h5feed.Error, match=message):
        InProcess(recording, segments={"starts": starts, "ends": ends}, fields=["x"])


@pytest.mark.parametrize("keys", [{"sample": "item"}, {"window": 4}, {}], ids=str)
@pytest.mark.parametrize("by", [None, "item"])
@pytest.mark.parametrize("longest", [6, 60])
def test_a_split_of_overlapping_events_shares_no_row(tmp_path, opened, keys, by, longest):
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 9900, 300)
    ends = starts + rng.integers(4, longest, 300)
    path = write(tmp_path / "r.h5", x=counting(10_000), starts=starts, ends=ends)
    events = opened(path, segments=PAIRS, fields=["x"], **keys)
    parts = events.split([0.7, 0.3], by=by)
    first, second = (set(np.hstack(list(part[:]["x"])).tolist()) for part in parts)
    assert not first & second
    assert sum(map(len, parts)) > (0.4 if by else 0.8) * len(events)


@pytest.mark.filterwarnings("ignore:.*poor shuffle")
def test_a_shuffle_of_compressed_events_has_each_once(tmp_path, opened):
    starts = np.random.default_rng(0).integers(0, 49_000, 400)
    path = write(
        tmp_path / "r.h5", x=gzip(counting(50_000), 2000), starts=starts, ends=starts + 100
    )
    keys = {"sample": "item", "shuffle_plan": "auto", "shuffle_buffer": "64K"}
    batch = epoch(opened(path, segments=PAIRS, fields=["x"], **keys), 16, shuffle=True)
    assert sorted(batch["_index"]) == list(range(400))
    assert np.array_equal(batch["x"], starts[batch["_index"], None] + np.arange(100))


@pytest.fixture
def labelled(tmp_path):
    names = np.array(["train", "test", "", "val", "train"], h5py.string_dtype())
    return write(tmp_path / "l.h5", n=np.arange(5), split=names, snr=[1, np.nan, 3, 4, 5])


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"split": {"not": "test"}}, [0, 2, 3, 4]),
        ({"split": {"not": ["test", "val", ""]}}, [0, 4]),
        ({"n": {"not": [1, 2], "max": 3}}, [0, 3]),
        ({"snr": {"not": 3}}, [0, 1, 3, 4]),
        ({"snr": {"not": np.nan}}, [0, 2, 3, 4]),
        ({"n": {"not": 9}}, [0, 1, 2, 3, 4]),
    ],
)
@pytest.mark.parametrize("categorical", [False, True])
def test_not_leaves_values_out(labelled, where, kept, categorical):
    fields = {"n": "n", "snr": "snr", "split": {"path": "split", "categorical": categorical}}
    with InProcess(labelled, fields=fields, where=where) as dataset:
        assert dataset.batch(range(len(dataset)))["n"].tolist() == kept


@pytest.mark.parametrize("label", ["Test", "tset", "test "])
def test_a_misspelled_label_does_not_keep_the_test_set(labelled, label):
    with pytest.raises(h5feed.ConfigError, match=r'which no "split" is; .* "test"'):
        InProcess(labelled, where={"split": {"not": label}})


def test_not_that_keeps_nothing_is_an_error(labelled):
    with pytest.raises(h5feed.ConfigError, match='no "n" is other than 0 or 1'):
        InProcess(labelled, where={"n": {"not": list(range(5))}})


def write_pairs(path, sizes, scale=(3, 3)):
    with h5py.File(path, "w") as file:
        for number, size in enumerate(sizes):
            file[f"{number}/low"] = low = counting(2, *size) + 1000 * number
            file[f"{number}/high"] = low.repeat(scale[0], 1).repeat(scale[1], 2)
    return path


def unchanged(sample, *_):
    return sample


@pytest.mark.parametrize(
    "keys",
    [
        {"crops_per_sample": 5},
        {"crop_stride": [3, 4]},
        {"crop_focus": {"field": "high"}},
        {"prepare": unchanged},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_finer_field_is_cut_at_the_same_place(tmp_path, opened, keys):
    path = write_pairs(tmp_path / "sr.h5", [(9, 12), (20, 7)], (2, 3))
    fields = {"low": "low", "high": {"path": "high", "crop_scale": [2, 3]}}
    pairs = opened(path, items="/*", sample="item", fields=fields, crop=[4, 5], **keys)
    assert pairs.fields["high"].shape == (2, 8, 15)
    batch = epoch(pairs, 3, shuffle=True)
    assert np.array_equal(batch["high"], batch["low"].repeat(2, 2).repeat(3, 3))
    widths = np.array([12, 7])[batch["_item"]]
    corners = 1000 * batch["_item"] + batch["_origin"][:, 0] * widths + batch["_origin"][:, 1]
    assert np.array_equal(batch["low"][:, 0, 0, 0], corners) and batch["_origin"].any()
    if "prepare" not in keys:
        assert pairs.view(crop=None).fields["high"].shape == (2, None, None)


def test_a_wrong_scale_is_named(tmp_path):
    keys = {"items": "/*", "sample": "item", "crop": [4, 4]}
    path = write_pairs(tmp_path / "sr.h5", [(8, 8)])
    with pytest.raises(h5feed.ConfigError, match="set crop_scale on the finer field"):
        InProcess(path, **keys)
    fields = {"low": "low", "high": {"path": "high", "crop_scale": 2}}
    with pytest.raises(h5feed.ConfigError, match=r"\[24, 24\] at crop_scale \[2, 2\]"):
        InProcess(path, fields=fields, **keys)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "keys",
    [{}, {"crop_stride": [6, 6]}, {"transform": unchanged}, {"prepare": unchanged}],
    ids="".join,
)
def test_pad_value_fills_a_crop_that_is_too_large(tmp_path, opened, keys):
    sizes = [(3, 9), (6, 6), (8, 2)]
    path = write_pairs(tmp_path / "sr.h5", sizes)
    fields = {"low": {"path": "low", "pad_value": -1}, "high": {"path": "high", "crop_scale": 3}}
    keys = keys | {"items": "/*", "sample": "item", "fields": fields, "crop": [6, 6]}
    with pytest.raises(h5feed.Error, match=r"less than the crop .* pad_value"):
        opened(path, **keys)[:]
    fields["high"]["pad_value"] = -1
    for batch in h5feed.Loader(opened(path, **keys), 1, meta=True):
        item, (top, left) = batch["_item"][0], batch["_origin"][0]
        whole = counting(2, *sizes[item]) + 1000 * item
        real = whole[:, top : top + 6, left : left + 6]
        wanted = np.full((2, 6, 6), -1)
        wanted[:, : real.shape[1], : real.shape[2]] = real
        assert np.array_equal(batch["low"][0], wanted)
        assert np.array_equal(batch["high"][0], wanted.repeat(3, 1).repeat(3, 2))
        if not keys.keys() & {"transform", "prepare"}:
            assert tuple(batch["low_shape"][0]) == real.shape


def test_a_small_image_is_padded_to_the_crop(tmp_path, opened):
    images = [encoded(10, 30, kind="PNG"), encoded(30, 30, kind="PNG")]
    with h5py.File(path := tmp_path / "i.h5", "w") as file:
        array = file.create_dataset("x", (2,), h5py.vlen_dtype("u1"))
        array[0], array[1] = (np.frombuffer(image, "u1") for image in images)
    fields = {"x": {"path": "x", "decode": "image", "pad_value": 7}}
    [batch, _] = h5feed.Loader(opened(path, fields=fields, crop=[16, 16]), 1, meta=True)
    left = batch["_origin"][0, 1]
    assert batch["x"].shape == (1, 16, 16, 3) and batch["x_shape"].tolist() == [[10, 16, 3]]
    assert np.array_equal(batch["x"][0, :10], pillows(images[0])[:, left : left + 16])
    assert (batch["x"][0, 10:] == 7).all()
