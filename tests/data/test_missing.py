"""`default` stands in for what an item lacks, and `missing = "skip"` leaves such items out."""

import h5py
import numpy as np
import pytest

import h5feed
from h5feed import ConfigError
from tests.data.conventions import labels, put, same, served
from tests.data.files import write
from tests.data.inprocess import planned

ATOMS = [3, 5, 2, 4]
BY_ITEM = {"items": "/m*", "sample": "item"}


def positions(number):
    return np.arange(3.0 * ATOMS[number], dtype="f4").reshape(-1, 3) + number


@pytest.fixture(scope="module", params=[{}, {"compression": "gzip"}], ids=["plain", "gzip"])
def molecules(request, tmp_path_factory):
    """The first and the third have nothing but positions."""
    path = tmp_path_factory.mktemp("molecules") / "molecules.h5"
    with h5py.File(path, "w") as file:
        for number in range(4):
            put(file, f"m{number}/positions", positions(number), **request.param)
            if number % 2:
                group = file[f"m{number}"]
                put(group, "forces", -positions(number), **request.param)
                group.update(gap=number / 2, dipole=np.int16([1, 2, number]), smiles="C" * number)
                group.attrs.update(energy=-1.0 * number, phase=["gas", "solid"][number // 2])
        file.update(names=np.array(["m3", "m0"], "S"), charges=[30, 0], ranks=np.arange(4))
    return path


@pytest.fixture
def slides(tmp_path):
    """Of four, the second has no line, and the fourth an empty cell."""
    for number in range(4):
        write(tmp_path / f"slide{number}.h5", features=np.full((2, 3), number))
    lines = (
        "slide,grade,site,size\nslide2,4,lung,NA\nslide3,,,1.5\nslide0,1,skin,2\nother,2,skin,3\n"
    )
    (tmp_path / "labels.csv").write_text(lines)
    return tmp_path


def label(slides, column, **keys):
    return {
        "csv": str(slides / "labels.csv"),
        "key": "slide",
        "on": "file",
        "column": column,
    } | keys


def test_molecules_that_lack_a_property_get_its_default(molecules):
    fields = {
        "positions": {"path": "positions", "pad_value": 0},
        "forces": {"path": "forces", "default": np.nan},
        "gap": {"path": "gap", "default": np.nan},
        "dipole": {"path": "dipole", "default": 0},
        "smiles": {"path": "smiles", "default": "?"},
        "energy": {"attr": "energy", "default": 0},
        "phase": {"attr": "phase", "default": ""},
    }
    with h5feed.open(molecules, fields=fields, workers=1, **BY_ITEM) as dataset:
        [batch] = h5feed.Loader(dataset, 4)
        known = dataset.view(where={"energy_present": True}, fields=["energy", "energy_present"])
        assert known[:]["energy"].tolist() == [-1, -3]
        assert dataset.view(where={"energy": 0})[:]["smiles"] == ["?", "?"]
        flags = dataset.view(fields={"gap_present": {"dtype": "float32"}})
        same(flags[:]["gap_present"], [0, 1, 0, 1], "f4")
        same(dataset.view(fields={"gap": {"dtype": "float32"}})[:2]["gap"], [np.nan, 0.5], "f4")
    for name in list(fields)[1:]:
        same(batch[f"{name}_present"], [False, True, False, True])
    for number, forces in enumerate(batch["forces"]):
        same(forces, positions(number) * (-1 if number % 2 else np.nan))
    same(batch["gap"], [np.nan, 0.5, np.nan, 1.5])
    same(batch["dipole"], [[0, 0, 0], [1, 2, 1], [0, 0, 0], [1, 2, 3]], "i2")
    same(batch["energy"], [0.0, -1, 0, -3])
    assert (batch["smiles"], batch["phase"]) == (["?", "C", "?", "CCC"], ["", "gas", "", "solid"])


def test_an_absent_array_has_its_items_rows(molecules):
    fields = {"forces": {"path": "forces", "default": 7, "select": "..., 1:"}, "x": "positions"}
    wanted = [-positions(n)[:, 1:] if n % 2 else np.full((ATOMS[n], 2), 7, "f4") for n in range(4)]
    got = served(molecules, items="/m*", fields=fields)
    same(got["forces"], np.concatenate(wanted))
    same(got["forces_present"], np.repeat([False, True] * 2, ATOMS))
    rows = np.concatenate(wanted)
    across = served(molecules, items="/m*", fields=fields, window=2, window_across=True)
    same(across["forces"], np.stack([rows[:-1], rows[1:]], axis=1))


def test_a_default_is_normalised_like_any_value(molecules):
    fields = {"dipole": {"path": "dipole", "default": 5}}
    scale = {"dipole": {"mean": [1, 2, 3], "std": 2}}
    got = served(molecules, fields=fields, normalize=scale, **BY_ITEM)["dipole"]
    same(got[:2], [[2, 1.5, 1], [0, 0, -1]], "f4")


@pytest.mark.parametrize(("default", "name"), [(-1, None), ("gas", "gas"), ("unknown", "unknown")])
def test_the_default_of_a_categorical_field_is_none_or_a_label(molecules, default, name):
    fields = {"phase": {"attr": "phase", "categorical": True, "default": default}}
    names = [*planned(molecules, fields=fields, **BY_ITEM).catalog.fields[0].categories, None]
    codes = served(molecules, fields=fields, **BY_ITEM)["phase"]
    assert [names[code] for code in codes] == [name, "gas", name, "solid"]


def test_an_item_without_a_row_in_a_keyed_array(molecules):
    table = {"path": "/charges", "key": "/names"}
    got = served(molecules, fields={"q": table | {"default": -1}}, **BY_ITEM)
    same(got["q"], [0, -1, -1, 30])
    same(got["q_present"], [True, False, False, True])
    same(served(molecules, fields={"q": table}, missing="skip", **BY_ITEM)["q"], [0, 30])


def test_a_file_that_lacks_an_array(tmp_path):
    files = [write(tmp_path / "a.h5", x=[1, 2]), write(tmp_path / "b.h5", x=[3], kind=[b"cat"])]
    got = served(files, fields={"x": "x", "kind": {"path": "/kind", "default": "none"}})
    assert got["kind"] == ["none", "none", "cat"]
    assert labels(files[::-1], "kind", categorical=True, default=-1) == ["cat"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"y": {"path": "dipole", "default": 0.5}}, "not a value of int16.*give the field a dtype"),
        ({"y": {"path": "gap", "default": "none"}}, "not a value of float64"),
        ({"y": {"path": "smiles", "default": 0}}, "is text, and its default is not"),
        ({"y": {"attr": "enrgy", "default": 0}}, '"enrgy" .* nor in any other item'),
        ({"y": {"path": "gap", "default": 0}, "y_present": "positions"}, "choose another"),
    ],
)
def test_a_default_that_does_not_fit_is_an_error(molecules, fields, cause):
    with pytest.raises(ConfigError, match=cause):
        planned(molecules, fields=fields, **BY_ITEM)


