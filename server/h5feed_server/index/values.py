"""Reads what the catalog holds itself: attributes, and the arrays of bounds, flags and labels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.text import quoted, suggestion
from h5feed_server.casts import parsed
from h5feed_server.index.encodings import Unservable, plain
from h5feed_server.index.model import HANDLE, Encoding, Route
from h5feed_server.index.queries import QueriedFile
from h5feed_server.names import Names, decode, encode
from h5feed_server.store.hdf5 import Handle

_TEXT = Encoding(Route.ATTRIBUTE, HANDLE, text=True)


class AttributeValue(NamedTuple):
    """What one object's attribute holds."""

    encoding: Encoding
    shape: tuple[int, ...]
    data: bytes | list[bytes]
    """The elements' bytes, or else the strings in UTF-8."""


class _LastRead(NamedTuple):
    """How the last attribute was read, which also suits the next one of the same type."""

    stored_type: Handle
    dtype: np.dtype[Any]
    memory_type: Handle
    encoding: Encoding


class AttributeReader:
    """Gives h5py's values of one attribute, whose type h5py would work out for each object."""

    def __init__(self, name: str, cast: str | None) -> None:
        self._name, self._encoded_name, self._cast = name, encode(name), cast
        self._last_read: _LastRead | None = None

    def read(self, owner: Handle) -> AttributeValue:
        try:
            attribute = h5py.h5a.open(owner, self._encoded_name)
        except KeyError:
            names = map(str, h5py.HLObject(owner).attrs)
            raise Unservable(f"does not exist; {suggestion(self._name, names)}") from None
        stored_type, shape, known = attribute.get_type(), attribute.shape, self._last_read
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
            self._last_read = _LastRead(stored_type.copy(), dtype, memory_type, result.encoding)
        return result


def _converted(stored: Any, cast: str | None) -> np.ndarray[Any, Any]:
    """An array of plain values, or of `bytes` objects that hold text."""
    if isinstance(stored, h5py.Empty):
        raise Unservable("has no value; leave it out")
    value = np.asarray(stored, object if isinstance(stored, str) else None)
    if value.dtype.hasobject and not all(isinstance(entry, str | bytes) for entry in value.flat):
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
    return [bytes(text) if isinstance(text, bytes) else encode(str(text)) for text in value.flat]


_LARGEST_TABLE = 1 << 32
"""What msgpack can hold in one value."""


class ValueTable(msgspec.Struct, array_like=True):
    """The values of the arrays at one path in consecutive items, one array after another."""

    dtype: str
    data: bytes
    shapes: bytes
    """Packed int64."""
    given: bytes
    """For each item, whether it has values. The others have no shape either."""
    labels: list[bytes] | None
    """For text, the distinct strings. `data` then holds their numbers."""


class ValueQuery(msgspec.Struct, frozen=True):
    """Asks for arrays of numbers or of text."""

    path: str
    attr: str | None = None
    cast: str | None = None
    optional: bool = False
    column: str | None = None
    index: tuple[int | None, ...] = ()
    """For each axis, the one index that is wanted, or None for all. The axis stays either way."""

    answer_type = ValueTable

    def answer(self, file: QueriedFile, items: Names) -> ValueTable:
        attributes = AttributeReader(self.attr or "", self.cast)
        found = [self._read(file, path, attributes) for path in file.paths(items, self.path)]
        arrays, given = [a for a in found if a is not None], bytes(a is not None for a in found)
        if len({array.ndim for array in arrays}) > 1:
            raise Unservable("differs among the items in its number of axes; store them alike")
        shapes = np.array([array.shape for array in arrays], np.int64).tobytes()
        if any(array.dtype.kind in "OS" for array in arrays):
            texts = [text or b"" for array in arrays for text in array.ravel().tolist()]
            if not all(isinstance(text, bytes) for text in texts):
                raise Unservable("is text in some items and numbers in others; store them alike")
            labels, codes = numbered(texts)
            return ValueTable(codes.dtype.str, codes.tobytes(), shapes, given, labels)
        _check_size(sum(array.nbytes for array in arrays))
        data = np.concatenate([array.ravel() for array in arrays] or [np.empty(0, bool)])
        return ValueTable(data.dtype.str, data.tobytes(), shapes, given, None)

    def stored(self, file: QueriedFile, path: str) -> h5py.Dataset | NDArray[Any] | None:
        """What the values are taken from. None where there are none."""
        array = file.array(path)
        if array.dtype.hasobject and not h5py.check_string_dtype(array.dtype.base):
            raise Unservable("holds variable-length arrays, and not single numbers or text")
        return array

    def _read(
        self, file: QueriedFile, path: str, attributes: AttributeReader
    ) -> NDArray[Any] | None:
        if self.optional and not file.exists(path, self.attr):
            return None
        index = [slice(None) if at is None else slice(at, at + 1 or None) for at in self.index]
        if self.attr:
            encoding, shape, data = attributes.read(file.open(path))
            flat = (
                np.frombuffer(data, encoding.dtype)
                if isinstance(data, bytes)
                else np.array(data, object)
            )
            values, rank = flat.reshape(shape), 0
        else:
            if (array := self.stored(file, path)) is None:
                return None
            if self.optional and self.column and self.column not in (array.dtype.names or ()):
                return None
            rank = array.ndim
            whole = [
                n for axis, n in enumerate(array.shape) if not index or self.index[axis] is None
            ]
            _check_size(
                math.prod(whole)
                * (array.dtype[self.column] if self.column else array.dtype).itemsize
            )
            values = array[tuple(index[:rank]) or ...]
        values = values[self.column] if self.column else values
        if values.dtype.kind not in "biufSO":
            raise Unservable("holds neither real numbers nor text; of a compound, name a column")
        result: NDArray[Any] = values[(*[slice(None)] * rank, *index[rank:], ...)]
        return result


def _check_size(size: int) -> None:
    if size >= _LARGEST_TABLE:
        raise Unservable(
            "must be read whole for this key, and the limit for that is 4 GiB in a file; divide "
            "the rows among several files, or do without the key"
        )


def numbered(values: Sequence[Any]) -> tuple[list[Any], NDArray[np.int32]]:
    """The distinct values in the order of their appearance, and each value's number there."""
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, values), np.int32, len(values))


def renumbered(
    lists: Sequence[Sequence[Any]], numbers: Sequence[NDArray[Any]]
) -> tuple[list[Any], NDArray[np.int32]]:
    """Joins several results of `numbered` into one."""
    distinct, places = numbered([value for values in lists for value in values])
    firsts = np.cumsum([0, *map(len, lists)])
    return distinct, places[np.concatenate(list(map(np.add, numbers, firsts)))]
