"""What reading a source costs: the bytes decoded for each byte wanted, from shapes alone."""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog, Cut, ResolvedField, Source
from h5feed_server.ints import (
    Ints,
    as_array,
    broadcast,
    collapse,
    distinct,
    equals,
    pick,
    picks,
    product,
    volume,
)
from h5feed_server.plan.boxes import boxes_covering
from h5feed_server.plan.grid import Grid
from h5feed_server.plan.samples import RowRuns, all_runs

CHEAP = 2.5
"""Reading samples one by one is cheap while it decodes at most this many times what it must."""

_SCATTERED_PIECES, _SCATTERED_BYTES = 16, 2048
"""So many pieces this small waste most of each page read, though nothing is decoded."""


class Cost(msgspec.Struct, frozen=True):
    """One source's bytes over a whole epoch."""

    wanted: float
    alone: float
    """The bytes decoded if each sample is read by itself."""
    total: float
    """The bytes decoded if each chunk is decoded once. What is read in place does not count."""
    pieces: float
    """The most chunks that one sample touches."""
    cached: Ints
    """For each array, whether it is worth keeping decoded."""
    touched: tuple[Ints, ...]
    """For each array, the chunks along each axis that any sample touches."""
    partial: tuple[bool, ...]
    """For each axis, whether a crop or `select` leaves chunks out."""

    @property
    def least(self) -> float:
        return max(self.wanted, self.total)

    @property
    def costly(self) -> bool:
        return self.alone > CHEAP * self.least