def test_slides_without_a_label_get_the_default(slides):
    fields = {
        "x": "features",
        "grade": label(slides, "grade", default=-100),
        "site": label(slides, "site", default=-1, categorical=True),
        "name": label(slides, "site", default="?"),
        "both": label(slides, ["grade", "size"], default=0),
    }
    with h5feed.open(slides / "slide*.h5", sample="item", fields=fields, workers=1) as dataset:
        [batch] = h5feed.Loader(dataset, 4)
        assert dataset.fields["site"].categories == ["lung", "skin"]
        assert dataset.view(where={"grade_present": False})[:]["x"][:, 0, 0].tolist() == [1, 3]
    same(batch["grade"], [1, -100, 4, -100])
    same(batch["grade_present"], [True, False, True, False])
    same(batch["site"], [1, -1, 0, -1])
    assert batch["name"] == ["skin", "?", "lung", "?"]
    same(batch["both"], [[1, 2], [0, 0], [4, 0], [0, 1.5]])
    same(batch["both_present"], batch["both"] > 0)


def test_a_default_does_not_hide_keys_that_never_match(slides):
    fields = {"x": "features", "grade": label(slides, "grade", default=0) | {"on": "item"}}
    for missing in ("error", "skip"):
        with pytest.raises(ConfigError, match="no item's key"):
            planned(slides / "slide*.h5", sample="item", fields=fields, missing=missing)


def test_slides_without_a_label_or_that_cannot_be_read_are_left_out(slides):
    whole = (slides / "slide0.h5").read_bytes()
    (slides / "slide-cut.h5").write_bytes(whole[:-9])
    (slides / "slide9.h5").write_bytes(b"<html>")
    (slides / "slide8.h5").symlink_to("gone.h5")
    keys = {"sample": "item", "fields": {"x": "features", "grade": label(slides, "grade")}}
    with pytest.raises(ConfigError, match="cannot open"):
        planned(slides / "slide*.h5", **keys)
    with (
        pytest.warns(UserWarning) as caught,
        h5feed.open(slides / "slide*.h5", missing="skip", workers=1, **keys) as dataset,
    ):
        batch = dataset[:]
        assert len(dataset.view(where={"grade": 4})) == 1
    same(batch["grade"], [1, 4])
    assert batch["x"][:, 0, 0].tolist() == [0, 2]
    files, items = (str(warning.message) for warning in caught)
    assert "3 files" in files and all(f"slide{name}.h5" in files for name in ("-cut", 8, 9))
    assert '2 of 4 items lack "grade"' in items and "slide1.h5" in items and "slide3.h5" in items


def test_molecules_that_lack_a_field_are_left_out(molecules):
    fields = {"x": "positions", "energy": {"attr": "energy"}, "name": {"name": "item"}}
    got = served(molecules, fields=fields, missing="skip", **BY_ITEM)
    assert got["name"] == ["m1", "m3"] and got["energy"].tolist() == [-1, -3]
    same(got["x"][1], positions(3))
    chosen = served(molecules, fields=fields, missing="skip", items_from="names", **BY_ITEM)
    assert chosen["name"] == ["m3"]
    with pytest.raises(ConfigError, match='did you mean "positions"'):
        planned(molecules, fields=["position"], missing="skip", **BY_ITEM)


def test_a_file_goes_with_its_partner(slides):
    for number in (0, 2, 3):
        write(slides / f"mask{number}.h5", mask=np.full(2, number))
    (slides / "mask2.h5").write_bytes(b"")
    fields = {"x": "features", "mask": {"path": "mask", "files": str(slides / "mask*.h5")}}
    got = served(slides / "slide*.h5", fields=fields, missing="skip")
    assert got["x"][:, 0].tolist() == got["mask"].tolist() == [0, 0, 3, 3]


def test_skipping_never_shifts_a_list_that_is_paired_by_position(molecules):
    fields = {"gap": "gap", "rank": {"path": "/ranks", "per_item": True}}
    with pytest.raises(ConfigError, match='"rank" is paired with the items by position'):
        planned(molecules, fields=fields, missing="skip", **BY_ITEM)


def test_where_no_file_can_be_read_the_first_ones_fault_is_the_error(tmp_path):
    (tmp_path / "a.h5").write_text("text")
    with pytest.raises(ConfigError, match=r"a\.h5: it is not an HDF5 file"):
        planned(tmp_path / "*.h5", missing="skip")
