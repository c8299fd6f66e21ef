"""Boxes: the one form that every read takes.

A box is a regular selection from one array, and a place in a destination buffer. The boxes of a
read are held as columns, so that no step here runs per sample in Python.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog, Cut, ResolvedField
from h5feed_server.ints import (
    Ints,
    Offsets,
    as_array,
    broadcast,
    collapse,
    equals,
    groups,
    pick,
    picks,
    product,
    smallest,
    strides,
)
from h5feed_server.plan.runs import StoredRuns, stored_row, stored_runs
from h5feed_server.plan.samples import RowRuns, Samples, cropped, within_items


class Place(msgspec.Struct, frozen=True):
    """Where samples go in a destination, in bytes."""

    targets: Offsets
    strides: list[Ints]
    edges: Indices | None = None
    """Where a sample has several runs: its first among the targets, and then their number."""

    def cut(self, start: int, stop: int) -> "Place":
        edges = self.edges
        if edges is not None:
            edges, start, stop = edges[start : stop + 1], int(edges[start]), int(edges[stop])
            part = slice(start, stop)
            return Place(self.targets[part], picks(self.strides, part), edges - start)
        if stop - start == len(self.targets):
            return self
        return Place(self.targets[start:stop], picks(self.strides, slice(start, stop)))

    def at(self, samples: slice | Indices) -> "Place":
        """An array of samples needs a dense column."""
        if isinstance(samples, slice):
            return self.cut(samples.start, samples.stop)
        return Place(as_array(self.targets)[samples], self.strides)


class CsrPlace(Place, frozen=True, kw_only=True):
    """Where samples go in a batch's CSR arrays, which begin at the one target."""

    pointers: Indices
    """Those of the whole batch."""
    first: int
    """The first of the samples, among the batch's."""
    rows: int
    """Of each sample."""

    def cut(self, start: int, stop: int) -> "CsrPlace":
        return msgspec.structs.replace(self, first=self.first + start)


class Boxes(msgspec.Struct):
    """The boxes of one read. Steps are positive.

    A reversed axis has a negative stride in the destination instead.
    """

    array: Ints
    start: list[Ints]
    count: list[Ints]
    step: list[int]
    target: Offsets
    strides: list[Ints]

    def __len__(self) -> int:
        return len(self.target)

    def take(self, which: Any) -> "Boxes":
        """Some of the boxes, in lists of their own that the caller may change."""
        return Boxes(
            pick(self.array, which),
            picks(self.start, which),
            picks(self.count, which),
            self.step,
            as_array(self.target)[which],
            picks(self.strides, which),
        )

    def where(self, flags: Ints) -> "Boxes":
        """Those for which a column is not zero."""
        return self.take(np.flatnonzero(broadcast(flags, len(self))))

    def by(self, key: Ints) -> Iterator[tuple[int, "Boxes"]]:
        """The boxes for each value of a column."""
        if isinstance(key, int):
            yield from [(key, self)] if len(self) else ()
            return
        for which in groups([key]) if len(self) else ():
            yield int(key[which[0]]), self if len(which) == len(self) else self.take(which)

    def narrowed(self, axis: int, low: Ints, high: Ints) -> "Boxes":
        """Of each box, the elements from the `low`-th to before the `high`-th along an axis."""
        start, count = list(self.start), list(self.count)
        start[axis] = start[axis] + low * self.step[axis]
        count[axis] = high - low
        target = as_array(self.target) + low * self.strides[axis]
        return msgspec.structs.replace(self, start=start, count=count, target=target).filled()

    def packed(self, itemsize: Ints) -> tuple["Boxes", Indices]:
        """The same boxes, in C order and one after another without gaps, and their sizes."""
        sizes = broadcast(product(self.count) * itemsize, len(self))
        target, steps = np.cumsum(sizes) - sizes, strides(self.count, itemsize)
        return msgspec.structs.replace(self, target=target, strides=steps), sizes

    def filled(self) -> "Boxes":
        """Without the boxes that are empty."""
        if all(smallest(count) > 0 for count in self.count if len(self)):
            return self
        sizes = product([np.maximum(count, 0) for count in self.count])
        return self.take(np.flatnonzero(np.broadcast_to(sizes, len(self))))


