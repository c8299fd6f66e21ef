"""The commonest read, planned once: each sample is one run of bytes, which is copied as it is.

Boxes give the same result. But planning them for each batch costs as much as copying 2 MB.
"""

from typing import Any

import msgspec

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.index.model import Route
from h5feed_server.ints import Ints, broadcast, collapse, equals, pick, product
from h5feed_server.plan.blocks import BlockGrid
from h5feed_server.plan.grid import Grid
from h5feed_server.plan.samples import Samples


class VerbatimField(msgspec.Struct, frozen=True):
    """A field whose samples are each one run of bytes in a file, a chunk or a block."""

    size: int
    """The bytes of a sample."""
    stride: int
    """The bytes from one stored row to the next."""
    by_row: bool
    corner: Ints
    """For each item, the stored row at which its part begins."""
    first: Ints
    """For each array, its first chunk or block. Without `unit`, its address in the file."""
    unit: Ints | None
    """For each array, the rows of a chunk or block."""

    def cells(self, array: Ints, samples: Samples) -> tuple[Indices, Ints]:
        """Each sample's chunk or block, and its row in that."""
        first, unit = pick(self.first, array), pick(self.unit, array)
        cell: Any = self._rows(samples)
        within = 0
        if not equals(unit, 1):
            # NumPy vectorises `//` by a single number, and not `divmod`.
            cell, within = cell // unit, cell
            within = within - cell * unit
        return broadcast(cell if equals(first, 0) else cell + first, len(samples)), within

    def within(self, addresses: Indices, row: Ints) -> Indices:
        """Where samples begin, given the addresses of their chunks or blocks and their rows."""
        return addresses if equals(row, 0) else addresses + row * self.stride

    def origins(self, array: Ints, samples: Samples) -> tuple[int, int, Indices]:
        """For contiguous arrays: a base, a scale and each sample's multiple of that."""
        address, row = pick(self.first, array), self._rows(samples)
        if type(address) is int:
            return address, self.stride, broadcast(row, len(samples))
        return 0, 1, address if equals(row, 0) else address + row * self.stride

    def _rows(self, samples: Samples) -> Ints:
        row = samples.row if self.by_row else 0
        return row if equals(self.corner, 0) else row + pick(self.corner, samples.item)


def verbatim_of(
    catalog: Catalog, field: ResolvedField, blocks: BlockGrid | None
) -> VerbatimField | None:
    """Where a source has blocks, the result says where samples lie in those."""
    source, items = catalog.sources[field.source], catalog.items
    # Samples differ in where they lie along this axis, and along those before it.
    last = max([*field.corner, field.row_axis or 0])
    if not _is_verbatim(catalog, field, last):
        return None
    counts = [cut.count for cut in field.cuts[: len(source.shape)]]
    stride = product(counts[last + 1 :]) * source.encodings[0].dtype.itemsize
    corner = 0
    for axis in range(last + 1) if field.corner else ():
        corner = corner * items.per_item(source, source.shape[axis]) + field.corner.get(axis, 0)
    rows = stride * counts[last], stride, field.row_axis is not None, collapse(corner)
    route = source.encodings[0].route
    if route is Route.CONTIGUOUS and not blocks:
        return VerbatimField(*rows, source.address, None)
    if blocks and not blocks.lead and equals(blocks.cost.cached, 1):
        grid, first = blocks.grid, blocks.first if source.size > 1 else 0
    elif route is Route.CHUNKS and not blocks:
        grid, first = Grid.over(source.shape, source.chunk), source.address
    else:
        return None
    whole_rows = not last and all(map(_equal_ints, grid.unit[1:], source.shape[1:]))
    within_one = equals(grid.cells[0], 1) or counts[0] == 1
    return VerbatimField(*rows, first, grid.unit[0]) if whole_rows and within_one else None


def _is_verbatim(catalog: Catalog, field: ResolvedField, last: int) -> bool:
    """Whether a sample is whole elements that follow each other, in the stored type.

    A converted field counts, since its elements are read as they are stored.
    """
    source, config = catalog.sources[field.source], catalog.config
    if field.ragged or field.variable or field.sparse or field.column or field.crop_axes:
        return False
    if any(config.window_pad) or config.window_across or len(source.encodings) > 1:
        return False
    if not field.converted and source.encodings[0].dtype.base != field.dtype:
        return False
    lengths = list(field.extents)
    if field.row_axis is not None:
        lengths[field.row_axis] = config.window or 1
    uncut = all(
        cut.entries is None
        and cut.step == 1
        and equals(cut.start, 0)
        and _equal_ints(cut.count, length)
        for cut, length in zip(field.cuts, lengths, strict=True)
    )
    indexed = all(axis not in field.axes and axis in field.corner for axis in range(last))
    in_order = indexed and field.row_axis in (None, last)
    return uncut and in_order and last < len(source.shape) and all(field.shape)


def _equal_ints(one: Ints, other: Ints) -> bool:
    return type(other) is int and equals(one, other)
