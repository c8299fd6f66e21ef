"""Undoes the filters of chunks, into given places. The codecs are those of imagecodecs.

A kernel calls the commonest ones in their own libraries, wherever imagecodecs exposes those.
"""

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np

from h5feed_server.index.model import BLOSC, DEFLATE, FLETCHER32, LZ4, LZF, SHUFFLE, ZSTD
from h5feed_server.kernels import library
from h5feed_server.kernels.copies import CopyPlan
from h5feed_server.kernels.library import DAMAGED_CHUNK, Codec, Spans

Decoder = Callable[[Spans, Spans], None]
"""Fills each span of its second argument from a stored chunk of its first, or raises OSError."""

_CODECS = {DEFLATE: "deflate", LZF: "lzf", BLOSC: "blosc", LZ4: "lz4h5", ZSTD: "zstd"}
_FUNCTIONS = {
    DEFLATE: "libdeflate_zlib_decompress libdeflate_alloc_decompressor "
    "libdeflate_free_decompressor",
    ZSTD: "ZSTD_decompressDCtx ZSTD_createDCtx ZSTD_freeDCtx",
    BLOSC: "blosc_decompress_ctx",
}
"""In the order of `Codec` in chunks.c."""
_BLOSC_HEADER = 16


@functools.cache
def decoder(filters: tuple[int, ...], itemsize: int) -> Decoder:
    """`filters` are in the order in which they were applied."""
    checked = filters[-1:] == (FLETCHER32,)
    earlier = filters[: len(filters) - checked]
    last, compresses = earlier[-1] if earlier else None, False
    undo: Decoder
    if codec := _in_library(last):
        undo, earlier, compresses = (
            functools.partial(library.decode, codec, checked),
            earlier[:-1],
            True,
        )
    elif checked or last is None:
        undo = functools.partial(library.decode, Codec(), checked)
    elif last == SHUFFLE:
        undo, earlier = functools.partial(_unshuffle, itemsize), earlier[:-1]
    else:
        function = getattr(imagecodecs, f"{_CODECS[last]}_decode")
        undo = functools.partial(_decompress, _from_blosc if last == BLOSC else function)
        earlier, compresses = earlier[:-1], True
    if not earlier:
        return undo
    inner, checksums = decoder(earlier, itemsize), 4 * earlier.count(FLETCHER32)

    def decode(stored: Spans, into: Spans) -> None:
        sizes = into.sizes + checksums if compresses else np.maximum(stored.sizes - 4 * checked, 0)
        undo(stored, between := Spans.packed(np.empty(sizes.sum(), np.uint8), sizes))
        inner(between, into)

    return decode


def _in_library(filter: int | None) -> Codec | None:
    if filter in _FUNCTIONS:
        module = importlib.import_module(f"imagecodecs._{_CODECS[filter]}")
        with contextlib.suppress(AttributeError, OSError):
            linked = ctypes.CDLL(module.__file__)  # A lookup also searches what it is linked to.
            found = [linked[name] for name in _FUNCTIONS[filter].split()]
            addresses = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found)
            return Codec(list(_FUNCTIONS).index(filter) + 1, *addresses)
    return None


def _decompress(codec: Any, stored: Spans, into: Spans) -> None:
    try:
        for data, chunk in zip(stored.each(), into.each(), strict=True):
            if len(data) == (size := len(chunk)):  # The index lists no compressed chunk so large.
                chunk[:] = data
            elif not data:  # LZF would read a byte all the same.
                raise OSError(DAMAGED_CHUNK)
            elif (found := len(codec(data, out=chunk))) != size:
                raise OSError(f"a chunk holds {found} bytes in place of {size}")
    except (RuntimeError, ValueError):
        raise OSError(DAMAGED_CHUNK) from None


def _from_blosc(stored: memoryview, out: memoryview) -> Any:
    """Blosc reads as many bytes as its header names, whatever it was given."""
    if not _BLOSC_HEADER <= int.from_bytes(stored[12:_BLOSC_HEADER], "little") <= len(stored):
        raise OSError(DAMAGED_CHUNK)
    return imagecodecs.blosc_decode(stored, out=out, numthreads=1)


def _unshuffle(itemsize: int, stored: Spans, into: Spans) -> None:
    frames = library.Shuffled(itemsize, stored.starts, stored.sizes)
    library.copy(
        CopyPlan(stored.starts, into.starts, into.sizes), stored.buffer, into.buffer, frames
    )
