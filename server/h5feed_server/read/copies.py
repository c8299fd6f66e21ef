"""Copies strided boxes between buffers. Every byte of every batch passes through here.

All access goes through views that NumPy checks against the buffer's bounds.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.dtypes import DType
from h5feed_protocol.permutation import Indices
from h5feed_server.casts import cast, cast_into
from h5feed_server.ints import (
    Ints,
    broadcast,
    equals,
    expand,
    groups,
    largest,
    pick,
    picks,
    product,
)
from h5feed_server.plan.boxes import Offsets, as_array

Buffer = Bytes | bytes | bytearray
BYTE = np.dtype(np.uint8)

_ONE_BY_ONE_FROM, _ONE_BY_ONE_UP_TO = 4096, 8
"""Boxes of so many bytes, or so few boxes, are quicker to copy one by one than by indexing."""
_LONGEST_ELEMENT = 1 << 20
_LARGE_GAP, _MOST_BOXES = 8192, 1 << 16


class CopyPlan(msgspec.Struct):
    """Copies of strided boxes.

    Box `i` goes from `base + scale * index[i]` in the source to `target[i]`.
    """

    base: int
    scale: int
    index: Indices
    target: Offsets
    count: list[Ints]
    source_strides: list[Ints]
    target_strides: list[Ints]
    run: Ints
    """The bytes that are consecutive on both sides, below the axes of `count`."""
    cast: tuple[DType, DType] | None
    """Where the types differ. `run` is then one element of the source."""

    def __len__(self) -> int:
        return len(self.index)

    @property
    def origins(self) -> Indices:
        return (
            self.index if (self.base, self.scale) == (0, 1) else self.base + self.scale * self.index
        )

    def take(self, which: Any) -> "CopyPlan":
        target = self.target[which] if type(which) is slice else as_array(self.target)[which]
        geometry = (
            picks(one, which) for one in (self.count, self.source_strides, self.target_strides)
        )
        count, source_strides, target_strides = geometry
        return CopyPlan(
            self.base,
            self.scale,
            self.index[which],
            target,
            count,
            source_strides,
            target_strides,
            pick(self.run, which),
            self.cast,
        )

    def reach(self) -> Indices:
        """For each box, the bytes in the source from its first to its last."""
        axes = zip(self.count, self.source_strides, strict=True)
        return broadcast(self.run + sum((count - 1) * stride for count, stride in axes), len(self))

    def joined(self, source: Ints = 0) -> tuple["CopyPlan", Ints]:
        """The same copies with neighbouring runs as one, where samples are read in order.

        `source` says which buffer each box is in, and is given back for the new boxes.
        """
        run, index = self.run, self.index
        if self.count or self.cast or type(run) is not int or len(index) < 2:
            return self, source
        if (index[1] - index[0]) * self.scale != run:  # Shuffled samples are not looked at further.
            return self, source
        origins, target = self.origins, as_array(self.target)
        apart = (np.diff(origins) != run) | (np.diff(target) != run)
        if type(source) is not int:
            apart |= np.diff(source) != 0
        first = np.flatnonzero(np.append(True, apart))
        if _ONE_BY_ONE_FROM * len(first) > run * len(index):
            return self, source
        runs = np.diff(first, append=len(index)) * run
        return CopyPlan(0, 1, origins[first], target[first], [], [], [], runs, None), pick(
            source, first
        )

    def reversed(self) -> "CopyPlan":
        """The same copies, from the destination back to the source."""
        strides = self.target_strides, self.source_strides
        return CopyPlan(
            0, 1, as_array(self.target), self.origins, self.count, *strides, self.run, None
        )

    def unrolled(self, axes: int) -> tuple["CopyPlan", Indices]:
        """The same copies with a box for each step along the source's so many outermost axes.

        Also gives the box that each new one was in.
        """
        order = self._outermost_first()
        owner, origins, target = np.arange(len(self)), self.origins, as_array(self.target)
        geometry = self.count, self.source_strides, self.target_strides
        for axis in order[:axes]:
            count, read, write = (broadcast(one[axis], len(self))[owner] for one in geometry)
            which, number = expand(count)
            origins = origins[which] + number * read[which]
            owner, target = owner[which], target[which] + number * write[which]
        counts, reads, writes = (
            picks([one[n] for n in sorted(order[axes:])], owner) for one in geometry
        )
        run = pick(self.run, owner)
        return CopyPlan(0, 1, origins, target, counts, reads, writes, run, self.cast), owner

    def without_large_gaps(self) -> tuple["CopyPlan", Indices, Indices]:
        """The same copies in boxes that, within reason, span little in the source but their own.

        Also gives each new box's reach, and the box that it was in.
        """
        order, reach, axes = self._outermost_first(), self.run, 0
        for depth, axis in reversed(list(enumerate(order))):
            stride, boxes = (
                self.source_strides[axis],
                product([self.count[n] for n in order[: depth + 1]]),
            )
            if (
                largest(stride - reach) >= _LARGE_GAP
                and broadcast(boxes, len(self)).sum() <= _MOST_BOXES
            ):
                axes = depth + 1
                break
            reach = reach + (self.count[axis] - 1) * stride
        plan, owner = self.unrolled(axes)
        return plan, plan.reach(), owner

    def _outermost_first(self) -> list[int]:
        return sorted(range(len(self.count)), key=lambda axis: -largest(self.source_strides[axis]))

    def copy(self, source: Buffer, destination: Bytes) -> None:
        self.copy_from([(source, 0, len(self.index))], destination)

    def copy_from(self, sources: Iterable[tuple[Buffer, int, int]], destination: Bytes) -> None:
        """Each buffer serves a range of the boxes, and is not used once the next is drawn."""
        size = product(self.count) * self.run
        large = (size if type(size) is int else size.mean()) >= _ONE_BY_ONE_FROM
        one_by_one = None
        for source, start, stop in sources:
            if large or stop - start <= _ONE_BY_ONE_UP_TO:
                one_by_one = one_by_one or self._one_by_one(destination)
                one_by_one(source, start, stop)
            else:
                whole = stop - start == len(self.index)
                (self if whole else self.take(slice(start, stop)))._together(source, destination)

    def _one_by_one(self, destination: Bytes) -> Callable[[Buffer, int, int], None]:
        size, origins = len(self.index), self.origins.tolist()
        targets = self.target if isinstance(self.target, range) else self.target.tolist()
        runs = [self.run] * size if type(self.run) is int else self.run.tolist()
        if not self.count and not self.cast:
            into = destination.data

            def copy_runs(source: Buffer, start: int, stop: int) -> None:
                outof = memoryview(source)  # type: ignore[arg-type]
                for box in range(start, stop):
                    run, origin, target = runs[box], origins[box], targets[box]
                    into[target : target + run] = outof[origin : origin + run]

            return copy_runs
        counts = _listed(self.count, size)
        reads, writes = _listed(self.source_strides, size), _listed(self.target_strides, size)

        into, types, array = destination.data, self.cast, np.ndarray

        def copy_boxes(source: Buffer, start: int, stop: int) -> None:
            outof = memoryview(source)  # type: ignore[arg-type]
            for box in range(start, stop):
                old, new, inner, step = _elements(runs[box], types)
                shape = counts[box] + inner
                values = array(shape, old, outof, origins[box], reads[box] + step)
                cast_into(array(shape, new, into, targets[box], writes[box] + step), values)

        return copy_boxes

    def _together(self, source: Buffer, destination: Bytes) -> None:
        geometry = [self.run, *self.count, *self.source_strides, *self.target_strides]
        if varying := [column for column in geometry if type(column) is not int]:
            alikes = list(groups(varying))
            if len(self) <= _ONE_BY_ONE_UP_TO * len(alikes):
                self._one_by_one(destination)(source, 0, len(self))
                return
            for which in alikes:
                alike, first = self.take(which), int(which[0])
                alike.run, alike.count = pick(self.run, first), picks(self.count, first)
                alike.source_strides = picks(self.source_strides, first)
                alike.target_strides = picks(self.target_strides, first)
                alike.copy(source, destination)
            return
        old, new, inner, step = _elements(self.run, self.cast)
        shape, target = (*self.count, *inner), self.target
        # Views with an entry at every possible offset let one indexing operation move all boxes.
        reach = int(self.index.max()) + 1
        outof = np.ndarray(
            (reach, *shape), old, source, self.base, (self.scale, *self.source_strides, *step)
        )
        if isinstance(target, range):
            strides = (target.step, *self.target_strides, *step)
            into = np.ndarray((len(target), *shape), new, destination, target.start, strides)
            if not self.cast and _is_plain(outof) and _is_plain(into):
                outof.take(self.index, 0, into, "clip")  # Any other mode copies twice.
            else:
                cast_into(into, outof[self.index])
            return
        low = int(target.min())
        strides = (1, *self.target_strides, *step)
        into = np.ndarray((int(target.max()) - low + 1, *shape), new, destination, low, strides)
        into[target - low] = cast(outof[self.index], new)


def plan_copies(
    terms: Iterable[tuple[Ints, Ints]],
    target: Offsets,
    count: Sequence[Ints],
    source_strides: Sequence[Ints],
    target_strides: Sequence[Ints],
    old: DType,
    new: DType,
) -> CopyPlan:
    """A box's offset in the source is the sum of the products in `terms`."""
    base, varying = 0, []
    for factor, scale in terms:
        if type(factor) is int and type(scale) is int:
            base += factor * scale
        elif not equals(factor, 0):
            varying.append((factor, scale))
    if len(varying) == 1 and type(varying[0][1]) is int:
        index, scale = varying[0]
    else:
        products = [factor if equals(scale, 1) else factor * scale for factor, scale in varying]
        index, scale = sum(products[1:], products[0]) if products else broadcast(0, len(target)), 1
    axes = [
        axis
        for axis in zip(count, source_strides, target_strides, strict=True)
        if not equals(axis[0], 1)
    ]
    axes.sort(key=lambda axis: -abs(pick(axis[2], 0)))
    run, cast = old.itemsize, None if old == new else (old, new)
    while axes and not cast and _same(axes[-1][1], run) and _same(axes[-1][2], run):
        run = run * axes.pop()[0]
    count, source_strides, target_strides = ([axis[part] for axis in axes] for part in range(3))
    return CopyPlan(base, scale, index, target, count, source_strides, target_strides, run, cast)


def _is_plain(array: np.ndarray[Any, Any]) -> bool:
    """`take` would first make a copy of any other array, and the source is a whole file."""
    return array.flags.c_contiguous and array.flags.aligned


def _same(one: Ints, other: Ints) -> bool:
    equal = one == other
    return equal if type(equal) is bool else bool(equal.all())


@functools.lru_cache(maxsize=1024)
def _elements(
    run: int, cast: tuple[DType, DType] | None
) -> tuple[DType, DType, tuple[int, ...], tuple[int, ...]]:
    """The types to read and write a run as, with the extent and stride of any axis that it adds.

    As one element, a short run is copied without a step through NumPy's outer loop.
    """
    if cast:
        return *cast, (), ()
    if run > _LONGEST_ELEMENT:
        return BYTE, BYTE, (run,), (1,)
    dtype = np.dtype((np.void, run))
    return dtype, dtype, (), ()


def _listed(columns: Sequence[Ints], size: int) -> list[tuple[int, ...]]:
    if all(type(column) is int for column in columns):
        return [tuple(columns)] * size
    lists = ([one] * size if type(one) is int else one.tolist() for one in columns)
    return list(zip(*lists, strict=True))
