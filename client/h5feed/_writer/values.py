"""A caller's values as rows of a field. A conversion either keeps every value or is refused."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from h5feed._writer.arrays import Rows
from h5feed_protocol.text import quoted

TEXT = h5py.string_dtype()
BLOB = h5py.vlen_dtype(np.uint8)
_NUMBERS = "biufc"
_EXACT_BELOW = 2.0**53
"""float64 holds every integer that is smaller."""
_AS_BYTES = ", or if they are encoded files, pass each as bytes(value), from the first on"


def as_rows(name: str, values: Any) -> Rows:
    """A C-contiguous array with a row for each value. Text and blobs get h5py's object types."""
    # NumPy would make fixed-width strings of these, which lose their trailing zeros.
    if isinstance(values, list | tuple) and values and type(values[0]) in (str, bytes):
        return _variable_length(name, values, (len(values),))
    if any(map(_is_masked, values if isinstance(values, list | tuple) else [values])):
        raise ValueError(
            f"{quoted(name)} has masked values, and HDF5 has no mask; pass array.filled(value), "
            "and the mask as a field of its own"
        )
    try:
        rows = np.asarray(values, order="C")
    except ValueError:
        problem = f"the values of {quoted(name)} differ in shape; pad, crop or resize them"
        encoded = isinstance(values, list | tuple) and all(map(_is_buffer, values))
        raise ValueError(problem + (_AS_BYTES if encoded else "")) from None
    if rows.ndim == 0:
        raise ValueError(f"{quoted(name)} is a single value; a batch has one for each sample")
    if isinstance(values, list | tuple):
        rows = _without_coercion(name, values, rows)
    return (
        _variable_length(name, rows.ravel().tolist(), rows.shape)
        if rows.dtype.kind in "OTU"
        else rows
    )


def _is_buffer(value: object) -> bool:
    """Whether it may be an encoded file, as `cv2.imencode` or `BytesIO.getbuffer` gives one."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype == np.uint8
    return isinstance(value, bytearray | memoryview)


def _is_masked(value: object) -> bool:
    return isinstance(value, np.ma.MaskedArray) and bool(np.ma.flatten_mask(value.mask).any())


def _without_coercion(name: str, values: Sequence[Any], rows: Rows) -> Rows:
    """Undoes or refuses any change to the values that NumPy made to give a list one type."""
    if all(isinstance(value, np.ndarray) and value.dtype == rows.dtype for value in values):
        return rows
    if rows.dtype.kind in "SU":
        given = np.array(values, object)
        return rows if np.array_equal(given, rows.astype(object)) else given
    if rows.dtype == np.float64 and (large := np.abs(rows) >= _EXACT_BELOW).any():
        for value in np.array(values, object)[large]:
            if isinstance(value, int | np.integer) and int(value) != float(value):
                raise ValueError(
                    f"{quoted(name)} holds {value} in a list that NumPy would round to float64; "
                    "pass an array of the type that you want"
                )
    return rows


def _variable_length(name: str, values: Sequence[Any], shape: tuple[int, ...]) -> Rows:
    if all(isinstance(value, str) for value in values):
        if any("\0" in value for value in values):
            raise ValueError(f"{quoted(name)} holds a NUL, which HDF5's strings cannot; pass bytes")
        texts = [value.encode(errors="surrogateescape") for value in values]
        return np.array(texts, TEXT).reshape(shape)
    if all(isinstance(value, bytes) for value in values):
        blobs = np.empty(len(values), BLOB)
        for index, value in enumerate(values):
            blobs[index] = np.frombuffer(value, np.uint8)
        return blobs.reshape(shape)
    kinds = " and ".join(sorted({type(value).__name__ for value in values}))
    raise ValueError(f"{quoted(name)} holds {kinds}; a field is an array, a number, str or bytes")


def file_type(name: str, rows: Rows, given: h5py.Datatype | None = None) -> h5py.h5t.TypeID:
    """The HDF5 type of an array that starts with these rows."""
    if not rows.nbytes:
        raise ValueError(f"{quoted(name)} has the shape {rows.shape[1:]}, which holds nothing")
    if given is not None:
        if rows.dtype.hasobject or rows.itemsize != given.id.get_size():
            raise ValueError(
                f"{quoted(name)} is {describe(rows.dtype)}, but its datatype takes elements of "
                f"{given.id.get_size()} bytes; view the batches as such"
            )
        return given.id.copy()
    try:
        if rows.dtype.names and rows.dtype.hasobject:
            raise TypeError
        return h5py.h5t.py_create(rows.dtype, logical=True)
    except TypeError:
        problem = f"HDF5 has no type for {quoted(name)}, which is {rows.dtype}; cast it to numbers"
        raise ValueError(problem) from None


def conform(name: str, rows: Rows, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Rows:
    """The rows in the type of a field whose samples have this shape."""
    if rows.shape[1:] != shape:
        other = _AS_BYTES if _is_buffer(rows[0]) else ""
        raise ValueError(
            f"{quoted(name)} has the shape {rows.shape[1:]} but the first sample's is {shape}; "
            f"pad, crop or resize the samples to one shape{other}"
        )
    given = rows.dtype
    if given == dtype and (given.kind != "O" or given.metadata == dtype.metadata):
        return rows
    if (given.kind in _NUMBERS and dtype.kind in _NUMBERS) or given.kind == dtype.kind == "S":
        with np.errstate(all="ignore"):
            cast = (rows if dtype.kind == "c" else rows.real).astype(dtype)
            # NumPy compares an integer with a float as floats, where rounding does not show.
            rounded = given.kind in "iu" and (cast.real.astype(given) != rows).any()
        if not rounded and np.array_equal(cast, rows, equal_nan=dtype.kind in "fc"):
            return cast
    raise ValueError(
        f"{quoted(name)} is {describe(given)} with values that do not fit {describe(dtype)}, "
        "the first sample's type; give all samples one type"
    )


def describe(dtype: np.dtype[Any]) -> str:
    """For messages. Partial results store the names of text and blobs too."""
    if dtype.kind == "O":
        return "str" if h5py.check_string_dtype(dtype) else "bytes"
    return str(dtype)
