"""Following what an error or a warning advises works."""

import json
import re

import h5py
import numpy as np
import pytest

import h5feed
from tests.data.files import counting, epoch, gzip, write
from tests.data.inprocess import planned

ITEMS = {"items": "/*", "sample": "item"}
SETTING = re.compile(r'(\w+) = ("[^"]*"|\[[^]]*\]|true)')


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("advice") / "f.h5"
    with h5py.File(path, "w") as file:
        for name, first in {"a": True, "b": False}.items():
            item = file.create_group(name)
            item["rgb"] = counting(5, 84, 84, 3, dtype="u1")
            item["volume"] = counting(5, 6)
            item["scalar"] = 1
            item["mixed"] = counting(5, dtype="i4" if first else "u1")
            item["complex"] = counting(5, dtype="f4" if first else "c8")
            item["opaque"] = np.array([np.void(b"abc")] * 5)
            item["sometimes"] = np.array([np.void(b"abc")] * 5) if first else counting(5)
            item.attrs["label"] = "cat" if first else 3
            item.attrs["opaque"] = np.void(b"abc")
            item.attrs["sizes"] = np.void(b"abc" if first else b"abcde")
            item.attrs["sometimes"] = np.void(b"abc") if first else "abc"
    return path


ADVISED = {
    "channels last": ({"window": 4, "crop": [76, 76]}, {"path": "rgb"}),
    "single value": ({"fields": {"rows": "mixed", "x": {}}}, {"path": "scalar"}),
    "types differ": ({}, {"path": "mixed"}),
    "one is complex": ({}, {"path": "complex"}),
    "attribute changes type": (ITEMS, {"attr": "label"}),
    "attribute is no number": (ITEMS, {"attr": "label", "dtype": "int64"}),
    "attribute is sometimes opaque": (ITEMS, {"attr": "sometimes", "dtype": "int64"}),
    "no rows": ({}, {"path": "volume", "static": True}),
    "crop of nothing": ({"crop": [2, 2]}, {"path": "volume"}),
}


@pytest.mark.parametrize("case", ADVISED)
def test_the_setting_that_an_error_names_mends_it(opened, path, case):
    keys, field = map(dict, ADVISED[case])
    others = {"rows": "volume"} if keys.pop("fields", None) else {}
    keys["items"] = "/*"
    with pytest.raises(h5feed.ConfigError) as caught:
        opened(path, fields={**others, "x": field}, **keys)
    name, value = SETTING.search(str(caught.value).partition("; ")[2]).groups()
    (keys if name == "sample" else field)[name] = json.loads(value)
    batch = epoch(opened(path, fields={**others, "x": field}, **keys), 2)
    assert case != "channels last" or batch["x"].shape == (4, 4, 76, 76, 3)


def one(**field):
    return {"fields": {"x": field}}


PAIR = {"x": "rgb", "y": {"path": "volume"}}
DESCRIBED = [
    (one(path="label") | ITEMS, r'\{ attr = "label" \}', one(attr="label", dtype="str")),
    (one(path="volume") | {"window": 9}, "set window_pad", {"window_pad": [4, 0]}),
    (one(path="volume", pad_value=0.5), "a dtype", one(path="volume", pad_value=0.5, dtype="f4")),
    (one(path="volume", select="0, 1"), "leave out the axis", one(path="volume", select="1")),
    ({}, "set fields", one(path="volume")),
    ({"items": "/"}, "set fields or items", {"items": "/*/volume"}),
    (
        {"fields": PAIR, "crop": [2]},
        r"crop_axes, to \[\]",
        {"fields": PAIR | {"y": {"path": "volume", "crop_axes": []}}},
    ),
]


@pytest.mark.parametrize(("keys", "advice", "change"), DESCRIBED)
def test_the_change_that_an_error_describes_mends_it(opened, path, keys, advice, change):
    with pytest.raises(h5feed.ConfigError, match=advice):
        opened(path, **{"items": "/*"} | keys)
    assert epoch(opened(path, **{"items": "/*"} | keys | change), 2)


@pytest.mark.slow
def test_the_memory_that_a_batch_is_said_to_need_is_enough(tmp_path):
    path = write(tmp_path / "f.h5", x=np.ones((20, 1 << 20), "u1"))
    refusal = pytest.raises(h5feed.ConfigError, match="a batch of 20 takes")
    with h5feed.open(path, workers=1, memory="16MiB") as dataset, refusal as caught:
        epoch(dataset, 20)
    memory = re.search(r'set memory = "(\w+)"', str(caught.value))[1]
    with h5feed.open(path, workers=1, memory=memory) as dataset:
        assert epoch(dataset, 20)["x"].all()


@pytest.mark.parametrize("cast", [{}, {"dtype": "float32"}])
def test_opaque_values_that_differ_are_not_sent_to_dtype_and_back(path, cast):
    with pytest.raises(h5feed.ConfigError, match="serve them as separate datasets"):
        planned(path, fields={"x": {"path": "sometimes"} | cast}, **ITEMS)


def test_opaque_attributes_of_several_sizes_are_served_as_their_bytes(path, opened):
    batch = opened(path, fields={"x": {"attr": "sizes"}}, **ITEMS)[:]
    assert [one.tobytes() for one in batch["x"]] == [b"abc", b"abcde"]


@pytest.mark.parametrize("field", [{"path": "opaque"}, {"attr": "opaque"}])
@pytest.mark.parametrize("transform", [None, lambda sample, rng: {"x": sample["x"]}])
def test_opaque_values_are_served_once_dtype_is_removed(opened, path, field, transform):
    with pytest.raises(h5feed.ConfigError, match="remove dtype"):
        opened(path, fields={"x": field | {"dtype": "uint8"}}, **ITEMS)
    values = epoch(opened(path, fields={"x": field}, transform=transform, **ITEMS), 2)["x"]
    assert {value.tobytes() for value in values.flat} == {b"abc"}


def test_a_select_that_leaves_nothing_is_warned_of(opened, path):
    with pytest.warns(UserWarning, match='select "6:" leaves nothing of "/a/volume"'):
        opened(path, items="/*", fields={"x": {"path": "volume", "select": "6:"}})


@pytest.mark.slow
def test_the_memory_that_a_huge_chunks_warning_names_ends_the_warning(tmp_path):
    path = write(tmp_path / "f.h5", x=gzip(np.zeros((20, 1 << 20), "u1"), 20, 1 << 20))
    with pytest.warns(UserWarning, match="decodes to 20") as caught:
        h5feed.open(path, workers=1, memory="64MiB").close()
    memory = re.search(r'set memory = "(\w+)"', str(caught[0].message))[1]
    with h5feed.open(path, workers=1, memory=memory) as dataset:
        assert not dataset._parts[0].served.connector.opened.warnings


@pytest.mark.parametrize("member", ["family0.h5", "family1.h5", "split-m.h5", "split-r.h5"])
def test_a_part_of_a_family_or_split_file_is_not_called_damaged(tmp_path, member):
    drivers = {"family%d.h5": {"driver": "family", "memb_size": 1 << 14}}
    for name, options in (drivers | {"split": {"driver": "split"}}).items():
        with h5py.File(tmp_path / name, "w", **options) as file:
            file["x"] = counting(20000)
    with pytest.raises(h5feed.ConfigError, match=f'driver="{member[:6].strip("-")}"'):
        planned(tmp_path / member)
