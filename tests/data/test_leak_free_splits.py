"""The parts of a split share no stored value, unless the user asks for `by="sample"`."""

import itertools

import h5py
import numpy as np
import pytest

import h5feed
from tests.data.files import counting, epoch, write

SERIES = {"fields": {"x": "series"}}
EPISODES = {"items": "/episode_*", "fields": {"x": "."}}
PICTURES = {"fields": {"x": "pictures"}}
NEXT_ROW = {"x": {"path": "series", "rows": ":-1"}, "y": {"path": "series", "rows": "1:"}}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """No value is stored twice."""
    folder = tmp_path_factory.mktemp("splits")
    for number in range(5):
        first = number * 10**6
        write(
            folder / f"{number}.h5",
            series=first + counting(400),
            pictures=first + counting(6, 8, 8),
        )
        with h5py.File(folder / f"{number}.h5", "a") as file:
            for item in range(4):
                file[f"episode_{item}"] = first + 1000 * item + counting(20 + item)
    return folder / "*.h5"


def values_in(part):
    batch = epoch(part, 512)
    return {int(value) for name in "xy" if name in batch for value in np.unique(batch[name])}


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("keys", "by"),
    [
        (SERIES | {"window": 16}, None),
        (SERIES | {"window": 16, "stride": 3, "window_pad": [15, 4]}, None),
        (SERIES | {"window": 16, "window_across": True}, None),
        (SERIES | {"window": 150, "window_across": True}, "file"),
        (SERIES | {"window": 16, "crop": [4], "crops_per_sample": 3}, None),
        (EPISODES | {"window": 8}, None),
        (EPISODES | {"window": 8, "window_across": True}, "item"),
        ({"fields": NEXT_ROW}, None),
        (PICTURES | {"crop": [5, 5], "crops_per_sample": 4}, None),
        (PICTURES | {"crop": [4, 4], "crop_stride": [2, 2]}, None),
        (PICTURES | {"crop": [5, 5], "crop_stride": [5, 5]}, None),
    ],
)
def test_parts_share_no_value_and_keep_near_their_fractions(opened, files, keys, by):
    dataset = opened(files, **keys)
    for seed, fractions in enumerate(([0.8, 0.2], [0.7, 0.2, 0.1] if by is None else [0.4, 0.6])):
        parts = dataset.split(fractions, by=by, seed=seed)
        for one, other in itertools.combinations(map(values_in, parts), 2):
            assert one.isdisjoint(other)
        shares = np.array(list(map(len, parts))) / len(dataset) / fractions
        assert shares.min() > 0.6 and shares.max() < 1.3


def test_windows_go_by_item_where_there_are_enough_and_else_in_long_runs(opened, files):
    episodes = opened(files, **EPISODES, window=8)
    train, val = episodes.split([0.8, 0.2])
    assert len(train) + len(val) == len(episodes)
    assert set(epoch(train, 99)["_item"]).isdisjoint(epoch(val, 99)["_item"])
    series = opened(files.with_name("0.h5"), **SERIES, window=8)
    rows = [epoch(series.split([0.8, 0.2], seed=seed)[1], 99)["_row"] for seed in (0, 1)]
    assert all(np.count_nonzero(np.diff(own) > 1) <= 1 for own in rows)
    assert rows[0].tolist() != rows[1].tolist()


@pytest.mark.parametrize(
    "keys",
    [SERIES | {"window": 8, "stride": 8}, PICTURES | {"crop": [4, 4], "crop_stride": [4, 4]}],
)
def test_samples_that_do_not_overlap_are_dealt_one_by_one(opened, files, keys):
    dataset = opened(files, **keys)
    held, by_sample = (dataset.split([0.8, 0.2], by=by)[1] for by in (None, "sample"))
    assert epoch(held, 99)["_index"].tolist() == epoch(by_sample, 99)["_index"].tolist()


def test_by_sample_deals_every_window(opened, files):
    windows = opened(files, **SERIES, window=16)
    train, val = windows.split([0.8, 0.2], by="sample")
    assert len(train) + len(val) == len(windows) and values_in(train) & values_in(val)


def test_a_later_view_does_not_make_parts_overlap(opened, files):
    parts = opened(files, **EPISODES, window=1, window_across=True).split([0.5, 0.5], by="item")
    one, other = (values_in(part.view(window=9)) for part in parts)
    assert one.isdisjoint(other)
    tiles = opened(files, **PICTURES, crop=[4, 4], crop_stride=[4, 4]).split([0.5, 0.5])[0]
    with pytest.raises(h5feed.ConfigError, match="with all their crops"):
        tiles.view(crop=[6, 6], crop_stride=[2, 2])


def test_a_part_that_would_only_straddle_is_an_error(opened, files):
    with pytest.raises(ValueError, match='by="sample"'):
        opened(files.with_name("0.h5"), **SERIES, window=300).split([0.9, 0.1])


def test_the_crops_of_a_single_volume_name_the_ways_to_split_them(opened, files):
    path, keys = files.with_name("0.h5"), {"sample": "item", "crop": [3, 3], "crops_per_sample": 10}
    crops = opened(path, **PICTURES, **keys)
    with pytest.raises(ValueError, match=r'crops of one array may overlap.*select.*by="sample"'):
        crops.split([0.9, 0.1])
    assert list(map(len, crops.split([0.9, 0.1], by="sample"))) == [9, 1]
    left, right = (
        values_in(opened(path, fields={"x": {"path": "pictures", "select": half}}, **keys))
        for half in ("..., :4", "..., 4:")
    )
    assert left and right and not left & right
