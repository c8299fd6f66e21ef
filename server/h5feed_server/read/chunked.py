"""Reads boxes of chunked arrays by way of the chunk tables. Irregular chunks are left to h5py."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_server import ints
from h5feed_server.catalog.model import Source
from h5feed_server.index.model import IRREGULAR, SHUFFLE, Encoding, Route
from h5feed_server.ints import Ints, as_array, broadcast, equals, pick, picks, sorted_groups
from h5feed_server.kernels import library
from h5feed_server.kernels.copies import CopyPlan
from h5feed_server.kernels.library import Spans
from h5feed_server.plan.boxes import Boxes
from h5feed_server.plan.grid import Grid
from h5feed_server.read import filters
from h5feed_server.read.in_place import RangeReader
from h5feed_server.read.targets import Destination, copies_for
from h5feed_server.read.through_h5py import H5pyReader
from h5feed_server.store.ranges import batches_of
from h5feed_server.usage import meter

_AT_ONCE = 256 << 10
"""Chunks are decoded so many bytes at a time, and copied on while they are in the CPU's cache."""

_IN_PLACE_AT_ONCE = 4 << 20
"""The same where they are decoded straight into the destination."""

_Decode = Callable[[Spans], None]
"""Decodes the next group of chunks, one into each of these spans."""


class ChunkReader:
    """Reads the chunked arrays of one source, for one worker."""

    def __init__(self, source: Source, ranges: RangeReader, h5py: H5pyReader) -> None:
        self.grid = Grid.over(source.shape, source.chunk)
        self._source, self._ranges, self._h5py = source, ranges, h5py

    def read(self, boxes: Boxes, encoding: Encoding, to: Destination) -> None:
        """Decodes each chunk that the boxes touch once, and copies from it."""
        if encoding.route is Route.FILTERED:
            self._read_filtered(boxes, encoding, to)
            return
        pieces = self.grid.split(boxes)
        cell, within = self.grid.locate(pieces)
        entries = broadcast(cell + pick(self._source.address, pieces.array), len(pieces))
        offsets = self._source.chunk_offsets[entries]
        if offsets.min() == IRREGULAR:
            by_h5py = self._read_filtered if encoding.filters else self._h5py.read
            by_h5py(pieces.take(offsets == IRREGULAR), encoding, to)
            if offsets.max() != IRREGULAR:
                self.read(pieces.take(offsets != IRREGULAR), encoding, to)
            return
        holders = pick(self._source.holder, pieces.array)
        if not encoding.filters:
            plan = self._copies(pieces, offsets, within, encoding, to)
            self._ranges.copy(plan, holders, to.buffer)
            return
        # The copy undoes a shuffle that came first.
        shuffled, itemsize = encoding.filters[0] == SHUFFLE, encoding.dtype.itemsize
        undo = filters.decoder(encoding.filters[shuffled:], itemsize)

        def decoder(first: Indices, groups: list[slice]) -> _Decode:
            sizes = self._source.chunk_sizes[entries[first]].astype(np.int64)
            stored = self._ranges.read_groups(pick(holders, first), offsets[first], sizes, groups)
            return lambda into: undo(next(stored), into)

        plan = self._copies(pieces, 0, within, encoding, to)
        self._decode(
            plan, [entries], self._size(pieces, itemsize), decoder, to, itemsize * shuffled
        )

    def announce(self, boxes: Boxes, encoding: Encoding) -> None:
        """Begins to read the chunks that the boxes touch."""
        if encoding.indexed:
            source, pieces = self._source, self.grid.split(boxes)
            cells = broadcast(self.grid.locate(pieces)[0], len(pieces))
            entries = pick(source.address, pieces.array) + cells
            if len(regular := np.flatnonzero(source.chunk_offsets[entries] != IRREGULAR)):
                holders, entries = (
                    pick(pick(source.holder, pieces.array), regular),
                    entries[regular],
                )
                sizes = source.chunk_sizes[entries].astype(np.int64)
                self._ranges.announce(holders, source.chunk_offsets[entries], sizes)

    def _read_filtered(self, boxes: Boxes, encoding: Encoding, to: Destination) -> None:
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
        keys = [broadcast(pieces.array, len(pieces)), broadcast(cell, len(pieces))]

        def decoder(first: Indices, _: list[slice]) -> _Decode:
            chunks = zip(keys[0][first].tolist(), keys[1][first].tolist(), strict=True)

            def decode(spans: Spans) -> None:
                for into, (array, cell) in zip(spans.each(), chunks, strict=False):
                    into[:] = self._h5py.chunk(
                        array, [*map(int, self.grid.corners(array, cell))], encoding
                    ).data

            return decode

        plan = self._copies(pieces, 0, within, encoding, to)
        self._decode(plan, keys, self._size(pieces, encoding.dtype.itemsize), decoder, to)

    def _suits_h5py(self, boxes: Boxes) -> bool:
        """Whether h5py can take the boxes as they are, without decoding a chunk many times."""
        if not all(equals(cells, 1) for cells in self.grid.cells[1:]):
            return False  # HDF5 is slow at putting rows together from narrow chunks.
        rows = int(np.sum(broadcast(boxes.count[0], len(boxes))))
        unit = ints.largest(pick(self.grid.unit[0], boxes.array))
        return self._h5py.calls_for(boxes) * unit <= rows

    def _size(self, pieces: Boxes, itemsize: int) -> Ints:
        return ints.product(picks(self.grid.unit, pieces.array)) * itemsize

    def _copies(
        self, pieces: Boxes, address: Ints, within: list[Ints], encoding: Encoding, to: Destination
    ) -> CopyPlan:
        strides = ints.strides(picks(self.grid.unit, pieces.array), encoding.dtype.itemsize)
        return copies_for(pieces, address, within, strides, encoding, to)

    def _decode(
        self,
        plan: CopyPlan,
        keys: list[Indices],
        size: Ints,
        decoder: Callable[[Indices, list[slice]], _Decode],
        to: Destination,
        shuffle_width: int = 0,
    ) -> None:
        """Boxes with equal keys lie in one chunk, of that size. `decoder` gets a box of each."""
        order, edges = sorted_groups(keys)
        first, began, waited = order[edges[:-1]], time.perf_counter(), meter.now.waiting
        sizes = broadcast(pick(size, first), len(first))
        whole = plan.is_plain and len(first) == len(plan) and np.all(plan.run == size)
        in_place = whole and not shuffle_width
        groups = batches_of(sizes, _IN_PLACE_AT_ONCE if in_place else _AT_ONCE)
        decode = decoder(first, groups)
        if in_place:
            targets = as_array(plan.target)[first]
            for group in groups:
                decode(Spans(to.buffer, targets[group], sizes[group]))
        else:
            starts = np.cumsum(sizes) - sizes
            for group in groups:
                starts[group] -= starts[group.start]
            plan, stops = plan.take(order), starts + sizes
            scratch, counts = np.empty(stops.max(), np.uint8), np.diff(edges)
            frames = library.Shuffled(shuffle_width, starts.repeat(counts), pick(size, order))
            plan.origin = plan.origin + frames.start

            def decoded() -> Iterator[tuple[Bytes, int, int]]:
                for group in groups:
                    decode(Spans(scratch, starts[group], sizes[group]))
                    yield scratch, edges[group.start], edges[group.stop]

            library.copy_from(plan, decoded(), to.buffer, frames if shuffle_width else None)
        meter.now.decoding += time.perf_counter() - began - (meter.now.waiting - waited)
        meter.now.decoded += int(sizes.sum())
