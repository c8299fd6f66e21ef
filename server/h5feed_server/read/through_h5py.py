"""Reads boxes through h5py, with consecutive rows in one call and straight into their place."""

import math
from typing import Any

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_server import ints
from h5feed_server.casts import cast
from h5feed_server.catalog.model import ItemTable, Source
from h5feed_server.formats.model import Referents
from h5feed_server.formats.references import referred_values
from h5feed_server.index.encodings import Unservable
from h5feed_server.index.model import HANDLE, Encoding
from h5feed_server.ints import as_array, broadcast, equals, picks
from h5feed_server.kernels import library
from h5feed_server.plan.boxes import Boxes
from h5feed_server.read.targets import Destination, bytes_of, copies_for
from h5feed_server.store.hdf5_handles import Hdf5Handles, OpenArray

_REFERENCE = 16
"""The bytes that a variable-length value takes in its chunk."""
_POINTS_PER_CALL = 8
"""A call for a box takes as long as so many points of a selection."""


class H5pyReader:
    """Reads the arrays of one source, for one worker."""

    def __init__(self, items: ItemTable, source: Source, handles: Hdf5Handles) -> None:
        self._items, self._source, self._handles = items, source, handles
        self._rank = len(source.shape)

    def read(self, boxes: Boxes, encoding: Encoding, to: Destination) -> None:
        for array, alike in boxes.by(boxes.array):
            self._read(self.open(array, encoding), alike, encoding, to)

    def chunk(self, array: int, corner: list[int], encoding: Encoding) -> Bytes:
        """The chunk that begins at a corner, in its full shape."""
        unit, shape = picks(self._source.chunk, array), picks(self._source.shape, array)
        count = [min(side, end - at) for at, side, end in zip(corner, unit, shape, strict=True)]
        values = self.open(array, encoding).box(corner, count, [1] * len(count))
        if count != unit:
            partial, values = values, np.zeros((*unit, *values.shape[len(unit) :]), values.dtype)
            values[tuple(map(slice, count))] = partial
        return bytes_of(values)

    def calls_for(self, boxes: Boxes) -> int:
        return int(np.count_nonzero(~self._continues(boxes))) + 1

    def open(self, array: int, encoding: Encoding) -> OpenArray:
        source, items = self._source, self._items
        # Variable-length values never become blocks, so HDF5's own chunk cache must serve them.
        cached = encoding.variable and bool(encoding.filters)
        size = cached * _REFERENCE * encoding.dtype.itemsize // HANDLE.itemsize
        whole, chunk = (
            size * math.prod(picks(extents, array)) for extents in (source.shape, source.chunk)
        )
        files = tuple(items.versions[file] for file in source.files_of(array))
        many = source.size > 64 * len(items.versions)
        path = items.path_of(source, array)
        return self._handles.array(files, path, encoding.filters, whole + chunk, chunk, many)

    def _read(self, opened: OpenArray, boxes: Boxes, encoding: Encoding, to: Destination) -> None:
        rank, number, itemsize = self._rank, len(boxes), encoding.dtype.itemsize
        count, step = boxes.count[:rank], boxes.step[:rank]
        geometry = np.array([broadcast(column, number) for column in (*boxes.start[:rank], *count)])
        geometry = geometry.reshape(-1, number).T
        # The boxes are read one after another into a scratch buffer, and copied on from there.
        sizes = broadcast(ints.product(count) * itemsize, number)
        offsets = np.cumsum(sizes) - sizes
        plan = copies_for(boxes, offsets, None, ints.strides(count, itemsize), encoding, to)
        continues = self._continues(boxes)
        single = opened.takes_points and all(equals(extent, 1) for extent in count)
        if single and np.count_nonzero(~continues) * _POINTS_PER_CALL >= number - 1:
            values = opened.points(geometry[:, :rank])
            library.copy(plan, bytes_of(_with_handles(opened, values, encoding, to)), to.buffer)
            return
        # Where that copy would move each box unchanged, the destination serves as the buffer.
        indirect = encoding.variable or encoding.referred is not None
        direct = plan.is_plain and not indirect and np.all(plan.run == sizes)
        if direct:
            buffer, offsets = to.buffer, as_array(plan.target)
            continues &= offsets[1:] == (offsets + sizes)[:-1]
        else:
            buffer = np.empty(int(sizes.sum()), np.uint8)
        first = np.flatnonzero(np.append(True, ~continues))
        calls = geometry[first]
        if rank:
            calls[:, rank] = np.add.reduceat(geometry[:, rank], first)
        lengths = np.add.reduceat(sizes, first).tolist()
        targets = [
            buffer[at : at + size]
            for at, size in zip(offsets[first].tolist(), lengths, strict=True)
        ]
        if indirect:
            for box, target in zip(calls.tolist(), targets, strict=True):
                values = opened.box(box[:rank], box[rank:], step)
                target[:] = bytes_of(_with_handles(opened, values, encoding, to))
        else:
            opened.boxes_into(calls, step, targets)
        if not direct:
            library.copy(plan, buffer, to.buffer)

    def _continues(self, boxes: Boxes) -> np.ndarray[Any, np.dtype[np.bool_]]:
        """For each box but the first, whether it only adds the next rows to the one before."""
        rank, number = self._rank, len(boxes)
        if not rank or boxes.step[0] != 1:
            return np.zeros(number - 1, bool)
        first = broadcast(boxes.start[0], number)
        continues: Any = first[1:] == (first + boxes.count[0])[:-1]
        for column in (boxes.array, *boxes.start[1:rank], *boxes.count[1:rank]):
            if not isinstance(column, int):
                continues &= column[1:] == column[:-1]
        return continues  # type: ignore[no-any-return]


def _with_handles(
    opened: OpenArray, values: np.ndarray[Any, Any], encoding: Encoding, to: Destination
) -> Indices:
    """Follows any references, moves any variable-length values to the destination's list, and
    gives their handles."""
    if encoding.referred is not None:
        dtype = (
            ""
            if encoding.text
            else (encoding.dtype.base if encoding.vlen is None else encoding.vlen).name
        )
        try:
            referred = referred_values(opened.handle, values, Referents(dtype, encoding.referred))
        except Unservable as error:
            raise ValueError(f"it {error}") from None
        if not encoding.variable:
            return np.array(referred)
        values = np.fromiter(referred, object, len(referred))
    if not encoding.variable:
        return values
    assert to.values is not None
    first, objects = len(to.values), values.ravel().tolist()
    # What was never written can be left as the zero that the array began with.
    if encoding.text:
        to.values.extend([value or b"" for value in objects])
    else:
        empty = np.empty(0, encoding.vlen)
        arrays = [value if isinstance(value, np.ndarray) else empty for value in objects]
        # h5py gives the bytes in the file's order, and labels them as native whatever that is.
        as_labelled = empty.dtype.isnative and empty.dtype.kind in "iuf"
        arrays = arrays if as_labelled else [array.view(empty.dtype) for array in arrays]
        if to.inner is not None and to.inner != empty.dtype:
            arrays = [cast(array, to.inner) for array in arrays]
        to.values.extend(arrays)
    return np.arange(first, len(to.values))
