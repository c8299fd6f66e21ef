"""Lists where an array's chunks are. A chunk that is in any way unusual is left to HDF5."""

import array as packed
import math
from collections.abc import Sequence

import h5py
import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.index.model import COMPRESSORS, FLETCHER32, IRREGULAR, Encoding, Route
from h5feed_server.store.files import open_version
from h5feed_server.store.hdf5 import Handle
from h5feed_server.store.versions import FileVersion

MAX_CHUNKS = 1 << 26
"""An array with more is read through h5py: its table would take more than 768 MiB."""
_LONGEST_READ = 2**31 - 4096
"""What one system call reads on Linux."""


def can_index(array: Handle, space: Handle, chunk: tuple[int, ...]) -> bool:
    # HDF5 before 1.10.10 can list chunks only in quadratic time.
    if not hasattr(array, "chunk_iter"):
        return False
    limits = space.get_simple_extent_dims(True)
    unlimited = [axis for axis, limit in enumerate(limits) if limit == h5py.h5s.UNLIMITED]
    # Where the only unlimited axis is not the first, chunk_iter can report wrong coordinates.
    if len(unlimited) == 1 and unlimited != [0]:
        return False
    return math.prod(grid_of(space.shape, chunk)) <= MAX_CHUNKS


def chunk_table(
    array: Handle, chunk: tuple[int, ...], encoding: Encoding, file_size: int
) -> tuple[Indices, Indices]:
    """Offsets and stored sizes, in C order over the grid of chunks."""
    shape, listed = array.shape, packed.array("Q")
    array.chunk_iter(lambda c: listed.extend((*c[0], c.filter_mask, c.byte_offset, c.size)))
    # A damaged file may hold any number, and no sum below may wrap around.
    words = np.frombuffer(listed, np.uint64)
    table = np.minimum(words, 1 << 61, out=words).view(np.int64).reshape(-1, len(shape) + 3)
    corners, (masks, offsets, sizes) = table[:, :-3], table[:, -3:].T
    # A variable-length value takes twice the bytes in its chunk that its handle takes in a batch.
    size = math.prod(chunk) * encoding.dtype.itemsize * (1 + encoding.variable)
    # A file may store its partial chunks unfiltered, and their mask does not say so.
    regular = ~((sizes == size) & (corners + chunk > shape).any(axis=1)) | (not encoding.filters)
    # HDF5 skips a compressor that gains nothing. A reader tells that by the chunk's size alone.
    skipped = sum(1 << at for at, number in enumerate(encoding.filters) if number in COMPRESSORS)
    uncompressed = sizes == size + 4 * encoding.filters.count(FLETCHER32)
    regular &= (masks == skipped * uncompressed) & (uncompressed | bool(encoding.filters))
    if encoding.route in (Route.CHUNKS, Route.INFLATED):
        # Such an entry is damaged, and HDF5 would fill the chunk up from beyond its buffer.
        regular |= (sizes < size) & (masks & skipped == skipped)
    regular &= (corners < shape).all(axis=1)
    regular &= (offsets + sizes <= file_size) & (sizes <= _LONGEST_READ)
    grid = grid_of(shape, chunk)
    cells = np.ravel_multi_index(tuple((corners[regular] // chunk).T), grid)
    result = np.full((2, math.prod(grid)), [[IRREGULAR], [0]], np.int64)
    result[:, cells] = offsets[regular], sizes[regular]
    return result[0], result[1]


def agrees_with_hdf5(
    array: Handle, version: FileVersion, chunk: tuple[int, ...], offsets: Indices, sizes: Indices
) -> bool:
    """Whether the table leads to what HDF5 reads. Behind a user block, some versions err."""
    cells = np.flatnonzero(offsets != IRREGULAR)
    file = open_version(version)
    for cell in {*cells[:1], *cells[-1:]}:
        corner = np.array(np.unravel_index(cell, grid_of(array.shape, chunk))) * chunk
        _, stored = array.read_direct_chunk(tuple(corner.tolist()))
        if stored != file.read(int(offsets[cell]), int(sizes[cell])):
            return False
    return True


def grid_of(shape: Sequence[int], chunk: Sequence[int]) -> tuple[int, ...]:
    """The number of chunks along each axis."""
    return tuple(-(-extent // unit) for extent, unit in zip(shape, chunk, strict=True))
