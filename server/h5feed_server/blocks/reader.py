"""Copies boxes out of blocks, in either tier."""

import abc
import contextlib
from collections.abc import Iterator

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_server.blocks.disk import BlockFile, CacheLost, SourceFiles
from h5feed_server.catalog.model import Source
from h5feed_server.ints import Ints, broadcast, expand, groups, largest, pick, picks
from h5feed_server.plan.blocks import BlockGrid
from h5feed_server.plan.boxes import Boxes, Offsets
from h5feed_server.plan.samples import Samples
from h5feed_server.plan.segments import BlockIds
from h5feed_server.plan.verbatim import VerbatimField
from h5feed_server.read.copies import CopyPlan
from h5feed_server.read.in_place import RangeReader, ReadHabits
from h5feed_server.read.targets import Destination, copies_for
from h5feed_server.store.warmth import Warmth


class BlockReader(abc.ABC):
    """Reads one source's blocks for one worker. Those that a task needs are pinned for it."""

    warmth: Warmth | None = None

    def __init__(self, source: Source, blocks: BlockGrid) -> None:
        self.absent: Indices | None = None
        """The blocks that the present task must do without."""
        self.leased: Indices | None = None
        """The only blocks that the present task may read, where it was not checked against them."""
        self._source, self._blocks = source, blocks

    @property
    def complete(self) -> bool:
        """Whether the present task needs nothing from the files."""
        return self.absent is None and type(self._blocks.cost.cached) is int

    def read(self, boxes: Boxes, to: Destination) -> Iterator[Boxes]:
        """Copies what the blocks hold, and gives the boxes that are left."""
        source, grid = self._source, self._blocks
        for number, alike in boxes.by(pick(source.encoding, boxes.array)) if len(boxes) else ():
            for cached, some in alike.by(pick(grid.cost.cached, alike.array)):
                pieces = grid.grid.split(some) if cached else None
                if pieces and self.absent is not None:
                    absent = np.isin(grid.locate(pieces)[0], self.absent)
                    if absent.all():
                        pieces = None
                    elif absent.any():
                        yield pieces.take(absent)
                        pieces = pieces.take(~absent)
                if pieces is None:
                    yield some
                    continue
                blocks, within = grid.locate(pieces)
                self._check_leased(blocks)
                strides, encoding = picks(grid.strides, pieces.array), source.encodings[number]
                plan = copies_for(pieces, self._addresses(blocks), within, strides, encoding, to)
                self._copy(plan, blocks, to.buffer)

    def read_verbatim(
        self, field: VerbatimField, array: Ints, samples: Samples, targets: Offsets, buffer: Bytes
    ) -> None:
        blocks, row = field.cells(array, samples)
        self._check_leased(blocks)
        origins = field.within(self._addresses(blocks), row)
        self._copy(CopyPlan(0, 1, origins, targets, [], [], [], field.size, None), blocks, buffer)

    def _check_leased(self, blocks: Indices) -> None:
        if self.leased is not None:
            pinned = np.zeros(len(self._blocks), bool)
            pinned[self.leased] = True
            if not pinned[blocks].all():
                raise CacheLost

    @abc.abstractmethod
    def _addresses(self, blocks: Indices) -> Indices:
        """Where each block begins."""

    @abc.abstractmethod
    def _copy(self, plan: CopyPlan, blocks: Indices, buffer: Bytes) -> None:
        """Carries out a plan whose boxes lie in these blocks."""


class MemoryBlocks(BlockReader):
    """Reads from the arena, by the table of addresses that the dispatcher publishes."""

    def __init__(
        self, source: Source, blocks: BlockGrid, ids: BlockIds, arena: Bytes, addresses: Indices
    ) -> None:
        super().__init__(source, blocks)
        self._ids, self._arena, self._table = ids, arena, addresses

    def _addresses(self, blocks: Indices) -> Indices:
        return self._table[self._ids.of(blocks)]

    def _copy(self, plan: CopyPlan, blocks: Indices, buffer: Bytes) -> None:
        plan.joined()[0].copy(self._arena, buffer)


class DiskBlocks(BlockReader):
    """Reads from `cache_dir` as from any contiguous array. Raises CacheLost where it cannot."""

    def __init__(self, source: Source, blocks: BlockGrid, files: SourceFiles) -> None:
        super().__init__(source, blocks)
        self._files = files
        self._open: dict[int, BlockFile] = {}
        habits = ReadHabits(keep_mappings=len(files.segments) <= files.files.allowance)
        self._ranges = RangeReader(self._open.__getitem__, habits)
        self.warmth = self._ranges.warmth

    def _addresses(self, blocks: Indices) -> Indices:
        return self._files.locate(self._blocks, blocks)[1]

    def _copy(self, plan: CopyPlan, blocks: Indices, buffer: Bytes) -> None:
        segment, _, entries = self._files.locate(self._blocks, blocks)
        portions = pick(self._blocks.portions, self._blocks.array_of(blocks))
        by_file = [np.arange(len(blocks))] if type(segment) is int else list(groups([segment]))
        step = self._files.files.allowance
        with contextlib.suppress(OSError):
            for first in range(0, len(by_file), step):
                some = by_file[first : first + step]
                for which in some:
                    number = pick(segment, int(which[0]))
                    self._open[number] = file = self._files[number]
                    if not file.has(_all_portions(entries[which], pick(portions, which))):
                        raise CacheLost
                which = np.concatenate(some)
                whole = len(by_file) == 1
                self._ranges.copy(plan if whole else plan.take(which), pick(segment, which), buffer)
                intact = all(file.intact for file in self._open.values())
                self._open.clear()
                if not intact:
                    raise CacheLost
            return
        raise CacheLost


def _all_portions(entries: Indices, portions: Ints) -> Indices:
    if largest(portions) == 1:
        return entries
    entries, first = np.unique(entries, return_index=True)
    owner, number = expand(broadcast(pick(portions, first), len(entries)))
    return entries[owner] + number
