"""Reads one attribute of many objects, with the values that h5py gives."""

from typing import Any, NamedTuple

import h5py
import numpy as np

from h5feed_protocol.text import quoted, suggestion
from h5feed_server.casts import parsed
from h5feed_server.index.encodings import Unservable, plain
from h5feed_server.index.model import HANDLE, Encoding, Route
from h5feed_server.names import decode, encode
from h5feed_server.store.hdf5 import Handle

_TEXT = Encoding(Route.ATTRIBUTE, HANDLE, text=True)


class AttributeValue(NamedTuple):
    """What one object's attribute holds."""

    encoding: Encoding
    shape: tuple[int, ...]
    data: bytes | list[bytes]
    """The elements' bytes, or else the strings in UTF-8."""


class _Precedent(NamedTuple):
    """How the last attribute was read, which also suits the next one of the same type."""

    stored_type: Handle
    dtype: np.dtype[Any]
    memory_type: Handle
    encoding: Encoding


class AttributeReader:
    """Reads the attribute of one name. h5py would work out its type anew for each object."""

    def __init__(self, name: str, cast: str | None) -> None:
        self._name, self._encoded_name, self._cast = name, encode(name), cast
        self._precedent: _Precedent | None = None

    def read(self, owner: Handle) -> AttributeValue:
        try:
            attribute = h5py.h5a.open(owner, self._encoded_name)
        except KeyError:
            names = map(str, h5py.HLObject(owner).attrs)
            raise Unservable(f"does not exist; {suggestion(self._name, names)}") from None
        stored_type, shape, known = attribute.get_type(), attribute.shape, self._precedent
        if known and shape is not None and known.stored_type.equal(stored_type):
            values = np.zeros(shape, known.dtype)
            attribute.read(values, known.memory_type)
            data = values.ravel().tolist() if known.encoding.text else values.tobytes()
            return AttributeValue(known.encoding, shape, data)
        value = _converted(h5py.HLObject(owner).attrs[self._encoded_name], self._cast)
        dtype = attribute.dtype
        if value.dtype.hasobject:
            result = AttributeValue(_TEXT, value.shape, value.ravel().tolist())
            unconverted = dtype.kind == "O"
        else:
            encoding = Encoding(Route.ATTRIBUTE, plain(value.dtype))
            result = AttributeValue(encoding, value.shape, value.tobytes())
            # A single value comes from h5py in native order, and without its trailing zeros.
            unconverted = dtype.kind in "biufc" and dtype.isnative and dtype == value.dtype
        if unconverted:
            memory_type = h5py.h5t.py_create(dtype)
            self._precedent = _Precedent(stored_type.copy(), dtype, memory_type, result.encoding)
        return result


def _converted(stored: Any, cast: str | None) -> np.ndarray[Any, Any]:
    """An array of plain values, or of `bytes` objects that hold text."""
    if isinstance(stored, h5py.Empty):
        raise Unservable("has no value; leave it out")
    value = np.asarray(stored, object if isinstance(stored, str) else None)
    if value.dtype.hasobject and not all(isinstance(one, str | bytes) for one in value.flat):
        raise Unservable("holds references or variable-length arrays, which cannot be served")
    if cast == "str" or (value.dtype.hasobject and not cast):
        return np.array(_texts(value), object).reshape(value.shape)
    if not cast or value.dtype.kind not in "OS":
        return value
    try:
        return parsed(list(map(decode, _texts(value))), np.dtype(cast)).reshape(value.shape)
    except ValueError:
        raise Unservable(
            f'is {quoted(stored)[:80]}, which is no {cast}; give the field dtype = "str" and '
            "convert it in a transform"
        ) from None


def _texts(value: np.ndarray[Any, Any]) -> list[bytes]:
    return [bytes(one) if isinstance(one, bytes) else encode(str(one)) for one in value.flat]
