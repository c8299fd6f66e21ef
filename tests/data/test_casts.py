"""A `dtype` may round a value, and changes it in no other way."""

import h5py
import numpy as np
import pytest

from h5feed import ConfigError, DataError, Error
from tests.data.files import gzip, write
from tests.data.inprocess import InProcess, planned

BEYOND = [
    (300, "i4", "uint8"),
    (-1, "i1", "uint64"),
    (2**63, "u8", "int64"),
    (70_000, "i4", "float16"),
    (70_000, ">f4", "float16"),
    (1e300, "f8", "complex64"),
    (np.nan, "f4", "int64"),
    (np.nan, "f8", "bool"),
    (np.inf, "f2", "int32"),
    (2.0**63, "f8", "int64"),
]


def forms(path, values):
    """The same values, stored in each way that is cast by other code."""
    compound = np.rec.fromarrays([values, values], names="a,b")
    write(path, plain=values, gzip=gzip(values, 4), compound=compound)
    with h5py.File(path, "a") as file:
        file.create_dataset("lzf", data=values, compression="lzf")
        rows = file.create_dataset("ragged", len(values), h5py.vlen_dtype(values.dtype.name))
        for row in range(len(values)):
            rows[row] = values[row : row + 1].astype(values.dtype.name)
    tables = [{"path": name} for name in ("plain", "gzip", "lzf", "ragged")]
    return [*tables, *({"path": "compound", "column": column} for column in ("a", ["a", "b"]))]


@pytest.mark.parametrize(("value", "stored", "dtype"), BEYOND)
def test_a_value_that_the_type_cannot_hold_fails_its_batch(tmp_path, value, stored, dtype):
    values = np.array([1] * 19 + [value], stored)
    for table in forms(tmp_path / "a.h5", values):
        with InProcess(tmp_path / "a.h5", fields={"x": table | {"dtype": dtype}}) as dataset:
            assert np.all(np.array(dataset.batch(range(19))["x"]) == 1)
            for indices in ([19], range(20)):
                with pytest.raises(DataError, match=f"sample 19 .*{dtype} cannot hold; give the"):
                    dataset.batch(indices)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([255.9, -0.9, 2.5], "uint8"),
        ([np.nan, -np.inf, 65504.0, 1e-30, 0.1], "float16"),
        ([-(2.0**63), 2.0**62], "int64"),
        ([0, 255], "bool"),
        ([2**40 + 1, -128], "float32"),
    ],
)
def test_rounding_is_no_error(tmp_path, values, dtype):
    path = write(tmp_path / "a.h5", x=values)
    with InProcess(path, fields={"x": {"path": "x", "dtype": dtype}}) as dataset:
        got = dataset.batch(range(len(values)))["x"]
    np.testing.assert_array_equal(got, np.array(values).astype(dtype), strict=True)


@pytest.mark.parametrize(("text", "dtype"), [("300", "uint8"), ("70000", "float16")])
def test_attributes_and_csv_cells_are_held_to_the_type_too(tmp_path, text, dtype):
    with h5py.File(write(tmp_path / "a.h5", x=[0]), "a") as file:
        file.attrs.update(number=int(text), text=text, fixed=np.bytes_(text))
    (tmp_path / "a.csv").write_text(f"value\n{text}")
    tables = [{"attr": name} for name in ("number", "text", "fixed")]
    for table in [*tables, {"csv": str(tmp_path / "a.csv"), "column": "value"}]:
        fields = {"x": "x", "y": table | {"dtype": dtype}}
        with pytest.raises(Error, match=text), InProcess(tmp_path / "a.h5", fields=fields) as data:
            data.batch([0])


def test_where_drops_a_value_that_does_not_fit_and_never_takes_it_for_another(tmp_path):
    keys = {"fields": {"x": {"path": "x", "dtype": "uint8"}}, "where": {"x": {"max": 255}}}
    with InProcess(write(tmp_path / "a.h5", x=[44, 300, 7]), **keys) as dataset:
        assert dataset.batch(range(len(dataset)))["x"].tolist() == [44, 7]


def test_a_pad_value_must_fit_too(tmp_path):
    fields = {"x": {"path": "x", "dtype": "float16", "pad_value": 1e9}}
    with pytest.raises(ConfigError, match="not a value of float16"):
        planned(write(tmp_path / "a.h5", x=[1]), fields=fields)
