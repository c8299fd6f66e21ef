"""Reads boxes of chunked arrays by way of the chunk tables. Irregular chunks are left to h5py."""

import time
from collections.abc import Iterator

import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server import ints
from h5feed_server.catalog.model import Source
from h5feed_server.index.model import IRREGULAR, Encoding, Route
from h5feed_server.ints import broadcast, equals, pick, picks, sorted_groups
from h5feed_server.plan.boxes import Boxes
from h5feed_server.plan.grid import Grid
from h5feed_server.read import filters
from h5feed_server.read.copies import Buffer
from h5feed_server.read.in_place import RangeReader
from h5feed_server.read.targets import Destination, copies_for
from h5feed_server.read.through_h5py import H5pyReader
from h5feed_server.usage import meter


class ChunkReader:
    """Reads the chunked arrays of one source, for one worker."""

    def __init__(self, source: Source, ranges: RangeReader, h5py: H5pyReader) -> None:
        self.grid = Grid.over(source.shape, source.chunk)
        self._source, self._ranges, self._h5py = source, ranges, h5py

    def read_plain(self, boxes: Boxes, encoding: Encoding, to: Destination) -> None:
        """Copies from unfiltered chunks as they lie."""
        pieces = self.grid.split(boxes)
        cell, within = self.grid.locate(pieces)
        entries = broadcast(cell + pick(self._source.address, pieces.array), len(pieces))
        offsets = self._source.chunk_offsets[entries]
        if offsets.min() == IRREGULAR:
            self._h5py.read(pieces.take(offsets == IRREGULAR), encoding, to)
            if offsets.max() != IRREGULAR:
                self.read_plain(pieces.take(offsets != IRREGULAR), encoding, to)
            return
        strides = ints.strides(picks(self.grid.unit, pieces.array), encoding.dtype.itemsize)
        plan = copies_for(pieces, offsets, within, strides, encoding, to)
        self._ranges.copy(plan, pick(self._source.holder, pieces.array), to.buffer)

    def read_compressed(self, boxes: Boxes, encoding: Encoding, to: Destination) -> None:
        """Decodes each chunk that the boxes touch once, and copies from it."""
        if encoding.route is Route.FILTERED:
            if not self._ranges.warmth.warm:
                self.announce(boxes, encoding)
            if self._suits_h5py(boxes):
                began = time.perf_counter()
                self._h5py.read(boxes, encoding, to)
                meter.now.decoding += time.perf_counter() - began
                elements = broadcast(ints.product(boxes.count), len(boxes)).sum()
                meter.now.decoded += int(elements) * encoding.dtype.base.itemsize
                return
        pieces = self.grid.split(boxes)
        cell, within = self.grid.locate(pieces)
        strides = ints.strides(picks(self.grid.unit, pieces.array), encoding.dtype.itemsize)
        plan = copies_for(pieces, 0, within, strides, encoding, to)
        arrays, cells = broadcast(pieces.array, len(pieces)), broadcast(cell, len(pieces))
        order, edges = sorted_groups([arrays, cells])
        chunks = self._decoded(arrays[order[edges[:-1]]], cells[order[edges[:-1]]], encoding)
        plan.take(order).copy_from(zip(chunks, edges, edges[1:], strict=False), to.buffer)

    def announce(self, boxes: Boxes, encoding: Encoding) -> None:
        """Begins to read the chunks that the boxes touch."""
        if encoding.indexed:
            pieces = self.grid.split(boxes)
            cells = broadcast(self.grid.locate(pieces)[0], len(pieces))
            holders, offsets, sizes = self._stored(broadcast(pieces.array, len(pieces)), cells)
            if (regular := offsets != IRREGULAR).any():
                self._ranges.announce(holders[regular], offsets[regular], sizes[regular])

    def _suits_h5py(self, boxes: Boxes) -> bool:
        """Whether h5py can take the boxes as they are, without decoding a chunk many times."""
        if not all(equals(cells, 1) for cells in self.grid.cells[1:]):
            return False  # NumPy is quicker than HDF5 at putting rows together from narrow chunks.
        rows = int(np.sum(broadcast(boxes.count[0], len(boxes))))
        return (
            self._h5py.calls_for(boxes) * ints.largest(pick(self.grid.unit[0], boxes.array)) <= rows
        )

    def _stored(self, arrays: Indices, cells: Indices) -> tuple[Indices, Indices, Indices]:
        """The file, offset and stored size of each chunk."""
        source = self._source
        entries = pick(source.address, arrays) + cells
        holders = broadcast(pick(source.holder, arrays), len(cells))
        return holders, source.chunk_offsets[entries], source.chunk_sizes[entries].astype(np.int64)

    def _decoded(self, arrays: Indices, cells: Indices, encoding: Encoding) -> Iterator[Buffer]:
        regular = np.zeros(len(cells), bool)
        stored: Iterator[bytes | bytearray] = iter(())
        if encoding.route is Route.INFLATED:
            holders, offsets, lengths = self._stored(arrays, cells)
            if (regular := offsets != IRREGULAR).any():
                stored = self._ranges.read_each(
                    holders[regular], offsets[regular], lengths[regular]
                )
        size = ints.product(picks(self._source.chunk, arrays)) * encoding.dtype.itemsize
        table = np.stack([arrays, cells, regular, broadcast(size, len(cells))], axis=1)
        chunk: Buffer
        for array, cell, is_regular, size in table.tolist():
            data = next(stored) if is_regular else None
            began = time.perf_counter()
            if data is None:
                chunk = self._h5py.chunk(array, self.grid.corners(array, cell), encoding)
            else:
                chunk = filters.decode(data, encoding, size)
            meter.now.decoding += time.perf_counter() - began
            meter.now.decoded += size
            yield chunk
