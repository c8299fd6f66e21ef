"""What reading a source costs: the bytes decoded for each byte wanted, from shapes alone."""

import functools
from collections.abc import Sequence

import msgspec
import numpy as np

from h5feed_server.catalog.model import Catalog, Cut, ResolvedField, Source
from h5feed_server.columns import Column, broadcast, collapse, product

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
    cached: Column
    """For each array, whether it is worth keeping decoded."""
    touched: tuple[Column, ...]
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
    samples = np.diff(catalog.bounds).astype(float)
    if source.per_file:
        samples = np.bincount(broadcast(catalog.items.file, len(samples)), samples)
    axes = range(len(source.shape))
    cells = [-(-source.shape[axis] // source.chunk[axis]) for axis in axes]
    by_any = [
        [_by_any_sample(field, source, axis, cells[axis]) for field in fields] for axis in axes
    ]
    touched = [functools.reduce(np.maximum, by_any[axis]) for axis in axes]
    by_one: list[Column] = [0] * len(axes)
    for axis in axes:
        for field, most in zip(fields, by_any[axis], strict=True):
            chunks = _by_one_sample(catalog, field, source, axis, most)
            by_one[axis] = np.maximum(by_one[axis], chunks)

    def bytes_in(chunks: Sequence[Column]) -> Column:
        extents = zip(chunks, source.chunk, source.shape, strict=True)
        return (
            product([np.minimum(1.0 * n * unit, most) for n, unit, most in extents])
            * source.itemsize
        )

    pieces = product([1.0 * chunks for chunks in by_one])
    wanted = sum(product([1.0 * one for one in f.shape]) * _element_size(source, f) for f in fields)
    scattered = (pieces >= _SCATTERED_PIECES) & (wanted < pieces * _SCATTERED_BYTES)
    decoded = source.by_encoding([keep_all or encoding.compressed for encoding in source.encodings])
    fixed = source.by_encoding([not encoding.variable for encoding in source.encodings])
    cached = (decoded | scattered) & fixed
    return Cost(
        wanted=float((samples * wanted).sum()),
        alone=float((samples * np.where(cached, bytes_in(by_one), wanted)).sum()),
        total=float(((samples > 0) * np.where(cached, bytes_in(touched), 0)).sum()),
        pieces=float(np.max(pieces)),
        cached=collapse(cached),
        touched=tuple(map(collapse, touched)),
        partial=tuple(
            all(axis in field.crop_axes for field in fields)
            or bool(np.any(touched[axis] < cells[axis]))
            for axis in axes
        ),
    )


def _element_size(source: Source, field: ResolvedField) -> int:
    return source.encodings[0].member(field.column)[0].base.itemsize


def _by_any_sample(field: ResolvedField, source: Source, axis: int, cells: Column) -> Column:
    if axis == field.row_axis:
        return cells
    return np.minimum(_chunks_in(field.cuts[axis], source.chunk[axis], source.shape[axis]), cells)


def _chunks_in(cut: Cut, unit: Column, extent: Column) -> Column:
    if cut.entries is None:
        last = cut.start + (cut.count - 1) * cut.step
        return np.minimum(abs(last // unit - cut.start // unit) + 1, cut.count)
    if type(unit) is int and type(extent) is int:
        return len({entry % extent // unit for entry in cut.entries})
    return cut.count


def _by_one_sample(
    catalog: Catalog, field: ResolvedField, source: Source, axis: int, most: Column
) -> Column:
    """The chunks that one sample touches, on average.

    A run at a random place touches more chunks than one that is aligned.
    """
    config, cut, unit = catalog.config, field.cuts[axis], source.chunk[axis]
    count, stride = cut.count, config.stride
    if axis in field.crop_axes and config.crop:
        which = field.crop_axes.index(axis)
        count, stride = config.crop[which], config.crop_stride[which] if config.crop_stride else 1
    elif axis != field.row_axis:
        return most
    reach = (count - 1) * abs(cut.step)
    chunks = 1 + np.where(stride % unit == 0, reach // unit, reach / unit)
    return np.minimum(np.minimum(chunks, count), most)
