"""Undoes the filters of a chunk, into a given buffer. The codecs are those of imagecodecs."""

import functools
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np

from h5feed_server.index.model import BLOSC, DEFLATE, FLETCHER32, LZ4, LZF, SHUFFLE, ZSTD
from h5feed_server.kernels import library
from h5feed_server.kernels.copies import CopyPlan

Chunks = list[memoryview]
Decoder = Callable[[Chunks, Chunks], None]
"""Fills each buffer of its second argument from a stored chunk of its first, or raises OSError."""

_CODECS = {DEFLATE: "deflate", LZF: "lzf", BLOSC: "blosc", LZ4: "lz4h5", ZSTD: "zstd"}
_BLOSC_HEADER = 16
_DAMAGED = "a compressed chunk is damaged"


@functools.cache
def decoder(filters: tuple[int, ...], itemsize: int) -> Decoder:
    """`filters` are in the order in which they were applied."""
    if not filters:
        return functools.partial(_decompress, _without_codec)
    *earlier, last = filters
    inner = decoder(tuple(earlier), itemsize)
    if last == FLETCHER32:
        return lambda stored, into: inner(list(map(_verified, stored)), into)
    if last == SHUFFLE:
        undo = functools.partial(_unshuffle, itemsize)
    else:
        codec = getattr(imagecodecs, f"{_CODECS[last]}_decode")
        undo = functools.partial(_decompress, _from_blosc if last == BLOSC else codec)

    def decode(stored: Chunks, into: Chunks) -> None:
        checksums = 4 * earlier.count(FLETCHER32)
        sizes = map(len, stored) if last == SHUFFLE else (len(chunk) + checksums for chunk in into)
        undo(stored, between := [np.empty(size, np.uint8).data for size in sizes])
        inner(between, into)

    return decode if earlier else undo


def _decompress(codec: Any, stored: Chunks, into: Chunks) -> None:
    try:
        for data, chunk in zip(stored, into, strict=True):
            if len(data) == (size := len(chunk)):  # The index lists no compressed chunk so large.
                chunk[:] = data
            elif not data:  # LZF would read a byte all the same.
                raise OSError(_DAMAGED)
            elif (found := len(codec(data, out=chunk))) != size:
                raise OSError(f"a chunk holds {found} bytes in place of {size}")
    except (RuntimeError, ValueError):
        raise OSError(_DAMAGED) from None


def _without_codec(data: memoryview, out: memoryview) -> memoryview:
    """In place of a codec, for a chunk that has none and yet is not of its full size."""
    return data


def _from_blosc(stored: memoryview, out: memoryview) -> Any:
    """Blosc reads as many bytes as its header names, whatever it was given."""
    if not _BLOSC_HEADER <= int.from_bytes(stored[12:_BLOSC_HEADER], "little") <= len(stored):
        raise OSError(_DAMAGED)
    return imagecodecs.blosc_decode(stored, out=out, numthreads=1)


def _verified(stored: memoryview) -> memoryview:
    data, saved = stored[:-4], stored[-4:].tobytes()
    found = imagecodecs.h5checksum_fletcher32(data).to_bytes(4, "little") if data else b""
    # HDF5 before 1.6.3 swapped the bytes of each half.
    if saved != found and saved != found[1::-1] + found[:1:-1]:
        raise OSError("a chunk fails its Fletcher-32 checksum")
    return data


def _unshuffle(itemsize: int, stored: Chunks, into: Chunks) -> None:
    for data, chunk in zip(stored, into, strict=True):
        plan = CopyPlan(np.zeros(1, np.int64), range(1), len(chunk))
        frame = library.Shuffled(itemsize, 0, len(data))
        library.copy(plan, np.frombuffer(data, np.uint8), np.frombuffer(chunk, np.uint8), frame)
