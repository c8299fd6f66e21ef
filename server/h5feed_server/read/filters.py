"""Undoes the filters of a chunk, into a given buffer. The codecs are those of imagecodecs."""

import functools
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np

from h5feed_server.index.model import BLOSC, DEFLATE, FLETCHER32, LZ4, LZF, SHUFFLE, ZSTD
from h5feed_server.kernels import library
from h5feed_server.kernels.copies import CopyPlan

Decoder = Callable[[memoryview, memoryview], None]
"""Fills its second argument from a stored chunk, or raises OSError."""

_CODECS = {DEFLATE: "deflate", LZF: "lzf", BLOSC: "blosc", LZ4: "lz4h5", ZSTD: "zstd"}
_BLOSC_HEADER = 16
_DAMAGED = "a compressed chunk is damaged"


@functools.cache
def decoder(filters: tuple[int, ...], itemsize: int) -> Decoder:
    """`filters` are in the order in which they were applied."""
    if not filters:
        return _unchanged
    *earlier, last = filters
    inner = decoder(tuple(earlier), itemsize)
    if last == FLETCHER32:
        return lambda stored, into: inner(_verified(stored), into)
    undo = functools.partial(_unshuffle, itemsize) if last == SHUFFLE else _decompressor(last)
    if not earlier:
        return undo

    def decode(stored: memoryview, into: memoryview) -> None:
        size = len(stored) if last == SHUFFLE else len(into) + 4 * earlier.count(FLETCHER32)
        undo(stored, between := np.empty(size, np.uint8).data)
        inner(between, into)

    return decode


def _decompressor(number: int) -> Decoder:
    decode: Any = getattr(imagecodecs, f"{_CODECS[number]}_decode")
    if number == BLOSC:
        decode = functools.partial(_from_blosc, decode)

    def decompress(stored: memoryview, into: memoryview) -> None:
        if len(stored) == len(into):  # The index lists such a chunk only if it is not compressed.
            into[:] = stored
            return
        try:
            size = len(decode(stored, out=into))
        except (RuntimeError, ValueError):
            raise OSError(_DAMAGED) from None
        if size != len(into):
            raise OSError(f"a chunk holds {size} bytes in place of {len(into)}")

    return decompress


def _from_blosc(decode: Any, stored: memoryview, out: memoryview) -> Any:
    """Blosc reads as many bytes as its header names, whatever it was given."""
    if not _BLOSC_HEADER <= int.from_bytes(stored[12:_BLOSC_HEADER], "little") <= len(stored):
        raise OSError(_DAMAGED)
    return decode(stored, out=out, numthreads=1)


def _unchanged(stored: memoryview, into: memoryview) -> None:
    if len(stored) != len(into):
        raise OSError(f"a chunk holds {len(stored)} bytes in place of {len(into)}")
    into[:] = stored


def _verified(stored: memoryview) -> memoryview:
    data, saved = stored[:-4], stored[-4:].tobytes()
    found = imagecodecs.h5checksum_fletcher32(data).to_bytes(4, "little") if data else b""
    # HDF5 before 1.6.3 swapped the bytes of each half.
    if saved != found and saved != found[1::-1] + found[:1:-1]:
        raise OSError("a chunk fails its Fletcher-32 checksum")
    return data


def _unshuffle(itemsize: int, stored: memoryview, into: memoryview) -> None:
    plan = CopyPlan(np.zeros(1, np.int64), range(1), len(into))
    frame = library.Shuffled(itemsize, 0, len(stored))
    library.copy(plan, np.frombuffer(stored, np.uint8), np.frombuffer(into, np.uint8), frame)
