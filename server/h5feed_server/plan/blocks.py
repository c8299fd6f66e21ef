"""The blocks of a source: the units in which it is decoded and cached.

A block is a run of rows that whole chunks cover, laid out row by row. Along an axis where a crop
or `select` wants only a part, it is one chunk wide.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
_LARGEST_TILE = 16 << 20
"""Larger blocks are cut into tiles side by side, so that many workers can make them together."""
_NARROWEST_BAND, _WIDEST_BAND = 256, 64 << 10
"""Tiles whose rows have so many bytes lie on disk as a band: row by row, across all of them."""


class Band(NamedTuple):
    """One tile's place in its band."""

    first: int
    """The band's first tile."""
    tiles: int
    number: int
    """Its own number among those."""
    offset: int
    """The bytes that the tiles before it take of a row."""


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
    cost: Cost
    chunk: tuple[Ints, ...]
    """What a block consists of."""
    even: bool
    """Whether no block is cut short by its array's end, except along `lead`."""
    pitch: Ints = 0
    """For each array, the bytes of a row of a band, or 0 where it has no bands."""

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
        found = [self.locate(self.grid.split(self.cached(of_field)))[0] for of_field in boxes]
        return ints.distinct(np.concatenate(found))

    def array_of(self, blocks: Indices) -> Ints:
        return 0 if len(self.first) == 2 else self.first.searchsorted(blocks, "right") - 1

    def extents(self, array: Ints, corner: Sequence[Ints]) -> list[Ints]:
        """The shapes of the blocks that begin at these corners."""
        axes = zip(corner, picks(self.grid.unit, array), picks(self.shape, array), strict=True)
        return [collapse(np.minimum(unit, extent - start)) for start, unit, extent in axes]

    def strides(self, array: Ints, extents: Sequence[Ints]) -> list[Ints]:
        """Those within blocks of these shapes."""
        lead, itemsize = self.lead, pick(self.itemsize, array)
        strides = ints.strides([1, *extents[:lead], *extents[lead + 1 :]], itemsize)
        strides.insert(lead, strides.pop(0))
        return strides

    def boxes(self, blocks: Indices) -> Boxes:
        """What fills these blocks. The targets are the blocks' sizes, until they have places."""
        array = self.array_of(blocks)
        start = self.grid.corners(array, blocks - pick(self.first, array))
        strides = self.strides(array, count := self.extents(array, start))
        sizes = broadcast(count[self.lead] * strides[self.lead], len(blocks))
        return Boxes(array, start, count, [1] * len(start), sizes, strides)

    def band_of(self, block: int) -> Band:
        boxes, lead = self.boxes(np.array([block])), self.lead
        array = pick(boxes.array, 0)
        cells, unit, shape = (
            picks(x, array) for x in (self.grid.cells, self.grid.unit, self.shape)
        )
        first, number, offset, before = block, 0, 0, pick(self.itemsize, array)
        others = [axis for axis in range(len(cells)) if axis != lead]
        for axis in others:
            corner = pick(boxes.start[axis], 0)
            first -= corner // unit[axis] * product(cells[axis + 1 :])
            number = number * cells[axis] + corner // unit[axis]
            offset += before * corner * product([shape[n] for n in others if n > axis])
            before *= pick(boxes.count[axis], 0)
        return Band(first, product(cells) // cells[lead], number, offset)

    @property
    def full_size(self) -> Ints:
        """For each array, the bytes of a block that is not cut short by the array's end."""
        return collapse(product(self.grid.unit) * self.itemsize)

    @property
    def largest(self) -> int:
        return largest(self.full_size * self.cost.cached)

    def tiled(self) -> "BlockGrid":
        """The same values in blocks that one task can make, as far as the chunks allow."""
        if self.largest <= _LARGEST_TILE:
            return self
        unit = list(self.grid.unit)
        for axis, chunk in enumerate(self.chunk):
            if axis != self.lead:
                tiles = -(-product(unit) * self.itemsize // _LARGEST_TILE)
                chunks = np.maximum(-(-unit[axis] // chunk) // tiles, 1)
                unit[axis] = collapse(np.minimum(chunks * chunk, unit[axis]))
        row, whole = (product(u) // u[self.lead] * self.itemsize for u in (unit, self.grid.unit))
        banded = (row < whole) & (row >= _NARROWEST_BAND) & (row < _WIDEST_BAND)
        pitch = collapse(whole * banded * (not any(self.cost.partial)))
        layout = _cut(self.shape, unit, self.lead, self.cost, len(self.first) - 1)
        return msgspec.structs.replace(self, **layout, pitch=pitch)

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
        [
            not encoding.compressed and encoding.route is not Route.CHUNKS
            for encoding in source.encodings
        ]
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
    layout = _cut(source.shape, unit, lead, cost, source.size)
    if rearranged:  # Blocks may be larger than chunks, and samples may leave many of them out.
        runs = all_runs(catalog)
        touched = bytes_touched(catalog, source, fields, layout["grid"], cost.cached, runs)
        cost = msgspec.structs.replace(cost, total=float(touched.sum()))
    return BlockGrid(
        shape=source.shape,
        itemsize=source.itemsize,
        lead=lead,
        by_rows=by_rows,
        cost=cost,
        chunk=source.chunk,
        **layout,
    )


def _cut(
    shape: Sequence[Ints], unit: Sequence[Ints], lead: int, cost: Cost, arrays: int
) -> dict[str, Any]:
    """The attributes of a `BlockGrid` that follow from the shape of its blocks."""
    grid = Grid.over(shape, unit)
    first = np.concatenate([[0], np.cumsum(broadcast(product(grid.cells) * cost.cached, arrays))])
    even = not any(np.any(shape[axis] % unit[axis]) for axis in range(len(unit)) if axis != lead)
    return {"grid": grid, "first": first, "even": even}
