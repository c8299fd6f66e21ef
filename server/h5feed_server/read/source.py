"""Reads boxes of one source from its files, by whichever route each array takes."""

import msgspec
import numpy as np

from h5feed_server import ints
from h5feed_server.catalog.model import ItemTable, Source, Stack
from h5feed_server.index.model import Encoding, Route
from h5feed_server.ints import Ints, broadcast, expand, pick, picks
from h5feed_server.kernels import library
from h5feed_server.kernels.copies import CopyPlan
from h5feed_server.plan.boxes import Boxes
from h5feed_server.plan.grid import Grid
from h5feed_server.read.chunked import ChunkReader
from h5feed_server.read.heap import announce_values
from h5feed_server.read.in_place import RangeReader, ReadHabits
from h5feed_server.read.targets import Destination, copies_for
from h5feed_server.read.through_h5py import H5pyReader
from h5feed_server.store.files import OpenFiles
from h5feed_server.store.hdf5_handles import Hdf5Handles


class Handles(msgspec.Struct, frozen=True):
    """What a worker keeps open, for all its datasets."""

    files: OpenFiles
    hdf5: Hdf5Handles

    def close(self) -> None:
        self.files.close()
        self.hdf5.close()


class SourceReader:
    """Belongs to one worker. Its reads raise one of `hdf5.FAULTS` where the data is unreadable."""

    def __init__(
        self, items: ItemTable, source: Source, handles: Handles, ranges: RangeReader
    ) -> None:
        self.ranges = ranges
        self._items, self._source, self._handles = items, source, handles
        self._h5py = H5pyReader(items, source, handles.hdf5)
        self._chunks = ChunkReader(source, ranges, self._h5py)
        self._stacks: dict[int, SourceReader] = {}
        contiguous = all(encoding.route is Route.CONTIGUOUS for encoding in source.encodings)
        elements = Grid.over(source.shape, [1] * len(source.shape))
        self._divisible = elements if contiguous else self._chunks.grid

    @classmethod
    def of(
        cls, items: ItemTable, source: Source, handles: Handles, habits: ReadHabits
    ) -> "SourceReader":
        ranges = RangeReader(lambda file: handles.files.get(items.versions[file]), habits)
        return cls(items, source, handles, ranges)

    def portion(self, boxes: Boxes, number: int, portions: int) -> Boxes:
        """One of several portions of each box. No two portions decode the same chunk."""
        return self._divisible.portion(boxes, number, portions)

    def keeps_whole(self, axis: int) -> bool:
        """Whether no read divides boxes along this axis, or turns them into other arrays'."""
        return ints.equals(self._chunks.grid.cells[axis], 1) and not self._source.stacks

    def read(self, boxes: Boxes, to: Destination) -> None:
        for number, alike in boxes.by(pick(self._source.encoding, boxes.array)):
            self._read(alike, self._source.encodings[number], to)

    def announce(self, boxes: Boxes) -> None:
        """Begins to read what these boxes will need."""
        for number, alike in boxes.by(pick(self._source.encoding, boxes.array)):
            encoding = self._source.encodings[number]
            if encoding.route is not Route.CONTIGUOUS:
                self._chunks.announce(alike, encoding)
                continue
            plan = self._contiguous(alike, encoding, Destination(np.empty(0, np.uint8)))
            plan, box = plan.without_large_gaps()
            files = pick(pick(self._source.holder, alike.array), box)
            self.ranges.announce(files, plan.origin, plan.reach())

    def _read(self, boxes: Boxes, encoding: Encoding, to: Destination) -> None:
        route = encoding.route
        if route is Route.CONTIGUOUS:
            plan = self._contiguous(boxes, encoding, to)
            self.ranges.copy(plan, pick(self._source.holder, boxes.array), to.buffer)
        elif route is Route.CHUNKS:
            self._chunks.read(boxes, encoding, to)
        elif route is Route.ATTRIBUTE:
            # For text this copies handles, which count within the source's `texts`.
            library.copy(self._contiguous(boxes, encoding, to), self._source.values, to.buffer)
        elif not self._source.stacks or (to.unpacking and to.unpacking.axis == 0):
            self._read_by_library(boxes, encoding, to)
        else:
            for array, alike in boxes.by(boxes.array):
                if array in self._source.stacks:
                    self._read_stack(array, alike, to)
                else:
                    self._read_by_library(alike, encoding, to)

    def _read_by_library(self, boxes: Boxes, encoding: Encoding, to: Destination) -> None:
        if encoding.compressed:
            self._chunks.read(boxes, encoding, to)
            return
        if encoding.variable and (self.ranges.habits.remote or not self.ranges.warmth.warm):
            announce_values(self._source, boxes, encoding, self.ranges, self._kept_bytes)
        self._h5py.read(boxes, encoding, to)

    def _kept_bytes(self, file: int, offset: int, size: int) -> bytes | None:
        return self._handles.hdf5.kept_bytes(self._items.versions[file], offset, size)

    def _read_stack(self, array: int, boxes: Boxes, to: Destination) -> None:
        stack = self._source.stacks[array]
        if array not in self._stacks:
            self._stacks[array] = SourceReader(
                self._items, stack.source, self._handles, self.ranges
            )
        if to.unpacking:
            to = to._replace(unpacking=to.unpacking.of_array(array))
        self._stacks[array].read(_in_sources(stack, boxes), to)

    def _contiguous(self, boxes: Boxes, encoding: Encoding, to: Destination) -> CopyPlan:
        strides = ints.strides(picks(self._source.shape, boxes.array), encoding.dtype.itemsize)
        address = pick(self._source.address, boxes.array)
        return copies_for(boxes, address, boxes.start, strides, encoding, to)


def _in_sources(stack: Stack, boxes: Boxes) -> Boxes:
    """Boxes of a virtual array as boxes of the arrays that it stacks."""
    start, step = broadcast(boxes.start[0], len(boxes)), boxes.step[0]
    mapping: Ints = stack.starts.searchsorted(start, "right") - 1
    last = stack.starts.searchsorted(start + (boxes.count[0] - 1) * step, "right") - 1
    if (last > mapping).any():
        owner, number = expand(last - mapping + 1)
        mapping, start, boxes = pick(mapping, owner) + number, start[owner], boxes.take(owner)
        stops = np.append(stack.starts[1:], np.iinfo(np.int64).max // 2)[mapping]
        low = np.maximum(-((start - stack.starts[mapping]) // step), 0)
        boxes = boxes.narrowed(0, low, np.minimum(-((start - stops) // step), boxes.count[0]))
        start = broadcast(boxes.start[0], len(boxes))
        mapping = stack.starts.searchsorted(start, "right") - 1
    rows = start - stack.starts[mapping] + stack.rows[mapping]
    return msgspec.structs.replace(
        boxes, array=stack.arrays[mapping], start=[rows, *boxes.start[1:]]
    )
