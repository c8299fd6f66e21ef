"""The blocks of a source: the units in which it is decoded and cached.

A block is a run of rows that whole chunks cover, laid out row by row. Along an axis where a crop
or `select` wants only a part, it is one chunk wide.
"""

import functools
import mmap
from collections.abc import Sequence

import msgspec
import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server import ints
from h5feed_server.catalog.model import Catalog, ResolvedField, Source
from h5feed_server.index.model import Route
from h5feed_server.ints import Ints, broadcast, collapse, equals, largest, pick, picks, product
from h5feed_server.plan.boxes import Boxes
from h5feed_server.plan.cost import Cost, bytes_touched, cost_of, lead_axis
from h5feed_server.plan.grid import Grid
from h5feed_server.plan.samples import RowRuns, all_runs

_ROWS_UP_TO, _WHOLE_UP_TO = 32 << 10, 4 << 20
"""Runs of rows are joined up to these sizes: the first keeps the block table small, and the second
keeps a sample that is a whole array from being copied in many pieces."""

LARGE_READ = 1 << 20
"""The least that storage should be asked for at a time, where each request is slow."""
TASK_BYTES = 8 << 20
"""The blocks that one task produces. A larger block is produced in portions of about this size."""
_MOST_PORTIONS = 256

SIZE_SLACK = 17 / 16
"""The most by which `rounded_sizes` rounds a large block up."""


