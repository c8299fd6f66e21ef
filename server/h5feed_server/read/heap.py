"""Begins to read variable-length values before h5py asks for them, one after another.

Such an array holds a reference for each value: its length, the address of the heap collection that
it lies in, and its number there. They serve only as hints, so a wrong one costs nothing but time.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Source
from h5feed_server.index.model import HANDLE, IRREGULAR, REFERENCE, Encoding
from h5feed_server.ints import broadcast, equals, pick
from h5feed_server.kernels.copies import CopyPlan
from h5feed_server.plan.boxes import Boxes
from h5feed_server.read.in_place import RangeReader

_SMALLEST_COLLECTION, _HEADERS = 4096, 32
_LARGEST_SHARED_COLLECTION = 64 << 10
_MOST_BYTES = 16 << 20

KeptBytes = Callable[[int, int, int], bytes | None]
"""Given a file's number, an offset and a size, those bytes if `cache_dir` has them."""


def announce_values(
    source: Source, boxes: Boxes, encoding: Encoding, ranges: RangeReader, kept: KeptBytes
) -> None:
    """Handles the usual case: single rows of an uncompressed array with one axis."""
    simple = len(source.shape) == 1 and encoding.dtype == HANDLE and not encoding.filters
    if not (simple and encoding.indexed and equals(boxes.count[0], 1)):
        return
    offsets = _offsets_of_references(source, boxes)
    known = offsets >= 0
    if not known.any():
        return
    files = broadcast(pick(source.holder, boxes.array), len(boxes))[known]
    references = _references(files, offsets[known], ranges, kept)
    itemsize = 1 if encoding.vlen is None else encoding.vlen.itemsize
    length = references["length"].astype(np.int64) * itemsize + _HEADERS
    # The values before this one in its collection are taken to be as long as it is.
    before = np.minimum(length * references["number"], _LARGEST_SHARED_COLLECTION)
    sizes = np.maximum(np.maximum(before, length), _SMALLEST_COLLECTION)
    starts = references["collection"].astype(np.int64)
    wanted = (starts > 0) & (np.cumsum(length) <= _MOST_BYTES)
    if ranges.habits.remote:
        # HDF5 reads a collection whole, so its first byte stands for the rest.
        for at in np.flatnonzero(wanted).tolist():
            wanted[at] = not kept(int(files[at]), int(starts[at]), 1)
    if wanted.any():
        ranges.announce(files[wanted], starts[wanted], sizes[wanted])


def _references(
    files: Indices, offsets: Indices, ranges: RangeReader, kept: KeptBytes
) -> NDArray[np.void]:
    references, size = np.empty(len(files), REFERENCE), REFERENCE.itemsize
    missing = np.ones(len(files), bool)
    for at in range(len(files)) if ranges.habits.remote else ():
        if data := kept(int(files[at]), int(offsets[at]), size):
            references[at], missing[at] = np.frombuffer(data, REFERENCE)[0], False
    if missing.any():
        places = np.flatnonzero(missing) * size
        plan = CopyPlan(offsets[missing], places, size)
        ranges.copy(plan, files[missing], references.view(np.uint8))
    return references


def _offsets_of_references(source: Source, boxes: Boxes) -> Indices:
    """Negative where the place of a reference is not known."""
    chunk, within = np.divmod(
        broadcast(boxes.start[0], len(boxes)), pick(source.chunk[0], boxes.array)
    )
    offsets = source.chunk_offsets[pick(source.address, boxes.array) + chunk]
    return np.where(offsets == IRREGULAR, IRREGULAR, offsets + within * REFERENCE.itemsize)
