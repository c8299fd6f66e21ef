"""The datasets that are proposed together give a label one code."""

import h5py
import numpy as np
import pytest

import h5feed
from tests.data.files import write
from tests.docs.layouts import noise, write_h5ad
from tests.inspection.test_samples import proposal


def images(*groups, count=4):
    return {f"{group}/img_{n}": noise(n, (6, 6)) for group in groups for n in range(count)}


def groups(folder):
    write(folder / "a.h5", **images("train/bird", "train/cat", "train/dog", "val/cat", "val/dog"))


def files(folder):
    write(folder / "train.h5", **images("bird", "cat", "dog"))
    write(folder / "val.h5", **images("ant", "dog"))


def one_class(folder):
    write(folder / "a.h5", **images("train/bird", "train/cat", "train/dog", "val/dog"))


def cells(folder):
    write_h5ad(folder / "train.h5ad", noise(0, (3, 6)), ["bird", "cat", "dog"])
    write_h5ad(folder / "val.h5ad", noise(1, (2, 6)), ["cat", "dog"])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("make", [groups, files, one_class, cells])
def test_a_split_that_lacks_a_class_has_the_codes_of_the_training_split(tmp_path, make):
    make(tmp_path)
    tables = proposal(tmp_path)[0]
    name = "cell_type" if make is cells else "label"
    with (
        h5feed.open(**tables["train"], workers=1) as train,
        h5feed.open(**tables["val"], workers=1) as val,
    ):
        assert val.fields[name].categories == train.fields[name].categories
        assert val.fields[name].categories[2] == "dog"
        assert val[len(val) - 1][name] == train[len(train) - 1][name] == 2


@pytest.mark.slow
def test_the_list_has_the_classes_that_were_not_looked_at(tmp_path):
    classes = [f"n{number:03}" for number in range(60)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for split, names in ("train", classes), ("val", classes[1:]):
            # Each image is an array of its own, since a glob gives all links to one array once.
            for path in (f"{split}/{name}/img_{n}" for name in names for n in range(40)):
                file[path] = np.zeros((6, 6))
    tables = proposal(tmp_path)[0]
    assert [table["fields"]["label"]["categorical"] for table in tables.values()] == [classes] * 2