def rounded_sizes(sizes: Indices) -> Indices:
    """The memory that blocks take. Sizes come in steps, so that one block's place suits another."""
    grain = np.maximum(1 << np.maximum(np.frexp(sizes)[1].astype(np.int64) - 5, 0), mmap.PAGESIZE)
    result: Indices = -(-sizes // grain) * grain
    return result


class BlockGrid(msgspec.Struct, frozen=True):
    """How the arrays of one source are cut into blocks."""

    grid: Grid
    shape: tuple[Ints, ...]
    itemsize: Ints
    lead: int
    """The axis that is outermost in a block."""
    by_rows: bool
    """Whether samples are runs along that axis, and not whole arrays."""
    first: Indices
    """Each array's first block, and then the number of blocks. Some arrays may have none."""
    strides: tuple[Ints, ...]
    cost: Cost
    full_size: Ints
    """For each array, the bytes of a block that is not cut short by the array's end."""
    portions: Ints
    """For each array, the tasks that produce one of its blocks together."""

    def __len__(self) -> int:
        return int(self.first[-1])

    def cached(self, boxes: Boxes) -> Boxes:
        wanted = pick(self.cost.cached, boxes.array)
        return (
            boxes
            if equals(wanted, 1)
            else boxes.take(np.flatnonzero(broadcast(wanted, len(boxes))))
        )

    def locate(self, pieces: Boxes) -> tuple[Indices, list[Ints]]:
        """For boxes split along the grid: each one's block, and its corner in that block."""
        cell, within = self.grid.locate(pieces)
        if not equals(pieces.array, 0):
            cell = cell + pick(self.first, pieces.array)
        return broadcast(cell, len(pieces)), within

    def touched_by(self, boxes: Sequence[Boxes]) -> Indices:
        found = [self.locate(self.grid.split(self.cached(one)))[0] for one in boxes]
        return ints.distinct(np.concatenate(found))

    def array_of(self, blocks: Indices) -> Ints:
        return 0 if len(self.first) == 2 else self.first.searchsorted(blocks, "right") - 1

    def boxes(self, blocks: Indices, addresses: Indices) -> Boxes:
        """What fills these blocks, given where they lie."""
        array = self.array_of(blocks)
        start = self.grid.corners(array, blocks - pick(self.first, array))
        extents = zip(start, picks(self.grid.unit, array), picks(self.shape, array), strict=True)
        count = [collapse(np.minimum(unit, extent - corner)) for corner, unit, extent in extents]
        steps = [1] * len(start)
        return Boxes(array, start, count, steps, addresses, picks(self.strides, array))

    def sizes(self, blocks: Indices) -> Indices:
        boxes = self.boxes(blocks, blocks)
        return rounded_sizes(
            broadcast(boxes.count[self.lead] * boxes.strides[self.lead], len(blocks))
        )

    @property
    def largest(self) -> int:
        return largest(self.full_size * self.cost.cached)

    def bytes_under(self, catalog: Catalog, source: Source, runs: RowRuns) -> Indices:
        """The size of the blocks that each run of rows touches."""
        array = catalog.items.array_of(source, runs.item)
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
            stop = np.minimum(-(-runs.stop // unit) * unit, shape[self.lead])
            widths[self.lead] = stop - runs.start // unit * unit
        size = product(widths) * pick(self.itemsize, array) * pick(self.cost.cached, array)
        return broadcast(size, len(runs.item))


def large_blocks_of(
    catalog: Catalog, source: Source, fields: Sequence[ResolvedField], parts: int = 1
) -> BlockGrid | None:
    """Blocks of every array, compressed or not, each of which storage can give in large reads."""
    if not source.shape:
        return None
    # An array without chunks is taken to have them: the largest boxes that are one run of bytes.
    unchunked = source.by_encoding(
        [not one.compressed and one.route is not Route.CHUNKS for one in source.encodings]
    )
    strides = ints.strides(source.shape, source.itemsize)
    chunk = tuple(
        collapse(np.where(unchunked, np.clip(LARGE_READ // np.maximum(stride, 1), 1, unit), unit))
        for stride, unit in zip(strides, source.chunk, strict=True)
    )
    tiled = msgspec.structs.replace(source, chunk=chunk)
    return blocks_of(
        catalog, tiled, fields, cost_of(catalog, tiled, fields, keep_all=True), parts, LARGE_READ
    )


def blocks_of(
    catalog: Catalog,
    source: Source,
    fields: Sequence[ResolvedField],
    cost: Cost,
    parts: int = 1,
    least: int = 0,
) -> BlockGrid | None:
    """`parts` divides the rows of blocks that would not fit the budget.

    Runs of rows are joined up to `least` bytes, where that is more than the usual bound.
    """
    if equals(cost.cached, 0):
        return None
    row_axis = fields[0].row_axis
    by_rows = row_axis is not None and row_axis < len(source.shape)
    lead, rearranged = (
        lead_axis(fields[0], len(source.shape)),
        catalog.is_rearranged(fields[0].source),
    )
    by_rows &= all(field.row_axis == lead for field in fields)
    shared = any(field.corner or field.runs for field in fields)
    whole = [np.maximum(extent, 1) for extent in source.shape]
    unit = [
        collapse(np.minimum(chunk, extent) if partial or axis == lead else extent)
        for axis, (chunk, extent, partial) in enumerate(
            zip(source.chunk, whole, cost.partial, strict=True)
        )
    ]
    if parts > 1:
        unit[lead] = -(-unit[lead] // parts)
    elif not cost.partial[lead]:
        joined = max(_ROWS_UP_TO if by_rows or shared else _WHOLE_UP_TO, least) // (
            product(unit) * source.itemsize
        )
        unit[lead] = collapse(np.minimum(unit[lead] * np.maximum(joined, 1), whole[lead]))
    grid = Grid.over(source.shape, unit)
    if rearranged:  # Blocks may be larger than chunks, and samples may leave many of them out.
        touched = bytes_touched(catalog, source, fields, grid, cost.cached, all_runs(catalog))
        cost = msgspec.structs.replace(cost, total=float(touched.sum()))
    strides = ints.strides([unit[lead], *unit[:lead], *unit[lead + 1 :]], source.itemsize)
    strides.insert(lead, strides.pop(0))
    first = np.concatenate(
        [[0], np.cumsum(broadcast(product(grid.cells) * cost.cached, source.size))]
    )
    size = collapse(unit[lead] * strides[lead])
    chunks = [-(-extent // chunk) for extent, chunk in zip(unit, source.chunk, strict=True)]
    divisible = functools.reduce(np.maximum, chunks)
    portions = collapse(np.minimum(np.minimum(-(-size // TASK_BYTES), divisible), _MOST_PORTIONS))
    return BlockGrid(
        grid,
        source.shape,
        source.itemsize,
        lead,
        by_rows,
        first,
        tuple(strides),
        cost,
        size,
        portions,
    )
