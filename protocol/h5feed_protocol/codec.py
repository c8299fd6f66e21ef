"""Typed values to msgpack and back. Input is checked here, once, and is never executed."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgpack
import msgpack_numpy
import msgspec
import numpy as np

from h5feed_protocol.errors import ProtocolError

T = TypeVar("T")

_INDEX_TYPE = "<i8"
_MOST_ENTRIES = 1 << 24
_UNCHECKED_UP_TO = 1 << 16
"""A message of so few bytes cannot take much memory, whatever lengths its lists claim."""
_LISTS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))


def pack(value: msgspec.Struct) -> bytes:
    plain = msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=_pack_indices)
    packed: bytes = msgpack.packb(plain, unicode_errors="surrogateescape", buf_size=1024)
    return packed


def quick_decoder(kind: Any) -> Callable[[bytes], Any]:
    """For the messages of every batch, which hold no text. It takes a third of the usual time.

    It gives None for all else, which `unpack` and `convert` then read or refuse.
    """
    decode = msgspec.msgpack.Decoder(kind, dec_hook=_unpack_indices).decode

    def attempt(data: bytes) -> Any:
        try:
            return decode(data) if len(data) <= _UNCHECKED_UP_TO else None
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None

    return attempt


def unpack(data: bytes, most_entries: int = _MOST_ENTRIES) -> Any:
    try:
        if len(data) > min(_UNCHECKED_UP_TO, most_entries) and not has_at_most(data, most_entries):
            raise ValueError(f"it has more than {most_entries} entries")
        return msgpack.unpackb(data, unicode_errors="surrogateescape", max_ext_len=0)
    except (ValueError, TypeError, msgpack.OutOfData) as error:
        reason = str(error)[:200] or type(error).__name__
        raise ProtocolError(f"a message is not valid msgpack: {reason}") from None


def convert(plain: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(plain, kind, builtin_types=(bytes,), dec_hook=_unpack_indices)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise ProtocolError(f"a message is malformed: {str(error)[:200]}") from None


def has_at_most(data: bytes, most: int) -> bool:
    """Counts the entries of all lists and maps, without building them.

    msgpack allocates a list at the length that the message claims, and one byte of a message can
    stand for an empty list that takes 60 bytes of memory.
    """
    reader = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data))
    reader.feed(data)
    if len(data) <= most:
        reader.skip()
        return True
    unread, entries = 1, 0
    while unread:
        unread -= 1
        first = data[min(reader.tell(), len(data) - 1)]
        if first in _LISTS:
            unread += (length := reader.read_array_header())
        elif first in _MAPS:
            unread += 2 * (length := reader.read_map_header())
        else:
            reader.skip()
            continue
        if (entries := entries + length) > most:
            return False
    return True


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


pack_quickly = msgspec.msgpack.Encoder(enc_hook=_pack_indices).encode
"""As `pack`, for a value without text, which might hold surrogates."""
