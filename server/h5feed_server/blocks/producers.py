"""Makes blocks: loads them from `cache_dir` where they are there, and else copies or decodes them.

The reading itself is `SourceReader`'s, which writes to any buffer. So a block and a batch that does
without one are made by the same code.
"""

import contextlib
from typing import NamedTuple

import msgspec
import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_server import ints
from h5feed_server.blocks.disk import BlockFile, BlockFiles, SourceFiles
from h5feed_server.ints import Ints, broadcast, pick
from h5feed_server.plan.boxes import Boxes, as_array
from h5feed_server.read.copies import BYTE, CopyPlan, plan_copies
from h5feed_server.read.dataset import DatasetReader, Portion, watching
from h5feed_server.read.targets import Destination
from h5feed_server.usage import meter


class _Entry(NamedTuple):
    """One portion of one block, on its way between a scratch buffer and its file."""

    segment: int
    number: int
    plan: CopyPlan
    """From the file to `data`."""
    data: Bytes


class BlockProducer:
    """Makes the blocks of one source, in one worker."""

    def __init__(self, reader: DatasetReader, source: int, files: BlockFiles | None) -> None:
        self._guard, self._reader = reader.guard, reader.sources[source]
        self._source, kept = reader.plan.catalog.sources[source], reader.plan.kept[source]
        self._grid = kept.blocks
        self._files = SourceFiles(files, kept.segments, kept.disk) if files and kept.disk else None

    def announce(self, blocks: Indices, portion: Portion) -> None:
        """Begins to read what a task that is yet to run will need."""
        if self._files:
            segment, _, entries = self._files.locate(self._grid, blocks)
            places = zip(
                broadcast(segment, len(blocks)).tolist(), entries + portion.number, strict=True
            )
            blocks = blocks[[not self._is_saved(*place) for place in places]]
        if len(blocks):
            self._reader.announce(self._reader.portion(self._grid.boxes(blocks, blocks), *portion))

    def produce(
        self, blocks: Indices, addresses: Indices, portion: Portion, arena: Bytes | None
    ) -> bool:
        """Without an arena the blocks are wanted on disk. Returns False if they found no room.

        Where this raises, nothing is kept, and each batch meets the cause by itself.
        """
        boxes = self._reader.portion(self._grid.boxes(blocks, addresses), *portion)
        if not len(boxes):
            return self._files is None or self._save_empty(blocks, portion)
        if not self._files:
            assert arena is not None
            self._read(boxes, arena)
            return True
        # A checksum is of a box's own elements, so the boxes lie densely in a scratch buffer.
        dense, sizes = self._packed(boxes)
        scratch = np.empty(int(sizes.sum()), np.uint8)
        segment, offsets, numbers = self._files.locate(self._grid, blocks)
        from_file = self._between(boxes, as_array(boxes.target) - addresses + offsets, dense, 0)
        table = np.stack([broadcast(segment, len(blocks)), numbers, as_array(dense.target), sizes])
        entries = [
            _Entry(
                file,
                number + portion.number,
                from_file.take(slice(at, at + 1)),
                scratch[start : start + size],
            )
            for at, (file, number, start, size) in enumerate(table.T.tolist())
        ]
        missing = [at for at, entry in enumerate(entries) if not self._load(entry)]
        meter.now.disk_hits += len(entries) - len(missing)
        meter.now.disk_misses += len(missing)
        with_room = [at for at in missing if self._reserve(entries[at])]
        if arena is None and not with_room:
            return not missing
        if missing:
            self._read(dense.take(np.array(missing)), scratch)
        saved = sum(self._save(entries[at]) for at in with_room)
        if arena is not None:
            self._between(dense, as_array(dense.target), boxes, boxes.target).copy(scratch, arena)
        return arena is not None or saved == len(missing)

    def _read(self, boxes: Boxes, buffer: Bytes) -> None:
        rows = broadcast(boxes.start[0], len(boxes))
        files = self._guard.files_of_arrays(self._source, boxes.array, rows, boxes.count[0])
        self._guard.check(files)
        with watching(self._reader.ranges.warmth):
            self._reader.read(boxes, Destination(buffer))
        self._guard.check(files)

    def _packed(self, boxes: Boxes) -> tuple[Boxes, Indices]:
        """The same boxes, one after another without gaps, and their sizes."""
        lead, itemsize = self._grid.lead, pick(self._grid.itemsize, boxes.array)
        count = boxes.count
        strides = ints.strides([count[lead], *count[:lead], *count[lead + 1 :]], itemsize)
        strides.insert(lead, strides.pop(0))
        sizes = broadcast(ints.product(count) * itemsize, len(boxes))
        return msgspec.structs.replace(
            boxes, target=np.cumsum(sizes) - sizes, strides=strides
        ), sizes

    def _between(self, source: Boxes, origins: Indices, to: Boxes, targets: Ints) -> CopyPlan:
        """The copies from one placing of some boxes to another."""
        count = [*source.count, pick(self._grid.itemsize, source.array)]
        target = broadcast(targets, len(source)) if type(targets) is int else targets
        return plan_copies(
            [(origins, 1)], target, count, [*source.strides, 1], [*to.strides, 1], BYTE, BYTE
        )

    def _file(self, segment: int) -> BlockFile:
        assert self._files
        return self._files[segment]

    def _is_saved(self, segment: int, entry: int) -> bool:
        with contextlib.suppress(OSError):
            return self._file(segment).has(np.array([entry]))
        return False

    def _load(self, entry: _Entry) -> bool:
        with contextlib.suppress(OSError):
            return self._file(entry.segment).load(entry.number, entry.plan, entry.data)
        return False

    def _reserve(self, entry: _Entry) -> bool:
        with contextlib.suppress(OSError):
            self._file(entry.segment).reserve(entry.number, len(entry.data))
            return True
        return False

    def _save(self, entry: _Entry) -> bool:
        with contextlib.suppress(OSError):
            self._file(entry.segment).save(entry.number, entry.plan, entry.data)
            return True
        return False

    def _save_empty(self, blocks: Indices, portion: Portion) -> bool:
        """An array's last block may have fewer chunks than portions. Its entries must all exist."""
        assert self._files
        segment, offsets, numbers = self._files.locate(self._grid, blocks)
        nothing = CopyPlan(0, 1, offsets, range(1), [], [], [], 0, None)
        entry = _Entry(
            pick(segment, 0), int(numbers[0]) + portion.number, nothing, np.empty(0, np.uint8)
        )
        return self._save(entry)
