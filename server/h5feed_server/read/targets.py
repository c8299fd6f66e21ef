"""Where a read writes, and how boxes become a plan of copies to there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.dtypes import DType
from h5feed_server import ints
from h5feed_server.index.model import Encoding
from h5feed_server.ints import Ints
from h5feed_server.kernels.conversions import conversion, stacking
from h5feed_server.kernels.copies import CopyPlan
from h5feed_server.plan.boxes import Boxes


class Destination(NamedTuple):
    """A buffer, and the form in which elements go into it."""

    buffer: Bytes
    dtype: DType | None = None
    """None for whole elements, as they are stored."""
    column: str | tuple[str, ...] | None = None
    """The member of a compound to take, or the members to put side by side."""
    streamed: bool = False
    """As in `CopyPlan`."""
    values: list[Any] | None = None
    """Collects the variable-length values, for which the buffer gets handles. Text is `bytes`."""
    inner: DType | None = None
    """The type in which variable-length arrays are served."""


def copies_for(
    boxes: Boxes,
    address: Ints,
    corner: Sequence[Ints],
    strides: Sequence[Ints],
    encoding: Encoding,
    to: Destination,
) -> CopyPlan:
    """For boxes whose stored axes lie at `corner` and `strides` from `address` in some buffer."""
    converter, offset = None, 0
    run: Ints = encoding.dtype.itemsize
    if to.dtype is not None and isinstance(to.column, tuple):
        converter = stacking(encoding.dtype, to.column, to.dtype)
    elif to.dtype is not None:
        assert not isinstance(to.column, tuple)
        member, offset = encoding.member(to.column)
        converter, run = conversion(member.base, to.dtype), member.base.itemsize
        if member.shape:
            corner = [*corner[: len(strides)], *boxes.start[len(strides) :]]
            strides = [*strides, *ints.strides(member.shape, run)]
    # This runs for each field of each batch, so it spares every NumPy call that it can.
    varying, axes = [], []
    for start, stride, count, step, write in zip(
        corner, strides, boxes.count, boxes.step, boxes.strides, strict=True
    ):
        if isinstance(start, int) and isinstance(stride, int):
            offset += start * stride
        elif not ints.equals(start, 0):
            varying.append(start * stride)
        if type(count) is not int or count != 1:
            axes.append((count, stride if step == 1 else stride * step, write))
    origin = address + offset if offset else address
    for term in varying:
        origin = origin + term
    if len(axes) > 1:
        axes.sort(key=lambda axis: -abs(ints.pick(axis[2], 0)))
    written = converter.new.itemsize if converter else run
    while axes and _same(axes[-1][1], run) and _same(axes[-1][2], written):
        count = axes.pop()[0]
        run, written = run * count, written * count
    counts, reads, writes = zip(*axes, strict=True) if axes else ((), (), ())
    origin = ints.broadcast(origin, len(boxes))
    return CopyPlan(origin, boxes.target, run, counts, reads, writes, converter, to.streamed)


def bytes_of(values: np.ndarray[Any, Any]) -> Bytes:
    return values.reshape(-1).view(np.uint8)


def _same(first: Ints, second: Ints) -> bool:
    equal = first == second
    return equal if type(equal) is bool else bool(equal.all())
