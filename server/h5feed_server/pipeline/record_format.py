"""A record's bytes: the length of a header, the header in msgpack, and then each array, aligned.

The header mirrors the sample's dicts and lists, and describes each array by its type, shape and
place. Nothing in it is unpickled or evaluated, and no type that it can name holds pointers.
"""

import functools
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol import dtypes
from h5feed_protocol.columns import Bytes, aligned

_ARRAY, _SCALAR, _LIST, _TUPLE = range(4)
_LENGTH = 4
_simple_dtype = functools.lru_cache(maxsize=256)(dtypes.rebuild)


class Unstorable(Exception):
    """A value that no record can hold. The message names it by its keys."""


def record_of(sample: Mapping[str, Any]) -> Bytes:
    draft = _Draft()
    header = msgpack.packb(draft.described(sample, ""), unicode_errors="surrogatepass")
    start = aligned(_LENGTH + len(header))
    record = np.empty(start + draft.end, np.uint8)
    record.data[: _LENGTH + len(header)] = len(header).to_bytes(_LENGTH, "little") + header
    for offset, array in draft.arrays:
        if array.dtype.names is not None:  # A compound's gaps would show what was there before.
            record[start + offset : start + offset + array.nbytes] = 0
        np.ndarray(array.shape, array.dtype, record, start + offset)[...] = array
    return record


class _Draft:
    """The arrays of a sample, as they are given their places in its record."""

    def __init__(self) -> None:
        self.arrays: list[tuple[int, NDArray[Any]]] = []
        self.end = 0

    def described(self, value: Any, name: str) -> Any:
        if value is None or type(value) in (str, bytes, bool, float):
            return value
        if type(value) is int and -(2**63) <= value < 2**64:
            return value
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            value = value._asdict()
        if isinstance(value, Mapping):
            if not all(isinstance(key, str) for key in value):
                raise Unstorable(name)
            inner = f"{name}/" if name else ""
            return {str(key): self.described(member, inner + key) for key, member in value.items()}
        if isinstance(value, list | tuple):
            kind = _LIST if isinstance(value, list) else _TUPLE
            return [kind, [self.described(member, name) for member in value]]
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise Unstorable(name)
        self.arrays.append((offset := self.end, array))
        self.end += aligned(array.nbytes)
        kind = _SCALAR if isinstance(value, np.generic) else _ARRAY
        return [kind, dtypes.describe(array.dtype), array.shape, offset]


def read_record(data: Bytes) -> dict[str, Any]:
    """The sample at the start of a buffer. Its arrays are views of that buffer."""
    view = data.data
    end = _LENGTH + int.from_bytes(view[:_LENGTH], "little")
    header = msgpack.unpackb(view[_LENGTH:end], unicode_errors="surrogatepass", max_ext_len=0)
    sample: dict[str, Any] = _value(header, data, aligned(end))
    return sample


def _value(described: Any, data: Bytes, start: int) -> Any:
    if type(described) is dict:
        return {key: _value(member, data, start) for key, member in described.items()}
    if type(described) is not list:
        return described
    if (kind := described[0]) in (_LIST, _TUPLE):
        entries = [_value(member, data, start) for member in described[1]]
        return entries if kind == _LIST else tuple(entries)
    _, description, shape, offset = described
    dtype = (_simple_dtype if type(description) is str else dtypes.rebuild)(description)
    array = np.ndarray(shape, dtype, data, start + offset)
    return array.copy()[()] if kind == _SCALAR else array
