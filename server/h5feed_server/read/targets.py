"""Where a read writes, and how boxes become a plan of copies to there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.dtypes import DType
from h5feed_server import ints
from h5feed_server.index.model import Encoding
from h5feed_server.ints import Ints
from h5feed_server.kernels.arithmetic import Alignment, Normalization, Unpacking
from h5feed_server.kernels.conversions import as_number, conversion, stacking
from h5feed_server.kernels.copies import Arithmetic, CopyPlan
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
    unpacking: Unpacking | None = None
    alignment: Alignment | None = None
    """Each box must have all stored columns, and its route must not divide them."""
    normalization: Normalization | None = None
    """The buffer then holds its results, of samples that lie one after another."""
    start: int = 0
    """Where any one of those samples begins."""

    @property
    def itemsize(self) -> int:
        assert self.dtype is not None
        return (self.normalization.dtype if self.normalization else self.dtype).itemsize


def copies_for(
    boxes: Boxes,
    address: Ints,
    corner: Sequence[Ints] | None,
    strides: Sequence[Ints],
    encoding: Encoding,
    to: Destination,
) -> CopyPlan:
    """For boxes whose stored axes lie at `corner` and `strides` from `address` in some buffer.

    Without a corner, the buffer holds just the boxes' elements.
    """
    converter, offset, steps, rank = None, 0, boxes.step, len(strides)
    if corner is None:
        corner, steps = [0] * rank, [1] * rank + steps[rank:]
    run: Ints = encoding.dtype.itemsize
    if to.dtype is not None and isinstance(to.column, tuple):
        converter = stacking(encoding.dtype, to.column, to.dtype)
    elif to.dtype is not None:
        assert not isinstance(to.column, tuple)
        member, offset = encoding.member(to.column)
        dtype = to.unpacking.computed_in(member.base) if to.unpacking else to.dtype
        converter, run = conversion(member.base, dtype), member.base.itemsize
        if not converter and (to.unpacking or to.normalization):
            converter = as_number(dtype)
        if member.shape:
            corner = [*corner[:rank], *boxes.start[rank:]]
            strides = [*strides, *ints.strides(member.shape, run)]
    written, arithmetic = converter.new.itemsize if converter else run, None
    scaled = to.unpacking.axis if to.unpacking else None
    aligned = to.alignment.axis if to.alignment else None
    if to.unpacking or to.normalization or to.alignment:
        arithmetic = _arithmetic(boxes, to)
        parts = converter.new.itemsize // converter.new.base.itemsize if converter else 1
        written = parts * arithmetic.result.itemsize
    # This runs for each field of each batch, so it spares every NumPy call that it can.
    varying, axes, last = [], list[Any](), list[Any]()
    for number, (start, stride, count, step, write) in enumerate(
        zip(corner, strides, boxes.count, steps, boxes.strides, strict=True)
    ):
        if isinstance(start, int) and isinstance(stride, int):
            offset += start * stride
        elif not ints.equals(start, 0):
            varying.append(start * stride)
        if type(count) is not int or count != 1 or number == aligned:
            along = boxes.step[number] if number == scaled else 0
            axis = count, stride if step == 1 else stride * step, write, along
            (last if number == aligned else axes).append(axis)
    origin = address + offset if offset else address
    for term in varying:
        origin = origin + term
    if len(axes) > 1:
        axes.sort(key=lambda axis: -abs(ints.pick(axis[2], 0)))
    # A run has one scale, or else it is just the axis along which they differ.
    along, most = 0, 1
    while axes and axes[-1][3] <= most and _same(axes[-1][1], run) and _same(axes[-1][2], written):
        count, _, _, along = axes.pop()
        run, written, most = run * count, written * count, -along
    counts, reads, writes, rows = zip(*axes, *last, strict=True) if axes or last else [()] * 4
    if arithmetic and scaled is not None:
        arithmetic = arithmetic._replace(row_strides=(*rows, along))
    origin, how = ints.broadcast(origin, len(boxes)), (converter, to.streamed, arithmetic)
    return CopyPlan(origin, boxes.target, run, counts, reads, writes, *how)


def _arithmetic(boxes: Boxes, to: Destination) -> Arithmetic:
    assert to.dtype is not None
    row: Ints = 0
    if to.unpacking:
        arrays, length = to.unpacking.scale.shape
        row = boxes.array * length if arrays > 1 else 0
        if to.unpacking.axis is not None:
            row = row + boxes.start[to.unpacking.axis]
    table = ints.pick(to.alignment.table, boxes.array) if to.alignment else 0
    return Arithmetic(to.dtype, to.unpacking, to.normalization, to.start, to.alignment, table, row)


def bytes_of(values: np.ndarray[Any, Any]) -> Bytes:
    return values.reshape(-1).view(np.uint8)


def _same(first: Ints, second: Ints) -> bool:
    equal = first == second
    return equal if type(equal) is bool else bool(equal.all())
