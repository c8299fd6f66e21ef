"""A sparse field goes with every stage, as dense rows and as CSR arrays. SciPy is the oracle."""

import itertools

import h5py
import numpy as np
import pytest
import scipy.sparse

import h5feed
from tests.data.files import counting

ROWS, COLUMNS, CROP = 30, 12, 3
PARTS = ("data", "indices", "indptr")
SELECTS = {None: slice(None), "2:11:2": slice(2, 11, 2), "[7, 0, 4, 9]": [7, 0, 4, 9]}
BESIDE = counting(ROWS, COLUMNS)


@pytest.fixture(scope="module")
def matrix():
    rng = np.random.default_rng(0)
    dense = rng.integers(1, 9, (ROWS, COLUMNS)) * (rng.random((ROWS, COLUMNS)) < 0.4)
    dense[[0, 1, 17, -1]] = 0
    return scipy.sparse.csr_array(dense, dtype="f4")


@pytest.fixture(scope="module")
def path(tmp_path_factory, matrix):
    path = tmp_path_factory.mktemp("sparse") / "cells.h5"
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
        for part in PARTS:
            group.create_dataset(part, data=getattr(matrix, part), chunks=(16,), compression="gzip")
        file["beside"] = BESIDE
    return path


def scaling(key, factor):
    return lambda sample, *_: sample | {key: sample[key] * factor}


def rows_of(batch, width):
    """The batch's CSR arrays as dense rows."""
    arrays = tuple(batch[f"x_{part}"] for part in PARTS)
    rows = scipy.sparse.csr_array(arrays, (len(arrays[2]) - 1, width))
    rows.check_format()
    return rows.toarray()


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 2], ids=["rows", "windows"])
@pytest.mark.parametrize("select", SELECTS)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "csr"])
def test_every_combination_of_stages_equals_scipy(opened, path, matrix, sparse, select, window):
    selected = matrix[:, SELECTS[select]].toarray()
    values, width = "x_data" if sparse else "x", selected.shape[1]
    selecting = {"select": f":, {select}" if window else select} if select else {}
    fields = {"x": {"path": "X", "sparse": sparse} | selecting, "y": {"path": "beside"} | selecting}
    for prepare, crop, transform in itertools.product([False, True], repeat=3):
        keys = {
            "window": window,
            "prepare": prepare and scaling(values, 2),
            "crop": crop and [CROP],
            "transform": transform and scaling(values, 3),
        }
        dataset = opened(path, fields=fields, **{key: on for key, on in keys.items() if on})
        with h5feed.Loader(dataset, 7, shuffle=True, meta=True) as loader:
            for batch in (*loader, *loader):  # The second epoch comes from what was kept.
                rows = batch["_row"][:, None] + np.arange(window or 1)
                expected = selected[rows] * (2 if prepare else 1) * (3 if transform else 1)
                beside = BESIDE[:, SELECTS[select]][rows]
                if crop:
                    columns = batch["_origin"][:, None] + np.arange(CROP)
                    beside = np.take_along_axis(beside, columns, 2)
                    # A crop leaves CSR arrays whole.
                    expected = expected if sparse else np.take_along_axis(expected, columns, 2)
                got = rows_of(batch, width) if sparse else batch["x"]
                assert got.dtype == matrix.dtype
                assert np.array_equal(got.reshape(expected.shape), expected), keys
                assert np.array_equal(batch["y"].reshape(beside.shape), beside), keys
        assert not sparse or dataset.fields["x_indices"].width == width


@pytest.mark.parametrize("stage", ["prepare", "transform"])
def test_a_function_may_drop_values_or_make_something_else_of_them(opened, path, matrix, stage):
    def thin(sample, *_):
        kept = sample["x_data"] > 4
        thinned = {key: sample[key][kept] for key in ("x_data", "x_indices")}
        return thinned | {"x_indptr": np.array([0, kept.sum()])}

    def total(sample, *_):
        return {"total": sample["x_data"].sum()}

    fields, dense = {"x": {"path": "X", "sparse": True}}, matrix.toarray()
    batch = opened(path, fields=fields, **{stage: thin})[list(range(ROWS))]
    assert np.array_equal(rows_of(batch, COLUMNS), dense * (dense > 4))
    batch = opened(path, fields=fields, **{stage: total})[list(range(ROWS))]
    assert np.array_equal(batch["total"], dense.sum(axis=1))


@pytest.mark.parametrize("stage", ["prepare", "transform"])
def test_arrays_that_no_longer_form_a_matrix_are_named(opened, path, stage):
    def spoil(sample, *_):
        return sample | {"x_data": sample["x_data"][:1]}

    dataset = opened(path, fields={"x": {"path": "X", "sparse": True}}, **{stage: spoil})
    with pytest.raises(h5feed.DataError, match=r'sample 2.*the sparse "x" at odds'):
        dataset[[0, 2]]
