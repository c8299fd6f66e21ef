"""A plan of copies between two buffers, and the ways to cut it up for reading from storage."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from h5feed_protocol.dtypes import DType
from h5feed_protocol.permutation import Indices
from h5feed_server.ints import (
    Ints,
    Offsets,
    as_array,
    broadcast,
    expand,
    largest,
    pick,
    picks,
    product,
)
from h5feed_server.kernels.arithmetic import Alignment, Normalization, Unpacking
from h5feed_server.kernels.conversions import Conversion

_LARGE_GAP, _MOST_BOXES = 8192, 1 << 16


class Arithmetic(NamedTuple):
    """What happens to a plan's values after its conversion, and the boxes' places in the tables."""

    dtype: DType
    """What the values are cast to, between unpacking and all else."""
    unpacking: Unpacking | None = None
    normalization: Normalization | None = None
    start: int = 0
    """For the normalization, where any one sample begins in the destination."""
    alignment: Alignment | None = None
    """It rearranges the plan's last axis, which has all stored columns."""
    table: Ints = 0
    row: Ints = 0
    """Where each box's first scale is, among those of all arrays."""
    row_strides: Sequence[int] = ()
    """How far that moves on along each axis, and then whether it does so within a run."""

    @property
    def result(self) -> DType:
        return self.normalization.dtype if self.normalization else self.dtype

    def take(self, which: Any) -> "Arithmetic":
        return self._replace(table=pick(self.table, which), row=pick(self.row, which))


class CopyPlan(msgspec.Struct):
    """Box `i` goes from `origin[i]` in the source to `target[i]`. All strides are in bytes."""

    origin: Indices
    target: Offsets
    run: Ints
    """The bytes of the source that are consecutive on both sides, below the axes of `count`."""
    count: Sequence[Ints] = ()
    source_strides: Sequence[Ints] = ()
    target_strides: Sequence[Ints] = ()
    conversion: Conversion | None = None
    streamed: bool = False
    """Whether the destination is not read again soon, so that it is best kept out of the caches."""
    arithmetic: Arithmetic | None = None

    def __len__(self) -> int:
        return len(self.origin)

    @property
    def is_plain(self) -> bool:
        """Whether each box is one run of bytes, which stay as they are."""
        return not (self.count or self.conversion)

    def take(self, which: Any) -> "CopyPlan":
        return CopyPlan(
            self.origin[which],
            self.target[which] if type(which) is slice else as_array(self.target)[which],
            pick(self.run, which),
            picks(self.count, which),
            picks(self.source_strides, which),
            picks(self.target_strides, which),
            self.conversion,
            self.streamed,
            self.arithmetic and self.arithmetic.take(which),
        )

    def reach(self) -> Indices:
        """For each box, the bytes in the source from its first to its last."""
        axes = zip(self.count, self.source_strides, strict=True)
        return broadcast(self.run + sum((count - 1) * stride for count, stride in axes), len(self))

    def joined(self, file: Ints) -> tuple["CopyPlan", Ints]:
        """The same copies with neighbouring runs as one, and the file of each of the new boxes."""
        if not self.is_plain or len(self) < 2:
            return self, file
        runs, target = broadcast(self.run, len(self)), as_array(self.target)
        apart = (np.diff(self.origin) != runs[:-1]) | (np.diff(target) != runs[:-1])
        if type(file) is not int:
            apart |= np.diff(file) != 0
        first = np.flatnonzero(np.append(True, apart))
        plan = self.take(first)
        plan.run = np.add.reduceat(runs, first)
        return plan, pick(file, first)

    def unrolled(self, axes: int) -> tuple["CopyPlan", Indices]:
        """The same copies with a box for each step along the source's so many outermost axes.

        Also gives the box that each new one was in.
        """
        order = self._outermost_first()
        owner, origin, target = np.arange(len(self)), self.origin, as_array(self.target)
        geometry = self.count, self.source_strides, self.target_strides
        arithmetic, rest = self.arithmetic, sorted(order[axes:])
        for axis in order[:axes]:
            count, read, write = (broadcast(part[axis], len(self))[owner] for part in geometry)
            which, number = expand(count)
            origin = origin[which] + number * read[which]
            owner, target = owner[which], target[which] + number * write[which]
            if (arithmetic := arithmetic and arithmetic.take(which)) and arithmetic.row_strides:
                row = arithmetic.row + number * arithmetic.row_strides[axis]
                arithmetic = arithmetic._replace(row=row)
        if arithmetic and (strides := arithmetic.row_strides):
            arithmetic = arithmetic._replace(row_strides=[strides[axis] for axis in [*rest, -1]])
        counts, reads, writes = (picks([part[axis] for axis in rest], owner) for part in geometry)
        run = pick(self.run, owner)
        how = self.conversion, self.streamed, arithmetic
        return CopyPlan(origin, target, run, counts, reads, writes, *how), owner

    def without_large_gaps(self) -> tuple["CopyPlan", Indices]:
        """As `unrolled`, into boxes that span little in the source but their own, within reason."""
        order, reach = self._outermost_first(), self.run
        for depth, axis in reversed(list(enumerate(order, 1))):
            stride, boxes = (
                self.source_strides[axis],
                product([self.count[n] for n in order[:depth]]),
            )
            few = broadcast(boxes, len(self)).sum() <= _MOST_BOXES
            if few and largest(stride - reach) >= _LARGE_GAP:
                return self.unrolled(depth)
            reach = reach + (self.count[axis] - 1) * stride
        return self, np.arange(len(self))

    def _outermost_first(self) -> list[int]:
        return sorted(range(len(self.count)), key=lambda axis: -largest(self.source_strides[axis]))
