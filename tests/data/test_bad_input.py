"""Files that do not suit their config are refused at the start, by file, item and remedy."""

import os

import h5py
import numpy as np
import pytest

import h5feed
from tests.data.files import counting, gzip, write
from tests.data.inprocess import planned

DEMOS = {"files": "demos.h5", "items": "/demo_*"}


def field(**table):
    return {**DEMOS, "fields": {"f": table}}


CASES = {
    "missing file": ({"files": "absent.h5"}, r"absent\.h5: No such file.*check the path"),
    "empty glob": ({"files": "absent-*.h5"}, r'no file matches "absent-\*\.h5"'),
    "folder": ({"files": "folder"}, r"folder is not a file.*\*\.h5"),
    "pipe": ({"files": "pipe"}, "pipe is not a file"),
    "not HDF5": ({"files": "text.h5"}, r"text\.h5: it is not an HDF5 file"),
    "empty file": ({"files": "empty.h5"}, r"empty\.h5: it is not an HDF5 file"),
    "half a file": (
        {"files": "half.h5"},
        r"half\.h5: .*truncated.*open for writing.*copy or write it again",
    ),
    "unknown path": (field(path="state"), r'"/demo_1/state" in .*demos\.h5.*mean "states"'),
    "attribute as a path": (field(path="size"), r'no "/demo_1/size" .*\{ attr = "size" \}'),
    "unknown item": ({**DEMOS, "items": "/demo1"}, r'"/demo1" in .*demos\.h5.*mean "demo_1"'),
    "no item": ({**DEMOS, "items": "/x*"}, r'no item matches "/x\*" in .*demos\.h5'),
    "no array": ({"files": "demos.h5"}, r"demos\.h5 holds no array directly; set fields or items"),
    "group": (field(path="."), r'"/demo_1" in .*demos\.h5 is a group.*"states"'),
    "named type": (field(path="kind"), r'"/demo_1/kind" in .*demos\.h5 is a named type'),
    "path inside an array": (
        {"files": "three.h5", "items": "x", "fields": ["x"]},
        r'no "/x/x" .*"/x" is an array.*"\." is the item itself',
    ),
    "lacking field": (field(path="extra"), r'no "/demo_2/extra" in .*demos\.h5'),
    "unequal fields": (
        {**DEMOS, "fields": ["states", "short"]},
        r'"/demo_2/short" in .*demos\.h5 has 7 rows but "/demo_2/states" .* has 8',
    ),
    "unequal candidates": (DEMOS, r'differ in length.*"extra" \(2,\).*"states" \(5, 4\)'),
    "no rows": ({"files": "none.h5"}, r"no samples: .*none\.h5 has no rows"),
    "single value": (field(path="scalar"), r'"/demo_1/scalar" .*no rows.*static = true'),
    "only static": (field(path="states", static=True), 'no field has rows.*sample = "item"'),
    "no data": (field(path="null"), r'"/demo_1/null" .*holds no data'),
    "ranks differ": (field(path="rank"), r'"/demo_2/rank" .*has 2 axes but "/demo_1/rank"'),
    "types differ": (field(path="mixed"), r'"/demo_2/mixed" .*is uint8 but .*is int32.*dtype'),
    "long window": (
        {**field(path="states"), "window": 9},
        r'window has 9 rows.*"/demo_2" in .*demos\.h5, has 8.*window_pad',
    ),
    "large crop": (
        {**field(path="states"), "sample": "item", "crop": [6, 2]},
        r'"/demo_1/states" in .*demos\.h5 measures \[5, 4\], less than the crop \[6, 2\]'
        r"; give the field a pad_value, take a smaller crop",
    ),
    "unequal extents": (
        {**DEMOS, "fields": ["states", "short"], "sample": "item", "crop": [2]},
        r'"/demo_1/short" .*measures \[5\].*"/demo_1/states" .*measures \[4\]; set crop_scale',
    ),
    "crop of nothing": ({**field(path="states"), "crop": [2, 2]}, r"crop \[2, 2\] cuts no field"),
    "crop axes": (
        {**field(path="states", crop_axes=[1]), "crop": [2]},
        r'crop_axes \[1\] must name.*"/demo_1/states"',
    ),
    "unpaired files": (
        field(path="x", files=["three.h5", "none.h5"]),
        r'number 2 but the dataset\'s number 1, so ".*none\.h5" has no partner',
    ),
    "unequal pair": (
        {"files": "three.h5", "fields": {"x": "x", "y": {"path": "x", "files": "none.h5"}}},
        r"none\.h5 has 0 rows but .*three\.h5 has 3",
    ),
    "select past the end": (
        {**field(path="states", select="[0, -6]"), "sample": "item"},
        r'reaches past an axis of length 5 in "/demo_1/states" in .*demos\.h5',
    ),
    "select of too many axes": (
        field(path="states", select=":, 0"),
        r'indexes 2 axes, but a sample of "/demo_1/states" .*has 1',
    ),
    "axis": (field(path="states", axis=2), r'"/demo_1/states" .*has 2 axes, so axis cannot be 2'),
    "unknown column": (field(path="table", column="energi"), r'/table" .*mean "energy"'),
    "no compound": (field(path="states", column="a"), r'/states" .*it has no named columns'),
    "impossible cast": (field(path="table", dtype="f4"), r'/table" .*cannot be cast to f4'),
    "impossible padding": (field(path="states", pad_value=0.5), "0.5 is not a value of int32"),
    "lacking attribute": (
        {**field(attr="only"), "sample": "item"},
        r'attribute "only" of "/demo_2" in .*demos\.h5 does not exist',
    ),
    "attribute changes type": (
        {**field(attr="size"), "sample": "item"},
        r'"size" of "/demo_2" in .*demos\.h5 is text but .*"/demo_1" .*is float64.*dtype',
    ),
    "attribute is no number": (
        {**field(attr="size", dtype="float32"), "sample": "item"},
        r'"size" of "/demo_2" .*is "None", which is no float32.*"str"',
    ),
    "attribute is no truth value": (
        {**field(attr="size", dtype="bool"), "sample": "item"},
        r'"size" of "/demo_2" .*is "None", which is no bool.*"str"',
    ),
    "taken name": (
        {**DEMOS, "fields": {"window_mask": "states"}, "window": 2, "window_pad": [1, 0]},
        '"window_mask" has a name that h5feed itself gives',
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    with h5py.File(folder / "demos.h5", "w") as file:
        first, second = file.create_group("demo_1"), file.create_group("demo_2")
        first.update(states=counting(5, 4), short=counting(5), rank=counting(5), extra=counting(2))
        second.update(states=counting(8, 4), short=counting(7), rank=counting(8, 1))
        first["mixed"], second["mixed"] = counting(5), counting(8, dtype="u1")
        for group in (first, second):
            group.update(scalar=1, null=h5py.Empty("f4"), table=np.zeros(5, [("energy", "f4")]))
        first["kind"] = np.dtype("f4")
        first.attrs.update(size=2.5, only=1)
        second.attrs.update(size="None")
    write(folder / "none.h5", x=counting(0))
    stored = write(folder / "three.h5", x=gzip(counting(3), 1)).read_bytes()
    (folder / "half.h5").write_bytes(stored[: len(stored) // 2])
    (folder / "text.h5").write_text("x,y\n" * 1000)
    (folder / "empty.h5").touch()
    (folder / "folder").mkdir()
    os.mkfifo(folder / "pipe")
    return folder


@pytest.mark.parametrize("case", CASES)
def test_the_error_names_the_cause(opened, folder, monkeypatch, case):
    keys, message = CASES[case]
    monkeypatch.chdir(folder)
    with pytest.raises(h5feed.ConfigError, match=message):
        opened(**keys)


def test_an_attribute_whose_type_changes_can_be_served_as_text(opened, folder):
    keys = field(attr="size", dtype="str") | {"files": folder / "demos.h5", "sample": "item"}
    assert opened(**keys)[:]["f"] == ["2.5", "None"]


def test_an_attribute_that_says_false_is_false(opened, tmp_path):
    stored = ["False", "0", np.bytes_("false"), False, "TRUE", np.bytes_("1")]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, value in enumerate(stored):
            file.create_group(str(number)).attrs["ok"] = value
    fields = {"ok": {"attr": "ok", "dtype": "bool"}}
    dataset = opened(tmp_path / "a.h5", items="*", sample="item", fields=fields)
    assert dataset[:]["ok"].tolist() == [False] * 4 + [True] * 2


def test_samples_that_are_taken_for_fields_get_a_warning_whose_remedy_works(opened, tmp_path):
    path = write(tmp_path / "a.h5", **{f"{n}.jpg": counting(4, 4, 3) for n in range(20)})
    with pytest.warns(UserWarning, match=r'20 arrays .*items = "/\*\.jpg" and sample = "item"'):
        assert len(opened(path)) == 4
    assert len(opened(path, items="/*.jpg", sample="item")) == 20
    assert not planned(path, fields=[f"{n}.jpg" for n in range(20)]).catalog.warnings
