"""Reads the values of arrays that the catalog needs whole: bounds, flags and labels."""

import math
from collections.abc import Sequence
from typing import Any

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_server.index.attributes import AttributeReader
from h5feed_server.index.encodings import Unservable
from h5feed_server.index.queries import QueriedFile
from h5feed_server.names import Names

_LARGEST_TABLE = 1 << 32
"""What msgpack can hold in one value."""


class ValueTable(msgspec.Struct, array_like=True):
    """The values of the arrays at one path in consecutive items, one array after another."""

    dtype: str
    data: bytes
    shapes: bytes
    """Packed int64."""
    labels: list[bytes] | None
    """For text, the distinct strings. `data` then holds their numbers."""


class ValueQuery(msgspec.Struct, frozen=True):
    """Asks for arrays of numbers or of text."""

    path: str
    attr: str | None = None
    cast: str | None = None
    column: str | None = None
    index: tuple[int | None, ...] = ()
    """For each axis, the one index that is wanted, or None for all. The axis stays either way."""

    answer_type = ValueTable

    def answer(self, file: QueriedFile, items: Names) -> ValueTable:
        attributes = AttributeReader(self.attr or "", self.cast)
        arrays = [self._read(file, path, attributes) for path in file.paths(items, self.path)]
        shapes = np.array([array.shape for array in arrays], np.int64).tobytes()
        if any(array.dtype.kind in "OS" for array in arrays):
            texts = [text or b"" for array in arrays for text in array.ravel().tolist()]
            if not all(isinstance(text, bytes) for text in texts):
                raise Unservable("is text in some items and numbers in others; store them alike")
            labels, codes = numbered(texts)
            return ValueTable(codes.dtype.str, codes.tobytes(), shapes, labels)
        _check_size(sum(array.nbytes for array in arrays))
        data = np.concatenate([array.ravel() for array in arrays])
        return ValueTable(data.dtype.str, data.tobytes(), shapes, None)

    def _read(self, file: QueriedFile, path: str, attributes: AttributeReader) -> NDArray[Any]:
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
            array = file.array(path)
            if array.dtype.hasobject and not h5py.check_string_dtype(array.dtype.base):
                raise Unservable("holds variable-length arrays, and not single numbers or text")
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
