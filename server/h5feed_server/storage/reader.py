"""Carries out boxes of one source, by whichever route each array takes.

Every route ends in the same step: it finds a buffer that holds the elements, and plans moves from
that buffer to the destination.
"""

import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.dtypes import DType
from h5feed_protocol.permutation import Indices
from h5feed_server import columns
from h5feed_server.catalog.model import HANDLE, IRREGULAR, Encoding, Route
from h5feed_server.catalog.names import decode as decode_text
from h5feed_server.columns import Column, equals, pick, picks, runs, spread
from h5feed_server.plan.boxes import Boxes, Offsets
from h5feed_server.plan.dataset import Planned
from h5feed_server.plan.grid import Grid
from h5feed_server.plan.runs import Runs
from h5feed_server.plan.samples import Samples
from h5feed_server.storage import filters
from h5feed_server.storage.direct import read_in_place
from h5feed_server.storage.files import OpenFile, OpenFiles
from h5feed_server.storage.library import Library, OpenArray
from h5feed_server.storage.moves import Buffer, Moves, plan_moves
from h5feed_server.storage.warmth import Times, Warmth, announce, merged


class Destination(NamedTuple):
    buffer: Bytes
    dtype: DType | None = None
    """None for whole elements, as they are stored."""
    column: str | None = None
    values: list[Any] | None = None
    """Collects the variable-length values, for which the buffer gets handles."""


class Resident(NamedTuple):
    """A source's blocks in the shared cache."""

    arena: Bytes
    addresses: Indices
    absent: Indices | None
    """The blocks that this read must do without. All others that it needs are held for it."""


class Handles(NamedTuple):
    files: OpenFiles
    library: Library


