"""Typed values to msgpack and back. Whatever comes in is checked here, once, and never run."""

from collections.abc import Sized
from typing import Any, TypeVar

import msgpack
import msgpack_numpy
import msgspec
import numpy as np

from h5feed_protocol.errors import ProtocolError

T = TypeVar("T")

_INDEX_TYPE = "<i8"
_MOST_ENTRIES = 1 << 24


def pack(value: msgspec.Struct) -> bytes:
    plain = msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=_pack_indices)
    packed: bytes = msgpack.packb(plain, unicode_errors="surrogateescape", buf_size=1024)
    return packed


def unpack(data: bytes, most_entries: int = _MOST_ENTRIES) -> Any:
    """One byte can stand for an empty list, which takes 60, so the entries are counted."""
    left = most_entries

    def counted(container: Sized) -> Sized:
        nonlocal left
        left -= len(container)
        if left < 0:
            raise ValueError(f"it has more than {most_entries} entries")
        return container

    hook, longest = counted if len(data) > most_entries else None, min(most_entries, len(data))
    try:
        return msgpack.unpackb(
            data,
            unicode_errors="surrogateescape",
            list_hook=hook,
            object_hook=hook,
            max_array_len=longest,
            max_map_len=longest,
            max_ext_len=0,
        )
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"a message is not valid msgpack: {str(error)[:200]}") from None


def convert(plain: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(plain, kind, builtin_types=(bytes,), dec_hook=_unpack_indices)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"a message is malformed: {str(error)[:200]}") from None


def _pack_indices(value: Any) -> Any:
    if not (isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.ndim == 1):
        raise TypeError(f"cannot send a {type(value).__name__}")
    plain = msgpack_numpy.encode(np.ascontiguousarray(value, _INDEX_TYPE))
    return {**plain, b"data": bytes(plain[b"data"])}


def _unpack_indices(_: type, plain: Any) -> Any:
    # msgpack-numpy unpickles object arrays, so it sees only a map that is rebuilt here.
    match plain:
        case {b"nd": True, b"type": "<i8", b"shape": [int(length)], b"data": bytes(data)}:
            checked = {b"nd": True, b"type": _INDEX_TYPE, b"shape": [length], b"data": data}
            if len(data) == 8 * length:
                return msgpack_numpy.decode(checked)
    raise ValueError("expected a flat array of int64")
