"""MATLAB 7.3 files that hdf5storage writes, against it and mat73.

A sample's axes are those of HDF5, which are the reverse of MATLAB's.
"""

import h5py
import numpy as np
import pytest
import scipy.sparse

from h5feed import Error
from tests.formats.served import field, same, served

hdf5storage = pytest.importorskip("hdf5storage")
mat73 = pytest.importorskip("mat73")
pytestmark = pytest.mark.slow


def write(path, **variables):
    hdf5storage.savemat(str(path), variables, store_python_metadata=False)
    return path


def read(path, name):
    return hdf5storage.loadmat(str(path))[name]


def trials(seed, dtype="f8"):
    rng, cells = np.random.default_rng(seed), np.empty((1, 3 + seed), object)
    cells[0] = [rng.uniform(0, 99, (4, 2 + n)).astype(dtype) for n in range(cells.size)]
    return cells


def all_same(got, wanted):
    for one, other in zip(got, wanted, strict=True):
        same(one, other)


@pytest.mark.parametrize("dtype", ["f8", "u1", "c16"])
@pytest.mark.parametrize("axis", [0, 1])
def test_each_cell_is_a_sample(tmp_path, dtype, axis):
    """A row of cells has them on HDF5's first axis, and a column on the second."""
    files = [write(tmp_path / f"{n}.mat", c=trials(n, dtype).swapaxes(0, axis)) for n in (1, 2)]
    wanted = [cell.T for path in files for cell in read(path, "c").flat]
    all_same(field(files, "c", select="0", axis=axis), wanted)


def test_an_empty_cell_has_no_values(tmp_path):
    cells = trials(1)
    cells[0, 1], cells[0, 2] = np.zeros((4, 0)), np.zeros((0, 0))
    path = write(tmp_path / "a.mat", c=cells)
    all_same(field(path, "c", select="0"), [cell.T for cell in read(path, "c").flat])


def test_cells_of_text_are_text(tmp_path):
    cells = np.array([["rest", "left hand", "größer", "x"]], object)
    path = write(tmp_path / "a.mat", c=cells)
    assert list(field(path, "c", select="0")) == mat73.loadmat(path)["c"]


def test_each_member_of_a_struct_array_is_a_field(tmp_path):
    files = []
    for seed in (1, 2):
        structs = np.empty((1, 3 + seed), [("eeg", object), ("label", object)])
        structs["eeg"] = trials(seed)
        structs["label"][0] = [np.full((1, 1), 10.0 * seed + n) for n in range(structs.size)]
        files.append(write(tmp_path / f"{seed}.mat", s=structs))
    fields = {name: {"path": f"s/{name}", "select": "0"} for name in ("eeg", "label")}
    for name, got in served(files, fields=fields).items():
        all_same(
            got, [np.atleast_2d(value).T for path in files for value in read(path, "s")[name].flat]
        )


def test_a_reference_to_nothing_is_refused(tmp_path):
    path = write(tmp_path / "a.mat", c=trials(1))
    with h5py.File(path, "r+") as file:
        file["c"][2, 0] = h5py.Reference()
    with pytest.raises(Error, match=r"(?s)(?=.*a\.mat)(?=.*refer)"):
        field(path, "c", select="0")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("dtype", ["f8", "i2"])
def test_an_empty_array_has_no_values(tmp_path, dtype, order):
    boxes = np.random.default_rng(0).uniform(0, 99, (3, 4)).astype(dtype)
    arrays = [boxes, boxes[:0], np.zeros((0, 0), dtype)][::order]
    files = [write(tmp_path / f"{n}.mat", boxes=array) for n, array in enumerate(arrays)]
    got = served(files, sample="item", fields=["boxes"])["boxes"]
    all_same(got, [read(path, "boxes").T for path in files])


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_numbers_are_complex(tmp_path, dtype):
    parts = np.random.default_rng(0).random((2, 5, 7))
    path = write(tmp_path / "a.mat", z=(parts[0] + 1j * parts[1]).astype(dtype))
    same(field(path, "z"), read(path, "z").T)
    same(field(path, "z", dtype="complex64"), read(path, "z").T.astype("c8"))
    with pytest.raises(Error, match=r"a\.mat"):
        field(path, "z", dtype="float32")


def test_logical_values_are_booleans(tmp_path):
    path = write(tmp_path / "a.mat", flags=np.random.default_rng(0).random((5, 7)) < 0.5)
    np.testing.assert_array_equal(field(path, "flags"), read(path, "flags").T)


def test_characters_are_text_and_no_numbers(tmp_path):
    files = [write(tmp_path / f"{n}.mat", name=name) for n, name in enumerate(["12", "größer"])]
    got = served(files, sample="item", fields={"name": {"path": "name", "dtype": "str"}})["name"]
    assert [np.asarray(one).item() for one in got] == [
        mat73.loadmat(path)["name"] for path in files
    ]
    with pytest.raises(Error, match=r"\.mat"):
        served(files, sample="item", fields={"name": {"path": "name", "dtype": "float32"}})


def add_sparse(path, matrix):
    """As MATLAB stores one, which hdf5storage cannot. Without values it has only `jc`."""
    with h5py.File(path, "r+") as file:
        group = file.create_group("m")
        group.attrs.update(
            MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(matrix.shape[0])
        )
        group["jc"] = matrix.indptr.astype("u8")
        if matrix.nnz:
            group["data"], group["ir"] = matrix.data, matrix.indices.astype("u8")
    return path


@pytest.mark.parametrize("densities", [(0.3, 0.1), (0.3, 0)])
def test_each_column_of_a_sparse_matrix_is_a_sample(tmp_path, densities):
    files = [
        add_sparse(
            write(tmp_path / f"{n}.mat", n=n), scipy.sparse.random(9, 6 + n, share, "csc", None, n)
        )
        for n, share in enumerate(densities)
    ]
    same(
        field(files, "m"), np.concatenate([mat73.loadmat(path)["m"].toarray().T for path in files])
    )
