"""Boxes: the one form that every read takes.

A box is a regular selection from one array, and a place in a destination buffer. The boxes of a
read are held as columns, so that no step here runs per sample in Python.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog, Cut, ResolvedField
from h5feed_server.columns import Column, broadcast, equals, groups, pick, picks, product, smallest
from h5feed_server.plan.samples import RowRuns, Samples

Offsets = range | Indices
"""A `range` says that the offsets are evenly spaced, which spares the copy a scatter."""


def as_array(offsets: Offsets) -> Indices:
    if isinstance(offsets, range):
        return np.arange(offsets.start, offsets.stop, offsets.step)
    return offsets


class Place(msgspec.Struct, frozen=True):
    """Where samples go in a destination, in bytes."""

    targets: Offsets
    strides: list[Column]

    def cut(self, start: int, stop: int) -> "Place":
        if stop - start == len(self.targets):
            return self
        return Place(self.targets[start:stop], picks(self.strides, slice(start, stop)))


class Boxes(msgspec.Struct):
    """The boxes of one read. Steps are positive.

    A reversed axis has a negative stride in the destination instead.
    """

    array: Column
    start: list[Column]
    count: list[Column]
    step: list[int]
    target: Offsets
    strides: list[Column]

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

    def by(self, key: Column) -> Iterator[tuple[int, "Boxes"]]:
        """The boxes for each value of a column."""
        if type(key) is int:
            yield key, self
            return
        for which in groups([key]):
            yield int(key[which[0]]), self if len(which) == len(self) else self.take(which)

    def narrowed(self, axis: int, low: Column, high: Column) -> "Boxes":
        """Of each box, the elements from the `low`-th to before the `high`-th along an axis."""
        start, count = list(self.start), list(self.count)
        start[axis] = start[axis] + low * self.step[axis]
        count[axis] = high - low
        target = as_array(self.target) + low * self.strides[axis]
        return msgspec.structs.replace(self, start=start, count=count, target=target).filled()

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
    config, row_axis = catalog.config, field.row_axis
    boxes = _selected(catalog, field, samples.item, len(samples), field.cuts)
    if place:
        boxes.target = place.targets
        for axis, stride in zip(field.axes, place.strides, strict=True):
            boxes.strides[axis] = stride
    for axis, origin, extent in zip(
        field.crop_axes, samples.origin, config.crop or (), strict=False
    ):
        boxes.start[axis] = boxes.start[axis] + origin * boxes.step[axis]
        boxes.count[axis] = extent
    boxes = _listed(boxes, field, field.cuts, config.window)
    if row_axis is not None:
        row, first = samples.row, boxes.start[row_axis]
        if len(boxes) > len(samples):
            row = np.repeat(broadcast(row, len(samples)), len(boxes) // len(samples))
        boxes.start[row_axis] = row if equals(first, 0) else first + row
        if any(config.window_pad):
            boxes = _padded(boxes, field, row_axis)
    return _forwards(boxes.filled())


def boxes_covering(catalog: Catalog, field: ResolvedField, runs: RowRuns) -> Boxes:
    """What a field of these runs of rows may read, at any crop."""
    cuts = list(field.cuts)
    if field.row_axis is not None:
        cuts[field.row_axis] = Cut(0, 1)
    boxes = _selected(catalog, field, runs.item, len(runs.item), tuple(cuts))
    if field.row_axis is not None:
        boxes.start[field.row_axis] = runs.start
        boxes.count[field.row_axis] = runs.stop - runs.start
    return _forwards(_listed(boxes, field, tuple(cuts), None).filled())


def _selected(
    catalog: Catalog, field: ResolvedField, item: Column, size: int, cuts: tuple[Cut, ...]
) -> Boxes:
    array = catalog.items.array_of(catalog.sources[field.source], item)
    start = picks([cut.start for cut in cuts], array)
    count = picks([cut.count for cut in cuts], array)
    steps = [cut.step for cut in cuts]
    return Boxes(array, start, count, steps, range(size), [0] * len(cuts))


def _listed(boxes: Boxes, field: ResolvedField, cuts: tuple[Cut, ...], window: int | None) -> Boxes:
    """Gives each entry of a list a box of its own."""
    for axis, cut in enumerate(cuts):
        if cut.entries is not None:
            boxes = _unrolled(boxes, axis)
            length = window if axis == field.row_axis else pick(field.extents[axis], boxes.array)
            boxes.start[axis] = np.array(cut.entries)[boxes.start[axis]] % length
    return boxes


def _padded(boxes: Boxes, field: ResolvedField, axis: int) -> Boxes:
    """Where a window reaches past its item, each row gets a box, and the edge rows repeat."""
    first = boxes.start[axis]
    last = first + (boxes.count[axis] - 1) * boxes.step[axis]
    rows = pick(field.extents[axis], boxes.array)
    if np.all((np.minimum(first, last) >= 0) & (np.maximum(first, last) < rows)):
        return boxes
    boxes = _unrolled(boxes, axis)
    boxes.start[axis] = np.clip(boxes.start[axis], 0, pick(field.extents[axis], boxes.array) - 1)
    return boxes


def _unrolled(boxes: Boxes, axis: int) -> Boxes:
    count = boxes.count[axis]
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