def cost_of(
    catalog: Catalog, source: Source, fields: Sequence[ResolvedField], keep_all: bool = False
) -> Cost:
    """`fields` are all that read this source. `keep_all` counts uncompressed chunks as decoded."""
    items, samples = catalog.items, np.diff(catalog.bounds).astype(float)
    axes = range(len(source.shape))
    # Until they are summed or taken by array, all columns here have an entry for each item.
    shape, chunk = (
        [items.per_item(source, n) for n in extents] for extents in (source.shape, source.chunk)
    )
    itemsize = items.per_item(source, source.itemsize)
    cells = [-(-shape[axis] // chunk[axis]) for axis in axes]
    by_any = [
        [_by_any_sample(field, axis, chunk[axis], shape[axis], cells[axis]) for field in fields]
        for axis in axes
    ]
    touched = [functools.reduce(np.maximum, by_any[axis]) for axis in axes]
    by_one: list[Ints] = [0] * len(axes)
    for axis in axes:
        for field, most in zip(fields, by_any[axis], strict=True):
            chunks = _by_one_sample(catalog, field, axis, chunk[axis], most)
            by_one[axis] = np.maximum(by_one[axis], chunks)

    def by_array(column: Any) -> Ints:
        """The largest value among each array's items."""
        if not np.ndim(column) or (items.match is None and not source.per_file):
            return collapse(column)
        result = np.zeros(source.size, np.int64)
        array = broadcast(items.array_of(source, np.arange(len(items))), len(items))
        np.maximum.at(result, array, column.astype(np.int64))
        return collapse(result)

    def bytes_in(chunks: Sequence[Ints], of: Source | None = None) -> Any:
        """For each item, or else for each array of a source."""
        extents = zip(chunks, *((of.chunk, of.shape) if of else (chunk, shape)), strict=True)
        counts = [np.minimum(1.0 * n * unit, most) for n, unit, most in extents]
        return volume(counts) * (of.itemsize if of else itemsize)

    pieces = volume(by_one)
    wanted = sum(_wanted(source, field) for field in fields)
    scattered = (pieces >= _SCATTERED_PIECES) & (wanted < pieces * _SCATTERED_BYTES)
    decoded = source.by_encoding([keep_all or encoding.compressed for encoding in source.encodings])
    fixed = source.by_encoding([not encoding.variable for encoding in source.encodings])
    cached = collapse((decoded | by_array(scattered)) & fixed)
    alone = np.where(items.per_item(source, cached), bytes_in(by_one), wanted)
    of_arrays = tuple(map(by_array, touched))
    total = by_array(samples > 0) * np.where(cached, bytes_in(of_arrays, source), 0)
    if catalog.is_rearranged(fields[0].source) and not equals(cached, 0):
        grid = Grid.over(source.shape, source.chunk)
        total = bytes_touched(catalog, source, fields, grid, cached, all_runs(catalog))
    else:
        total = np.broadcast_to(total, source.size)
    lead = lead_axis(fields[0], len(axes))
    return Cost(
        wanted=float((samples * wanted).sum()),
        alone=float((samples * alone).sum()),
        total=float(total.sum()),
        pieces=float(np.max(pieces)),
        cached=cached,
        touched=of_arrays,
        partial=tuple(
            all(axis in field.crop_axes and not _is_run(field, axis) for field in fields)
            or (axis != lead and all(axis in field.corner for field in fields))
            or bool(np.any(touched[axis] < cells[axis]))
            for axis in axes
        ),
    )


def lead_axis(field: ResolvedField, rank: int) -> int:
    """The stored axis along which one sample follows another."""
    axis = field.runs.axis if field.runs else field.row_axis
    axis = max(field.corner, default=0) if axis is None and len(field.corner) == 1 else axis
    return axis if axis is not None and axis < rank else 0


def bytes_touched(
    catalog: Catalog,
    source: Source,
    fields: Sequence[ResolvedField],
    grid: Grid,
    cached: Ints,
    runs: RowRuns,
) -> Indices:
    """For each range of samples, the bytes of the cells that it touches, each counted once."""
    counts = broadcast(product(grid.cells), source.size)
    first, found = np.cumsum(counts) - counts, []
    for field in fields:
        boxes = boxes_covering(catalog, field, runs)
        pieces = grid.split(boxes.take(broadcast(pick(cached, boxes.array), len(boxes)) > 0))
        cell = first[pieces.array] + grid.locate(pieces)[0]
        found.append(runs.range[as_array(pieces.target)] * counts.sum() + cell)
    owner, cell = np.divmod(distinct(np.concatenate(found)), max(counts.sum(), 1))
    array = first.searchsorted(cell, "right") - 1
    corners = grid.corners(array, cell - first[array])
    extents = zip(corners, picks(grid.unit, array), picks(source.shape, array), strict=True)
    elements = product([np.minimum(unit, extent - corner) for corner, unit, extent in extents])
    sizes = broadcast(collapse(elements * pick(source.itemsize, array)), len(owner))
    return np.bincount(owner, sizes, runs.range[-1] + 1).astype(np.int64)


def _wanted(source: Source, field: ResolvedField) -> Any:
    """For each item, the stored bytes of one sample."""
    column = field.members[0] if field.members else field.column
    having = (form for form in source.encodings if column in (None, *(form.dtype.names or ())))
    stored = next(having).member(column)[0]
    size = volume(field.shape) * stored.base.itemsize
    return size * field.runs.mean if field.runs else size


def _is_run(field: ResolvedField, axis: int) -> bool:
    return field.runs is not None and field.runs.axis == axis


def _by_any_sample(field: ResolvedField, axis: int, unit: Ints, extent: Ints, cells: Ints) -> Ints:
    if axis == field.row_axis or axis in field.corner or _is_run(field, axis):
        return cells
    return np.minimum(_chunks_in(field.cuts[axis], unit, extent), cells)


def _chunks_in(cut: Cut, unit: Ints, extent: Ints) -> Ints:
    if cut.entries is None:
        last = cut.start + (cut.count - 1) * cut.step
        chunks: Ints = np.minimum(np.abs(last // unit - cut.start // unit) + 1, cut.count)
        return chunks
    if type(unit) is int and type(extent) is int:
        return len({entry % extent // unit for entry in cut.entries})
    return cut.count


def _by_one_sample(
    catalog: Catalog, field: ResolvedField, axis: int, unit: Ints, most: Ints
) -> Ints:
    """The chunks that one sample touches, on average.

    A run at a random place touches more chunks than one that is aligned.
    """
    config, cut = catalog.config, field.cuts[axis]
    count, stride = cut.count, config.stride
    if axis in field.crop_axes and config.crop:
        which = field.crop_axes.index(axis)
        count, stride = config.crop[which], config.crop_stride[which] if config.crop_stride else 1
    elif axis != field.row_axis and axis not in field.corner and not _is_run(field, axis):
        return most
    if field.runs and _is_run(field, axis):
        count, stride = np.maximum(count * field.runs.mean, 1), 1
    elif axis in field.corner and np.any(field.corner[axis] % unit):
        stride = 1
    reach = (count - 1) * abs(cut.step)
    chunks = 1 + np.where(stride % unit == 0, reach // unit, reach / unit)
    touched: Ints = np.minimum(np.minimum(chunks, count), most)
    return touched
