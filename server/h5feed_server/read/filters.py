"""Undoes deflate and shuffle, the two filters that h5feed decodes itself."""

import deflate
import numpy as np

from h5feed_server.index.model import DEFLATE, Encoding
from h5feed_server.read.copies import Buffer

_PLANE_BY_PLANE_UP_TO = 16


def decode(stored: Buffer, encoding: Encoding, size: int) -> Buffer:
    """A chunk of `size` bytes. libdeflate verifies the stream's checksum."""
    data = stored
    for number in reversed(encoding.filters):
        if number == DEFLATE:
            try:
                data = deflate.zlib_decompress(data, size)
            except deflate.DeflateError:
                raise OSError("a compressed chunk is damaged") from None
        else:
            data = _unshuffled(data, encoding.dtype.itemsize)
    if len(data) != size:
        raise OSError(f"a chunk holds {len(data)} bytes in place of {size}")
    return data


def _unshuffled(data: Buffer, itemsize: int) -> Buffer:
    shuffled = np.frombuffer(data, np.uint8)
    # HDF5 leaves in place the bytes past the last whole element, as after deflate.
    whole = len(shuffled) // itemsize * itemsize
    result = np.empty_like(shuffled)
    planes, elements = shuffled[:whole].reshape(itemsize, -1), result[:whole].reshape(-1, itemsize)
    if itemsize <= _PLANE_BY_PLANE_UP_TO:
        for byte, plane in enumerate(planes):  # NumPy would otherwise loop over the short axis.
            elements[:, byte] = plane
    else:
        elements[...] = planes.T
    result[whole:] = shuffled[whole:]
    return result
