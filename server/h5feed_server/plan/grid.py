"""Cuts boxes along a grid: that of an array's chunks, or that of its blocks."""

from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.ints import Ints, collapse, equals, expand, largest, pick, picks
from h5feed_server.plan.boxes import Boxes


class Grid(msgspec.Struct, frozen=True):
    """For each array of a source, a cell's shape and the number of cells along each axis."""

    unit: tuple[Ints, ...]
    cells: tuple[Ints, ...]

    @classmethod
    def over(cls, shape: Sequence[Ints], unit: Sequence[Ints]) -> Self:
        cells = (collapse(-(-extent // side)) for extent, side in zip(shape, unit, strict=True))
        return cls(tuple(map(collapse, unit)), tuple(cells))

    def split(self, boxes: Boxes) -> Boxes:
        """The same elements, in boxes that each lie within one cell."""
        for axis, cells in enumerate(self.cells):
            if equals(cells, 1) or equals(boxes.count[axis], 1) or not len(boxes):
                continue
            unit, step = pick(self.unit[axis], boxes.array), boxes.step[axis]
            first = boxes.start[axis] // unit
            reached = (boxes.start[axis] + (boxes.count[axis] - 1) * step) // unit - first + 1
            if largest(reached) == 1:
                continue
            owner, number = expand(np.broadcast_to(reached, len(boxes)))
            boxes, unit = boxes.take(owner), pick(unit, owner)
            edge = (pick(first, owner) + number) * unit - boxes.start[axis]
            low = np.maximum(-(-edge // step), 0)
            high = np.minimum(-(-(edge + unit) // step), boxes.count[axis])
            boxes = boxes.narrowed(axis, low, high)
            boxes.count[axis] = collapse(boxes.count[axis])
        return boxes

    def locate(self, boxes: Boxes) -> tuple[Ints, list[Ints]]:
        """For split boxes: each one's cell, counted in C order, and its corner in that cell."""
        cell: Ints = 0
        within = boxes.start[: len(self.cells)]
        for axis, cells in enumerate(self.cells):
            if equals(cells, 1):
                continue
            unit = pick(self.unit[axis], boxes.array)
            if equals(unit, 1):
                along, within[axis] = within[axis], 0
            else:
                along = within[axis] // unit
                within[axis] = within[axis] - along * unit
            cell = along if equals(cell, 0) else cell * pick(cells, boxes.array) + along
        return cell, within

    def corners(self, array: Ints, cell: Ints) -> list[Ints]:
        """Where cells begin in their arrays."""
        corner = []
        for unit, cells in zip(
            picks(self.unit, array)[::-1], picks(self.cells, array)[::-1], strict=True
        ):
            cell, along = (cell, 0) if equals(cells, 1) else divmod(cell, cells)
            corner.append(along * unit)
        return corner[::-1]

    def portion(self, boxes: Boxes, number: int, portions: int) -> Boxes:
        """One of several portions of each box. The cuts between them follow the cells."""
        if portions == 1 or not len(boxes):
            return boxes
        units = picks(self.unit, boxes.array)
        reached = [
            largest(-(-boxes.count[axis] * boxes.step[axis] // unit))
            for axis, unit in enumerate(units)
        ]
        if not reached:
            return boxes.take(slice(0) if number else slice(None))
        # The outermost axis with enough cells gives the longest runs.
        axis = max(range(len(units)), key=lambda axis: (min(reached[axis], portions), -axis))
        start, count, step, unit = (
            boxes.start[axis],
            boxes.count[axis],
            boxes.step[axis],
            units[axis],
        )
        first = start // unit
        cells = (start + (count - 1) * step) // unit - first + 1

        def edge(portion: int) -> Indices:
            position = (first + cells * portion // portions) * unit
            return np.broadcast_to(np.clip(-((start - position) // step), 0, count), len(boxes))

        return boxes.narrowed(axis, edge(number), edge(number + 1))
