"""Typed values to msgpack and back. Whatever comes in is checked here, once, and never run."""

from typing import Any, TypeVar

import msgpack
import msgpack_numpy
import msgspec
import numpy as np

from h5feed_protocol.errors import ProtocolError

T = TypeVar("T")

_INDEX_TYPE = "<i8"
_MAX_LIST = 1 << 24


def pack(value: msgspec.Struct) -> bytes:
    plain = msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=_pack_indices)
    packed: bytes = msgpack.packb(plain, unicode_errors="surrogateescape", buf_size=1024)
    return packed


def unpack(data: bytes, max_list: int = _MAX_LIST) -> Any:
    try:
        return msgpack.unpackb(
            data,
            unicode_errors="surrogateescape",
            max_array_len=min(max_list, len(data)),
            max_map_len=min(max_list, len(data)),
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
