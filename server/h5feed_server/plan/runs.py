"""The commonest read, planned once: each sample is one run of bytes, which is copied as it is.

Boxes give the same result. But planning them for each batch costs as much as copying 2 MB.
"""

from typing import Any

import msgspec

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog, Field, Route
from h5feed_server.columns import Column, equals, pick, product, spread
from h5feed_server.plan.blocks import Blocks
from h5feed_server.plan.grid import Grid
from h5feed_server.plan.samples import Samples


class Runs(msgspec.Struct, frozen=True):
    size: int
    stride: int
    """The bytes from one row to the next, or 0 for a field without rows."""
    first: Column
    """For each array, its first chunk or block. Without `unit`, its address in the file."""
    unit: Column | None
    """For each array, the rows of a chunk or block."""

    def cells(self, array: Column, samples: Samples) -> tuple[Indices, Column]:
        """Each sample's chunk or block, and its row in that."""
        first, unit = pick(self.first, array), pick(self.unit, array)
        cell: Any = samples.row if self.stride else 0
        within = 0
        if not equals(unit, 1):
            cell, within = divmod(cell, unit)
        return spread(cell if equals(first, 0) else cell + first, len(samples)), within

    def origins(self, array: Column, samples: Samples) -> tuple[int, int, Indices]:
        """For contiguous arrays: a base, a scale and each sample's multiple of that."""
        address, row = pick(self.first, array), samples.row if self.stride else 0
        if type(address) is int:
            return address, self.stride, spread(row, len(samples))
        return 0, 1, address if equals(row, 0) else address + row * self.stride


def runs_of(catalog: Catalog, field: Field, chunks: Grid, blocks: Blocks | None) -> Runs | None:
    """Where a source has blocks, the runs are those in the cache."""
    source, window = catalog.sources[field.source], catalog.config.window or 1
    if not _is_verbatim(catalog, field):
        return None
    size = product(field.shape) * field.dtype.itemsize
    stride = 0 if field.row_axis is None else size // window
    route = source.encodings[0].route
    if route is Route.CONTIGUOUS and not blocks:
        return Runs(size, stride, source.address, None)
    if blocks and not blocks.lead and equals(blocks.cost.cached, 1):
        grid, first = blocks.grid, blocks.first if source.size > 1 else 0
    elif route is Route.CHUNKS and not blocks:
        grid, first = chunks, source.address
    else:
        return None
    whole_rows = all(map(_equal_ints, grid.unit[1:], source.shape[1:]))
    within_one = equals(grid.cells[0], 1) or (stride and window == 1)
    return Runs(size, stride, first, grid.unit[0]) if whole_rows and within_one else None


def _is_verbatim(catalog: Catalog, field: Field) -> bool:
    """Whether a sample is whole rows of its array, or the whole array, in the stored type."""
    source, config = catalog.sources[field.source], catalog.config
    if field.ragged or field.variable or field.column or field.crop_axes or any(config.window_pad):
        return False
    if len(source.encodings) > 1 or source.encodings[0].dtype.base != field.dtype:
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
    return uncut and bool(source.shape) and not field.row_axis and all(field.shape)


def _equal_ints(one: Column, other: Column) -> bool:
    return type(other) is int and equals(one, other)
