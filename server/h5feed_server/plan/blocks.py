"""The blocks of a source: the units in which it is decoded and cached.

A block is a run of rows that whole chunks cover, laid out row by row. Along an axis where a crop
or `select` wants only a part, it is one chunk wide.
"""

import mmap
from collections.abc import Sequence

import msgspec
import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server import columns
from h5feed_server.catalog.identity import digest
from h5feed_server.catalog.model import Catalog, Field, Source
from h5feed_server.columns import Column, equals, largest, pick, picks, product, settled, spread
from h5feed_server.plan.boxes import Boxes
from h5feed_server.plan.cost import Cost
from h5feed_server.plan.grid import Grid
from h5feed_server.plan.samples import Spans

_ROWS_UP_TO, _WHOLE_UP_TO = 32 << 10, 4 << 20
"""Smaller runs are joined: tiny ones for the index's sake, those of one sample for the copy's."""

FRAME_SLACK = 17 / 16


def frame_sizes(sizes: Indices) -> Indices:
    """The memory that blocks take. Sizes come in steps, so that one's frame suits another."""
    grain = np.maximum(1 << np.maximum(np.frexp(sizes)[1].astype(np.int64) - 5, 0), mmap.PAGESIZE)
    result: Indices = -(-sizes // grain) * grain
    return result


class Blocks(msgspec.Struct, frozen=True):
    key: str
    """Equal for equal blocks of the same unchanged files, whichever dataset reads them."""
    grid: Grid
    shape: tuple[Column, ...]
    itemsize: Column
    lead: int
    """The axis that is outermost in a block."""
    by_rows: bool
    """Whether samples are runs along that axis, and not whole arrays."""
    first: Indices
    """Each array's first block, and then the number of blocks. Some arrays may have none."""
    strides: tuple[Column, ...]
    cost: Cost

    def __len__(self) -> int:
        return int(self.first[-1])

    def cached(self, boxes: Boxes) -> Boxes:
        wanted = pick(self.cost.cached, boxes.array)
        return (
            boxes if equals(wanted, 1) else boxes.take(np.flatnonzero(spread(wanted, len(boxes))))
        )

    def locate(self, pieces: Boxes) -> tuple[Indices, list[Column]]:
        """For boxes split along the grid: each one's block, and its corner in that block."""
        cell, within = self.grid.locate(pieces)
        if not equals(pieces.array, 0):
            cell = cell + pick(self.first, pieces.array)
        return spread(cell, len(pieces)), within

    def touched_by(self, boxes: Sequence[Boxes]) -> Indices:
        found = [self.locate(self.grid.split(self.cached(one)))[0] for one in boxes]
        return columns.distinct(np.concatenate(found))

    def boxes(self, blocks: Indices, addresses: Indices) -> Boxes:
        """What fills these blocks, given where they lie."""
        array: Column = 0 if len(self.first) == 2 else self.first.searchsorted(blocks, "right") - 1
        start = self.grid.corners(array, blocks - pick(self.first, array))
        extents = zip(start, picks(self.grid.unit, array), picks(self.shape, array), strict=True)
        count = [settled(np.minimum(unit, extent - corner)) for corner, unit, extent in extents]
        steps = [1] * len(start)
        return Boxes(array, start, count, steps, addresses, picks(self.strides, array))

    def sizes(self, blocks: Indices) -> Indices:
        boxes = self.boxes(blocks, blocks)
        return frame_sizes(spread(boxes.count[self.lead] * boxes.strides[self.lead], len(blocks)))

    @property
    def largest(self) -> int:
        return largest(self.grid.unit[self.lead] * self.strides[self.lead] * self.cost.cached)

    def bytes_under(self, catalog: Catalog, source: Source, spans: Spans) -> Indices:
        """The size of the blocks that each run of rows touches."""
        array = catalog.items.array_of(source, spans.item)
        units, shape = picks(self.grid.unit, array), picks(self.shape, array)
        touched = picks(self.cost.touched, array)
        widths = [
            chunks * unit if partial else extent
            for chunks, unit, extent, partial in zip(
                touched, units, shape, self.cost.partial, strict=True
            )
        ]
        if self.by_rows:
            unit = units[self.lead]
            stop = np.minimum(-(-spans.stop // unit) * unit, shape[self.lead])
            widths[self.lead] = stop - spans.start // unit * unit
        size = product(widths) * pick(self.itemsize * self.cost.cached, array)
        return spread(size, len(spans.item))


def blocks_of(
    catalog: Catalog, source: Source, fields: Sequence[Field], cost: Cost, parts: int = 1
) -> Blocks | None:
    """`parts` divides the rows of blocks that would be too large for the budget."""
    if equals(cost.cached, 0):
        return None
    row_axis = fields[0].row_axis
    by_rows = row_axis is not None and row_axis < len(source.shape)
    lead = row_axis if by_rows and row_axis else 0
    by_rows &= all(field.row_axis == lead for field in fields)
    whole = [np.maximum(extent, 1) for extent in source.shape]
    unit = [
        settled(np.minimum(chunk, extent) if partial or axis == lead else extent)
        for axis, (chunk, extent, partial) in enumerate(
            zip(source.chunk, whole, cost.partial, strict=True)
        )
    ]
    if parts > 1:
        unit[lead] = -(-unit[lead] // parts)
    elif not cost.partial[lead]:
        joined = (_ROWS_UP_TO if by_rows else _WHOLE_UP_TO) // (product(unit) * source.itemsize)
        unit[lead] = settled(np.minimum(unit[lead] * np.maximum(joined, 1), whole[lead]))
    grid = Grid.over(source.shape, unit)
    strides = columns.strides([unit[lead], *unit[:lead], *unit[lead + 1 :]], source.itemsize)
    strides.insert(lead, strides.pop(0))
    first = np.concatenate([[0], np.cumsum(spread(product(grid.cells) * cost.cached, source.size))])
    items = catalog.items
    read = np.unique(
        np.concatenate([np.ravel(source.opened), np.ravel(source.holder), *source.others.values()])
    )
    files = [(items.files[number], items.stamps[number]) for number in read]
    paths = [source.path, items.paths.data, items.paths.edges, source.opened]
    key = digest([ascii(files), paths, grid, lead, first])
    return Blocks(
        key, grid, source.shape, source.itemsize, lead, by_rows, first, tuple(strides), cost
    )
