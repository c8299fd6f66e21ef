import os
from pathlib import Path

import h5py
import numpy as np
import pytest


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_each_file_becomes_an_array(pack, compression):
    rng = np.random.default_rng(0)
    arrays = {
        "several batches": np.arange(1100 * 2000, dtype="i4").reshape(1100, 2000),
        "fortran": np.asfortranarray(rng.random((7, 20, 30))),
        "swapped": np.arange(5, dtype=">u2"),
        "records": np.array([(1, b"ab")], "i4,S2"),
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3)),
    }
    texts = {"text": np.array([["a", "b\u00e9"]]), "word": np.array("\u00e9")}
    for name, array in (arrays | texts).items():
        np.save(name, array)
    pack(*sorted(os.listdir()), "out.h5", "--compression", compression)
    with h5py.File("out.h5") as file:
        assert set(file) == {*arrays, *texts}
        for name, array in arrays.items():
            np.testing.assert_array_equal(file[name][...], array, strict=True)
        for name, array in texts.items():
            np.testing.assert_array_equal(file[name].asstr()[...], array)
        assert file["fortran"].chunks == ((1, 20, 30) if compression == "gzip" else None)


def test_each_file_of_a_folder_becomes_a_sample(pack, refusal):
    os.makedirs("in/a")
    for index in 10, 2, 1:
        np.save(f"in/a/{index}", np.full((2, 2), index, "u1"))
    pack("in", "out.h5")
    with h5py.File("out.h5") as file:
        assert file["data"][:, 0, 0].tolist() == [1, 2, 10]
    assert "are for images" in refusal("in", "other.h5", "--resize", 8)
    np.save("in/a/11", np.full((2, 2), 0.5))
    assert "a/11.npy" in refusal("in", "other.h5")


@pytest.mark.parametrize("damage", ["objects", "dates", "cut", "blank"])
def test_a_file_that_cannot_be_stored_is_named(refusal, damage):
    special = {"objects": np.array([{}]), "dates": np.zeros(2, "M8[s]")}
    np.save("good", np.arange(3))
    np.save("bad", special.get(damage, np.arange(99)))
    if damage not in special:
        os.truncate("bad.npy", 200 if damage == "cut" else 0)
    assert "bad.npy" in refusal("good.npy", "bad.npy", "out.h5")


def test_a_forgotten_output_does_not_cost_the_last_source(refusal):
    np.save("x", np.arange(3))
    np.save("y", np.arange(4))
    assert "put the output last" in refusal("x.npy", "y.npy", "--force")
    assert len(np.load("y.npy")) == 4


def test_files_of_one_name_are_refused(refusal):
    Path("other").mkdir()
    np.save("x", np.arange(3))
    np.save("other/x", np.arange(3))
    assert "rename one" in refusal("x.npy", "other/x.npy", "out.h5")