def boxes_of(
    catalog: Catalog, field: ResolvedField, samples: Samples, place: Place | None
) -> Boxes:
    """What a field of these samples reads. Without a place, only the sources matter."""
    if field.runs:
        return boxes_of_runs(catalog, field, stored_runs(catalog, field, samples), samples, place)
    return _stored(catalog, field, boxes_of_items(catalog, field, samples, place))


def boxes_of_items(
    catalog: Catalog, field: ResolvedField, samples: Samples, place: Place | None
) -> Boxes:
    """For a field without runs, its boxes as parts of the items, whatever is stored of those."""
    config, row_axis = catalog.config, field.row_axis
    boxes = _selected(samples.item, len(samples), field.cuts)
    if place:
        boxes.target = place.targets
        for axis, stride in zip(field.axes, place.strides, strict=True):
            boxes.strides[axis] = stride
    for axis, (origin, extent) in cropped(catalog, field, samples.item, samples.origin).items():
        boxes.start[axis] = boxes.start[axis] + origin * boxes.step[axis]
        boxes.count[axis] = extent
    boxes = _listed(boxes, field, field.cuts, config.window)
    if row_axis is not None:
        row, first = samples.row, boxes.start[row_axis]
        if len(boxes) > len(samples):
            row = np.repeat(broadcast(row, len(samples)), len(boxes) // len(samples))
        boxes.start[row_axis] = row if equals(first, 0) else first + row
        if any(config.window_pad) or config.window_across:
            boxes = _overhanging(catalog, boxes, row_axis)
    return boxes


def boxes_of_runs(
    catalog: Catalog, field: ResolvedField, runs: StoredRuns, samples: Samples, place: Place | None
) -> Boxes:
    """As `boxes_of`, for a field with runs. The place has a target for each run."""
    assert field.runs
    axis, cuts = field.runs.axis, list(field.cuts)
    cuts[axis] = Cut(0, 1)
    boxes = _selected(runs.item, len(runs.start), cuts)
    boxes.start[axis], boxes.count[axis] = runs.start, runs.length
    if place:
        boxes.target = place.targets
        axes = [other for other in field.axes if other != axis]
        axes.insert(field.runs.position, axis)
        for other, stride in zip(axes, place.strides, strict=True):
            boxes.strides[other] = stride
    origins = picks(samples.origin, runs.sample)
    for other, (origin, extent) in cropped(catalog, field, runs.item, origins).items():
        # The columns of a sparse matrix are no stored axis.
        if other != axis and other < len(cuts):
            boxes.start[other] = boxes.start[other] + origin * boxes.step[other]
            boxes.count[other] = extent
    return _stored(catalog, field, _listed(boxes, field, cuts, None))


def boxes_covering(catalog: Catalog, field: ResolvedField, runs: RowRuns) -> Boxes:
    """What a field of these runs of rows may read, at any crop. A target is a run's number."""
    cuts, axis = list(field.cuts), field.runs.axis if field.runs else field.row_axis
    if axis is not None:
        cuts[axis] = Cut(0, 1)
    boxes = _selected(runs.item, len(runs.item), cuts)
    if axis is not None:
        start: Ints = runs.start
        stop: Ints = runs.stop
        if field.row_axis is None:
            start, stop = 0 * start, pick(field.extents[axis], runs.item)
        if field.runs:
            start, stop = (stored_row(field, runs.item, row) for row in (start, stop))
        boxes.start[axis], boxes.count[axis] = start, stop - start
    return _stored(catalog, field, _listed(boxes, field, cuts, None))


def _selected(item: Ints, size: int, cuts: Sequence[Cut]) -> Boxes:
    """Until `_stored` has seen them, boxes name items and count within the items' parts."""
    start = picks([cut.start for cut in cuts], item)
    count = picks([cut.count for cut in cuts], item)
    steps = [cut.step for cut in cuts]
    return Boxes(item, start, count, steps, range(size), [0] * len(cuts))


def _stored(catalog: Catalog, field: ResolvedField, boxes: Boxes) -> Boxes:
    """Turns boxes of the items' parts into boxes of their arrays."""
    for axis, corner in field.corner.items():
        if not (field.runs and field.runs.axis == axis):
            boxes.start[axis] = boxes.start[axis] + pick(corner, boxes.array)
    if field.alignment:  # A window may have reached an item with more columns, or with fewer.
        aligned = field.alignment.axis
        boxes.count[aligned] = pick(field.extents[aligned], boxes.array)
    source = catalog.sources[field.source]
    if not (field.flips or field.gaps):
        boxes.array = catalog.items.array_of(source, boxes.array)
        return _forwards(boxes.filled())
    boxes = _forwards(boxes.filled())
    for axis, flipped in field.flips.items():
        turned, last = pick(flipped, boxes.array), boxes.count[axis] - 1
        end = pick(field.extents[axis], boxes.array) - 1 - last * boxes.step[axis]
        boxes.start[axis] = boxes.start[axis] + turned * (end - 2 * boxes.start[axis])
        boxes.target = as_array(boxes.target) + turned * last * boxes.strides[axis]
        boxes.strides[axis] = boxes.strides[axis] * (1 - 2 * turned)
    if field.gaps:
        boxes = boxes.where(1 - pick(field.gaps.absent, boxes.array))
    boxes.array = catalog.items.array_of(source, boxes.array)
    for axis, extent in enumerate(source.shape if field.gaps and np.any(field.gaps.short) else ()):
        stored = -((boxes.start[axis] - pick(extent, boxes.array)) // boxes.step[axis])
        boxes = boxes.narrowed(axis, 0, collapse(np.minimum(boxes.count[axis], stored)))
    return boxes


def _listed(boxes: Boxes, field: ResolvedField, cuts: Sequence[Cut], window: int | None) -> Boxes:
    """Gives each entry of a list a box of its own."""
    for axis, cut in enumerate(cuts):
        if cut.entries is not None:
            boxes = _unrolled(boxes, axis)
            length = window if axis == field.row_axis else pick(field.extents[axis], boxes.array)
            boxes.start[axis] = np.array(cut.entries)[boxes.start[axis]] % length
    return boxes


def _overhanging(catalog: Catalog, boxes: Boxes, axis: int) -> Boxes:
    """Where a window reaches past its item, each row gets a box of the row that stands for it."""
    first = boxes.start[axis]
    last = first + (boxes.count[axis] - 1) * boxes.step[axis]
    rows = pick(catalog.rows, boxes.array)
    if np.all((np.minimum(first, last) >= 0) & (np.maximum(first, last) < rows)):
        return boxes
    boxes = _unrolled(boxes, axis)
    boxes.array, boxes.start[axis] = within_items(
        catalog, boxes.array, np.asarray(boxes.start[axis])
    )
    return boxes


def _unrolled(boxes: Boxes, axis: int) -> Boxes:
    count = int(boxes.count[axis])
    number = np.tile(np.arange(count), len(boxes))
    boxes = boxes.take(np.repeat(np.arange(len(boxes)), count))
    boxes.start[axis] = boxes.start[axis] + number * boxes.step[axis]
    boxes.target = boxes.target + number * boxes.strides[axis]
    boxes.count[axis] = 1
    return boxes


def _forwards(boxes: Boxes) -> Boxes:
    for axis, step in enumerate(boxes.step):
        if step < 0:
            last = boxes.count[axis] - 1
            boxes.start[axis] = boxes.start[axis] + last * step
            boxes.target = as_array(boxes.target) + last * boxes.strides[axis]
            boxes.strides[axis] = -boxes.strides[axis]
            boxes.step[axis] = -step
    return boxes