class SourceReader:
    def __init__(
        self, planned: Planned, number: int, handles: Handles, warmth: Warmth, times: Times
    ) -> None:
        self._items = planned.catalog.items
        self._source = planned.catalog.sources[number]
        self._chunks = planned.chunks[number]
        self._blocks = planned.blocks.get(number)
        self._handles, self._warmth = handles, warmth
        self._map_files = len(self._items.files) <= handles.files.allowance
        self._times = times

    def share(self, boxes: Boxes, number: int, shares: int) -> Boxes:
        """A share of each box. No two shares decode the same chunk."""
        chunked = any(e.route is not Route.CONTIGUOUS for e in self._source.encodings)
        grid = (
            self._chunks
            if chunked
            else Grid.over(self._source.shape, [1] * len(self._source.shape))
        )
        return grid.share(boxes, number, shares)

    def read(self, boxes: Boxes, to: Destination, resident: Resident | None = None) -> None:
        """Raises one of h5py's kinds of error, OSError among them, where the data is unreadable."""
        if not len(boxes):
            return
        for number, alike in boxes.by(pick(self._source.encoding, boxes.array)):
            encoding = self._source.encodings[number]
            if resident and self._blocks:
                for cached, some in alike.by(pick(self._blocks.cost.cached, alike.array)):
                    rest = self._from_cache(some, encoding, to, resident) if cached else some
                    if rest is not None:
                        self._from_files(rest, encoding, to)
            else:
                self._from_files(alike, encoding, to)

    def read_runs(
        self,
        runs: Runs,
        array: Column,
        samples: Samples,
        targets: Offsets,
        buffer: Bytes,
        resident: Resident | None,
    ) -> bool:
        """False, with nothing read, where a block is absent or a chunk irregular."""
        if runs.unit is None:
            base, scale, index = runs.origins(array, samples)
        else:
            if self._blocks and not (resident and resident.absent is None):
                return False
            cells, row = runs.cells(array, samples)
            index = (resident.addresses if resident else self._source.chunk_offsets)[cells]
            if not resident and index.min() == IRREGULAR:
                return False
            base, scale, index = 0, 1, index if equals(row, 0) else index + row * runs.stride
        moves = Moves(base, scale, index, targets, [], [], [], runs.size, None)
        if resident:
            moves.copy(resident.arena, buffer)
        else:
            self._in_place(array, moves, buffer)
        return True

    def _from_cache(
        self, boxes: Boxes, encoding: Encoding, to: Destination, resident: Resident
    ) -> Boxes | None:
        """Returns what the cache does not hold."""
        assert self._blocks
        pieces, rest = self._blocks.grid.split(boxes), None
        if resident.absent is not None:
            absent = np.isin(self._blocks.locate(pieces)[0], resident.absent)
            if absent.all():
                return boxes
            if absent.any():
                pieces, rest = pieces.take(~absent), pieces.take(absent)
        blocks, within = self._blocks.locate(pieces)
        strides = picks(self._blocks.strides, pieces.array)
        moves = _moves(pieces, resident.addresses[blocks], within, strides, encoding, to)
        moves.copy(resident.arena, to.buffer)
        return rest

    def _from_files(self, boxes: Boxes, encoding: Encoding, to: Destination) -> None:
        source, route = self._source, encoding.route
        if route is Route.LIBRARY:
            self._through_h5py(boxes, encoding, to)
        elif route is Route.CONTIGUOUS or route is Route.ATTRIBUTE:
            strides = columns.strides(picks(source.shape, boxes.array), encoding.dtype.itemsize)
            address = pick(source.address, boxes.array)
            if encoding.text:
                self._texts(boxes, address, strides, encoding, to)
            elif route is Route.ATTRIBUTE:
                _moves(boxes, address, boxes.start, strides, encoding, to).copy(
                    source.values, to.buffer
                )
            else:
                moves = _moves(boxes, address, boxes.start, strides, encoding, to)
                self._in_place(boxes.array, moves, to.buffer)
        elif route is Route.CHUNKS:
            self._from_plain_chunks(self._chunks.split(boxes), encoding, to)
        else:
            self._from_decoded_chunks(self._chunks.split(boxes), encoding, to)

    def _in_place(self, array: Column, moves: Moves, buffer: Bytes) -> None:
        file = pick(self._source.holder, array)
        read_in_place(moves, file, self._file, buffer, self._warmth.warm, self._map_files)

    def _from_plain_chunks(self, pieces: Boxes, encoding: Encoding, to: Destination) -> None:
        cell, within = self._chunks.locate(pieces)
        offsets = self._source.chunk_offsets[
            spread(cell + pick(self._source.address, pieces.array), len(pieces))
        ]
        if offsets.min() == IRREGULAR:
            self._through_h5py(pieces.take(offsets == IRREGULAR), encoding, to)
            if offsets.max() != IRREGULAR:
                self._from_plain_chunks(pieces.take(offsets != IRREGULAR), encoding, to)
            return
        strides = columns.strides(picks(self._chunks.unit, pieces.array), encoding.dtype.itemsize)
        moves = _moves(pieces, offsets, within, strides, encoding, to)
        self._in_place(pieces.array, moves, to.buffer)

    def _from_decoded_chunks(self, pieces: Boxes, encoding: Encoding, to: Destination) -> None:
        cell, within = self._chunks.locate(pieces)
        strides = columns.strides(picks(self._chunks.unit, pieces.array), encoding.dtype.itemsize)
        moves = _moves(pieces, 0, within, strides, encoding, to)
        arrays, cells = spread(pieces.array, len(pieces)), spread(cell, len(pieces))
        order, edges = runs([arrays, cells])
        chunks = self._decoded(arrays[order[edges[:-1]]], cells[order[edges[:-1]]], encoding)
        moves.take(order).copy_from(zip(chunks, edges, edges[1:], strict=False), to.buffer)

    def _decoded(self, arrays: Indices, cells: Indices, encoding: Encoding) -> Iterator[Buffer]:
        source, count = self._source, len(cells)
        offsets = stored = spread(IRREGULAR, count)
        holders = spread(pick(source.holder, arrays), count)
        if encoding.route is Route.INFLATED:
            entries = pick(source.address, arrays) + cells
            offsets, stored = (
                source.chunk_offsets[entries],
                source.chunk_sizes[entries].astype(np.int64),
            )
            if not self._warmth.warm:
                for which in columns.groups([holders]):
                    ranges = merged(np.maximum(offsets[which], 0), stored[which])
                    announce(self._file(int(holders[which[0]])).descriptor, *ranges)
        sizes = spread(
            columns.product(picks(source.chunk, arrays)) * encoding.dtype.itemsize, count
        )
        chunk: Buffer
        table = np.stack([arrays, cells, holders, offsets, stored, sizes], axis=1)
        for array, cell, holder, offset, length, size in table.tolist():
            if offset != IRREGULAR:
                data = os.pread(self._file(holder).descriptor, length, offset)
            began = time.perf_counter()
            if offset == IRREGULAR:
                chunk = self._chunk_through_h5py(array, cell, encoding)
            else:
                chunk = filters.decode(data, encoding, size)
            self._times.decoding += time.perf_counter() - began
            yield chunk

    def _chunk_through_h5py(self, array: int, cell: int, encoding: Encoding) -> Bytes:
        corner, unit = self._chunks.corners(array, cell), picks(self._chunks.unit, array)
        shape = picks(self._source.shape, array)
        count = [
            min(one, extent - start) for start, one, extent in zip(corner, unit, shape, strict=True)
        ]
        values = self._array(array, encoding).box(corner, count, [1] * len(count))
        if count != unit:
            partial, values = values, np.zeros((*unit, *values.shape[len(unit) :]), values.dtype)
            values[tuple(map(slice, count))] = partial
        return _bytes_of(values)

    def _through_h5py(self, boxes: Boxes, encoding: Encoding, to: Destination) -> None:
        rank, itemsize = len(self._source.shape), encoding.dtype.itemsize
        for array, some in boxes.by(boxes.array):
            opened, size, count = self._array(array, encoding), len(some), some.count[:rank]
            table = (
                np.array([spread(one, size) for one in (*some.start[:rank], *count)])
                .reshape(-1, size)
                .T
            )
            if rank and not opened.virtual and all(equals(extent, 1) for extent in count):
                parts = [opened.points(table[:, :rank])]
            else:
                parts = [
                    opened.box(row[:rank], row[rank:], some.step[:rank]) for row in table.tolist()
                ]
            if encoding.variable:
                parts = [_handles_for(part, encoding, to) for part in parts]
            sizes = spread(columns.product(count) * itemsize, size)
            packed = msgspec.structs.replace(some, step=[1] * rank + some.step[rank:])
            strides = columns.strides(count, itemsize)
            moves = _moves(packed, np.cumsum(sizes) - sizes, [0] * rank, strides, encoding, to)
            buffers = list(map(_bytes_of, parts))
            moves.copy(np.concatenate(buffers) if len(buffers) > 1 else buffers[0], to.buffer)

    def _texts(
        self,
        boxes: Boxes,
        address: Column,
        strides: list[Column],
        encoding: Encoding,
        to: Destination,
    ) -> None:
        """An attribute's handles count within the catalog, and the batch's within `to.values`."""
        assert to.values is not None
        sizes = spread(columns.product(picks(self._source.shape, boxes.array)), len(boxes))
        owner, number = columns.expand(sizes)
        stored = self._source.values.view(HANDLE)[pick(address, owner) // HANDLE.itemsize + number]
        handles = np.arange(len(to.values), len(to.values) + len(stored))
        to.values.extend(self._source.texts[handle] for handle in stored.tolist())
        address = (np.cumsum(sizes) - sizes) * HANDLE.itemsize
        _moves(boxes, address, boxes.start, strides, encoding, to).copy(
            _bytes_of(handles), to.buffer
        )

    def _file(self, number: int) -> OpenFile:
        return self._handles.files.get(self._items.files[number], self._items.stamps[number])

    def _array(self, array: int, encoding: Encoding) -> OpenArray:
        source, items = self._source, self._items
        # Variable-length values never enter the block cache, so HDF5's own must serve them.
        size = (
            _REFERENCE * encoding.dtype.itemsize // HANDLE.itemsize
            if needs_chunk_cache(encoding)
            else 0
        )
        cache, chunk = (size * math.prod(picks(one, array)) for one in (source.shape, source.chunk))
        files = tuple((items.files[file], items.stamps[file]) for file in source.files_of(array))
        name = items.path_of(source, array)
        return self._handles.library.array(files, name, encoding.filters, cache + chunk, chunk)


_REFERENCE = 16
"""The bytes that a variable-length value takes in its chunk."""


def needs_chunk_cache(encoding: Encoding) -> bool:
    return encoding.variable and bool(encoding.filters)


def _moves(
    boxes: Boxes,
    address: Column,
    corner: Sequence[Column],
    strides: Sequence[Column],
    encoding: Encoding,
    to: Destination,
) -> Moves:
    """Boxes whose stored axes lie at `corner` and `strides` from `address` in some buffer."""
    rank = len(strides)
    if to.dtype is None:
        old = new = np.dtype((np.void, encoding.dtype.itemsize))
        offset = 0
    else:
        member, offset = encoding.member(to.column)
        old, new = member.base, to.dtype
        if member.shape:
            strides = [*strides, *columns.strides(member.shape, old.itemsize)]
    corner = [*corner[:rank], *boxes.start[rank:]]
    terms = [(address, 1), (offset, 1), *zip(corner, strides, strict=True)]
    stepped = [
        stride if step == 1 else stride * step
        for stride, step in zip(strides, boxes.step, strict=True)
    ]
    return plan_moves(terms, boxes.target, boxes.count, stepped, boxes.strides, old, new)


def _bytes_of(values: np.ndarray[Any, Any]) -> Bytes:
    return values.reshape(-1).view(np.uint8)


def _handles_for(objects: np.ndarray[Any, Any], encoding: Encoding, to: Destination) -> Indices:
    assert to.values is not None
    first = len(to.values)
    # What was never written can be left as the zero that the array began with.
    if encoding.text:
        to.values.extend(decode_text(value or b"") for value in objects.flat)
    else:
        # h5py gives the bytes in the file's order, and labels them as native whatever that is.
        empty = np.empty(0, encoding.vlen)
        to.values.extend(
            value.view(empty.dtype) if isinstance(value, np.ndarray) else empty
            for value in objects.flat
        )
    return np.arange(first, len(to.values))
