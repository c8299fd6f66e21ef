"""Random plans of copies, and what NumPy and Python's unbounded integers make of them."""

import math
from typing import NamedTuple

import numpy as np

from h5feed_server.kernels.copies import CopyPlan

EXTREMES = [-(2**63), 1 - 2**63, -(2**62), -(2**32), -1, 0, 2**31, 2**32, 2**62, 2**63 - 1]
RUNS = [0, 1, 2, 3, 4, 8, 16, 31, 32, 33, 64, 100, 128, 256, 512, 513, 1024, 1100, 2500]
"""On both sides of each length at which the kernels change their way of copying."""


class Box(NamedTuple):
    origin: int
    target: int
    run: int
    written: int
    count: list[int]
    reads: list[int]
    writes: list[int]

    def fits(self, source_size, destination_size):
        read, written = _reach(self.count, self.reads), _reach(self.count, self.writes)
        return (
            0 <= self.origin + read[0] <= self.origin + read[1] <= source_size - self.run
            and self.target + written[0] >= 0
            and self.target + written[1] + self.written <= destination_size
            and math.prod(self.count) * self.written <= destination_size
        )

    def source_bytes(self):
        return _offsets(self.origin, self.count, self.reads, self.run)

    def target_bytes(self):
        return _offsets(self.target, self.count, self.writes, self.written)


def boxes_of(plan):
    """By their numbers, the boxes that are not empty."""
    old, new = _itemsizes(plan.conversion)
    boxes = {}
    for number in range(len(plan)):
        (origin, target, run), *axes = (
            [column if type(column) is int else int(column[number]) for column in columns]
            for columns in [
                (plan.origin, plan.target, plan.run),
                plan.count,
                plan.source_strides,
                plan.target_strides,
            ]
        )
        if min([run // old, *axes[0]]) > 0:
            boxes[number] = Box(origin, target, run, run // old * new, *axes)
    return boxes


def copied(plan, source, destination, convert=lambda values: values):
    """Where boxes overlap in the destination, the last one counts."""
    result = destination.copy()
    for box in boxes_of(plan).values():
        result[box.target_bytes()] = convert(source[box.source_bytes()])
    return result


def random_plan(rng, conversion=None, runs=RUNS):
    """Also gives the least sizes that its buffers can have. Strides have either sign."""
    boxes, axes = rng.choice([1, 2, 5, 40]), rng.integers(4)
    old, new = _itemsizes(conversion)

    def column(choices):
        return int(rng.choice(choices)) if rng.random() < 0.5 else rng.choice(choices, boxes)

    elements = column(runs if boxes < 40 else runs[:12])
    count = [column([0, *[1, 2, 3] * 5]) for _ in range(axes)]
    sides = []
    for itemsize in (old, new):
        strides = [column([-700, -64, -3, 0, 1, 7, 64, 128, 1111]) * itemsize for _ in count]
        steps = [np.maximum(n - 1, 0) * stride for n, stride in zip(count, strides, strict=True)]
        starts = rng.integers(0, 3000, boxes) - sum(np.minimum(step, 0) for step in steps)
        stops = starts + sum(np.maximum(step, 0) for step in steps) + elements * itemsize
        volume = np.max(math.prod(count) * elements * itemsize)
        sides.append((starts, strides, int(max(stops.max(), volume))))
    (origin, reads, source_size), (target, writes, destination_size) = sides
    streamed = bool(rng.integers(2))
    plan = CopyPlan(origin, target, elements * old, count, reads, writes, conversion, streamed)
    return plan, source_size, destination_size


def spoil(rng, plan):
    """Moves one number of one box a little, or to an extreme."""

    def spoiled(column):
        column, at = np.broadcast_to(column, len(plan)).copy(), rng.integers(len(plan))
        column[at] = rng.choice(EXTREMES) if rng.random() < 0.7 else rng.integers(-9, 9000)
        return column

    names = ["origin", "target", "run", "count", "source_strides", "target_strides"]
    name = rng.choice(names if plan.count else names[:3])
    if name in names[:3]:
        setattr(plan, name, spoiled(getattr(plan, name)))
    else:
        columns, axis = getattr(plan, name), rng.integers(len(plan.count))
        columns[axis] = spoiled(columns[axis])


def noise(rng, size):
    """Random bytes at a random alignment. They end with their allocation, where ASan watches."""
    skipped = rng.integers(64)
    return np.frombuffer(rng.bytes(size + skipped), np.uint8).copy()[skipped:]


def misaligned(values):
    """As an array may be that lies in a received message."""
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1)


def _itemsizes(conversion):
    return (conversion.old.itemsize, conversion.new.itemsize) if conversion else (1, 1)


def _reach(count, strides):
    steps = [(n - 1) * stride for n, stride in zip(count, strides, strict=True)]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)


def _offsets(start, count, strides, run):
    offsets = np.array(start)
    for n, stride in zip([*count, run], [*strides, 1], strict=True):
        offsets = np.add.outer(offsets, np.arange(n) * stride)
    return offsets.ravel()
