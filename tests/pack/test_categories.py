"""A packed file knows what its codes stand for, and splits agree on them."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_server.tools.inspection.proposals import table_text
from tests.data.files import write


@pytest.fixture(scope="module", autouse=True)
def private_server(tmp_path_factory):
    """An open dataset keeps the server from ending between tests."""
    with h5feed.open(write(tmp_path_factory.mktemp("keep") / "keep.h5", x=[0]), workers=1):
        yield


def served(files, field="label", **keys):
    with h5feed.open(files, workers=1, **keys) as dataset:
        return dataset[:][field], dataset.fields[field].categories


def folders(root, *names):
    for name in names:
        Path(root, name).mkdir(parents=True)
        np.save(Path(root, name, "a"), np.zeros(2))


@pytest.mark.slow
def test_a_packed_config_is_served_with_the_same_codes_and_categories(pack):
    count = 6000  # The names take more than the 64 KiB that an attribute usually has.
    text = [f"caf\u00e9 number {number}" if number else "" for number in range(count)]
    write("in.h5", text=text, n=np.arange(count) % 3 * 10, flag=np.arange(count) % 2 == 0)
    fields = {
        "text": {"path": "text", "categorical": True},
        "listed": {"path": "n", "categorical": [20, 0, 5, 10], "dtype": "uint8"},
        "flag": {"path": "flag", "categorical": True, "dtype": "float32"},
    }
    Path("feed.toml").write_text(table_text("a", {"files": "in.h5", "fields": fields}))
    pack("feed.toml", "out.h5")
    pack("out.h5", "again.h5")
    for name in fields:
        codes, categories = served("in.h5", name, fields=fields)
        with h5py.File("out.h5") as file:
            np.testing.assert_array_equal(file[name][:], codes, strict=True)
        for path, keys in ("out.h5", {}), ("again.h5", {"fields": [name]}):
            values, packed = served(path, name, **keys)
            np.testing.assert_array_equal(values, codes, strict=True)
            assert repr(packed) == repr(categories)


@pytest.mark.slow
def test_values_that_are_no_codes_do_not_get_the_categories(refusal):
    write("in.h5", label=["cat", "dog"])
    Path("pack_shifting.py").write_text("def up(s, rng):\n    return {'label': s['label'] + 1}")
    keys = {"fields": {"label": {"path": "label", "categorical": True}}}
    keys |= {"files": "in.h5", "transform": "pack_shifting:up"}
    Path("feed.toml").write_text(table_text("a", keys))
    Path("__pycache__").mkdir()
    assert "another name" in refusal("feed.toml", "out.h5")


@pytest.mark.slow
def test_the_labels_of_packed_folders_mean_the_same_when_they_are_served_together(pack):
    folders(".", "spring/cat", "spring/dog", "autumn/bird", "autumn/dog")
    for name in "spring", "autumn":
        pack(name, f"{name}.h5")
    assert served("spring.h5")[1] == ["cat", "dog"]
    assert served("spring.h5", "file", where={"label": "dog"})[0] == ["dog/a.npy"]
    codes, categories = served(["spring.h5", "autumn.h5"])
    assert [categories[code] for code in codes] == ["cat", "dog", "bird", "dog"]


def labels(pack, folder, *flags):
    pack(folder, "out.h5", "--force", *flags)
    with h5py.File("out.h5") as file:
        assert list(file["label"].attrs["h5feed_categories"]) == list(file.attrs["classes"])
        return file["label"][:].tolist(), list(file.attrs["classes"])


@pytest.mark.parametrize("form", ["photos/{}", "pets_{}2017", "{}/images"])
def test_splits_that_lie_side_by_side_number_their_classes_alike(pack, form):
    train, val, test = map(form.format, ["train", "val", "test"])
    folders(train, "bird", "cat", "dog")
    folders(val, "cat", "dog")
    folders(test, "ant", "dog")
    folders(form.format("cars_train"), "van")
    Path(val, "empty").mkdir()
    classes = ["bird", "cat", "dog", "ant"]
    assert labels(pack, train) == ([0, 1, 2], classes)
    assert labels(pack, val) == ([1, 2], classes)
    assert labels(pack, test) == ([3, 2], classes)


def test_the_classes_can_be_listed(pack, refusal):
    folders("val", "cat", "dog")
    folders("train", "ant")
    Path("classes.txt").write_text("dog\nfox, red\ncat\n")
    assert labels(pack, "val", "--classes", "dog,fox,cat") == ([2, 0], ["dog", "fox", "cat"])
    assert labels(pack, "val", "--classes", "classes.txt") == ([2, 0], ["dog", "fox, red", "cat"])
    assert 'lacks "cat"' in refusal("val", "other.h5", "--classes", "dog,fox")


def test_splits_are_not_taken_for_classes(pack, refusal):
    folders("photos", "train/cat", "val/cat")
    assert "--classes train,val" in refusal("photos", "out.h5")
    assert labels(pack, "photos", "--classes", "train,val")[0] == [0, 1]
    folders("vehicles", "bus", "train")
    assert labels(pack, "vehicles")[0] == [0, 1]
