"""Makes the blocks of one source, and copies boxes out of them, in either tier.

Making a block is a read like any other, so a batch that does without one gets the same values.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import printable
from h5feed_server.cache.entries import Entries, Keep, Unreadable
from h5feed_server.catalog.model import Catalog
from h5feed_server.index.model import Encoding
from h5feed_server.ints import as_array, broadcast, collapse, pick, picks
from h5feed_server.kernels import library
from h5feed_server.plan.blocks import BlockGrid
from h5feed_server.plan.boxes import Boxes
from h5feed_server.read.changes import FileGuard
from h5feed_server.read.source import SourceReader
from h5feed_server.read.targets import Destination, copies_for
from h5feed_server.store import hdf5

_AT_ONCE, _AT_ONCE_FROM_URL = 8 << 20, 32 << 20
"""The bytes of blocks that a worker claims at a time. The second keeps a link busy."""
_TRIES = 3
"""A block that is found damaged so often in one read is left out."""


class BlockReader:
    """The producer and the reader of one source's blocks, for one client in one worker."""

    def __init__(
        self,
        catalog: Catalog,
        number: int,
        grid: BlockGrid,
        entries: Entries,
        files: SourceReader,
        guard: FileGuard,
    ) -> None:
        self.grid, self.entries = grid, entries
        self._items, self._source = catalog.items, catalog.sources[number]
        self._files, self._guard = files, guard
        mean = np.sum(np.diff(grid.first) * grid.full_size) // max(len(grid), 1)
        at_once = _AT_ONCE_FROM_URL if files.ranges.habits.remote else _AT_ONCE
        self.at_once = max(at_once // max(int(mean), 1), 1)

    def produce(self, numbers: Indices, keep: Keep) -> None:
        boxes, source = self.grid.boxes(numbers), self._source
        rows = broadcast(boxes.start[0], len(boxes))
        files = self._guard.files_of_arrays(source, boxes.array, rows, boxes.count[0])

        def fill(part: slice, buffer: Bytes, offsets: Indices) -> None:
            chosen = boxes.take(part)
            chosen.target = offsets
            with self._files.ranges.warmth.watching():
                self._files.read(chosen, Destination(buffer))
            self._guard.check(files)

        self._guard.check(files)
        try:
            if self._files.ranges.habits.remote:
                self._files.announce(boxes)
            keep(numbers, as_array(boxes.target), fill)
        except hdf5.FAULTS as error:
            place = self._items.place(source, pick(boxes.array, 0))
            raise Unreadable(f"{place} cannot be read: {printable(error)}") from None

    def read(self, boxes: Boxes, to: Destination) -> Iterator[Boxes]:
        """Copies what the blocks hold, and gives the boxes that are left. The task may pause."""
        source, grid = self._source, self.grid
        for number, alike in boxes.by(pick(source.encoding, boxes.array)):
            for cached, rest in alike.by(pick(grid.cost.cached, alike.array)):
                if not cached:
                    yield rest
                    continue
                pieces = grid.grid.split(rest)
                for _ in range(_TRIES):
                    absent, damaged = self._copy(pieces, source.encodings[number], to)
                    if absent is not None:
                        yield absent
                    if damaged is None:
                        break
                    pieces = damaged
                else:
                    yield pieces

    def _copy(
        self, pieces: Boxes, encoding: Encoding, to: Destination
    ) -> tuple[Boxes | None, Boxes | None]:
        """Returns the pieces whose blocks are absent, and those whose blocks were damaged."""
        grid, disk, arena = self.grid, self.entries.disk, self.entries.cache.arena
        blocks, within = grid.locate(pieces)
        addresses, on_disk = self.entries.obtain(blocks, self)
        self.entries.cache.task.pause_if_lacking()
        extents = picks(grid.grid.unit, pieces.array)
        if not grid.even:
            corner = [start - offset for start, offset in zip(pieces.start, within, strict=False)]
            extents = grid.extents(pieces.array, corner)
        strides = grid.strides(pieces.array, extents)
        if on_disk is None or addresses.max() >= 0:
            plan = copies_for(pieces, addresses, within, strides, encoding, to)
            library.copy(plan if on_disk is None else plan.take(addresses >= 0), arena, to.buffer)
        if on_disk is None:
            return None, None
        in_memory, saved, damaged = addresses >= 0, on_disk[:, 0] > 0, np.zeros(len(pieces), bool)
        if disk and saved.any():
            if np.any(pitch := disk.pitches(blocks)):
                strides[grid.lead] = collapse(np.where(pitch, pitch, strides[grid.lead]))
            which = slice(None) if saved.all() else saved
            plan = copies_for(pieces, 0, within, strides, encoding, to).take(which)
            damaged[which] = disk.copy(plan, blocks[which], on_disk[which], to.buffer)
        return _chosen(pieces, ~(in_memory | saved)), _chosen(pieces, damaged)


def _chosen(boxes: Boxes, mask: NDArray[np.bool_]) -> Boxes | None:
    return boxes.take(np.flatnonzero(mask)) if mask.any() else None
